"""Clients that stall never keep out one that is ready. No time-out has passed yet when the good client asks."""

import asyncio
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import pytest
from fastapi import HTTPException

from featshard.service import limits
from featshard.service.connections import HEAD_BYTES, Connection
from tests.support.serving import READ, TOKENS, Service
from tests.support.stores import add, numbered

PROGRAM = """
import resource, sys
from featshard.service import connections, limits, serve
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
connections.STRANGER_SECONDS = connections.STALL_SECONDS = float(sys.argv[2])
limits.BYTES_IN_ALL = 60 << 20
serve(sys.argv[1], port=0, announce=lambda line: print(line, flush=True))
"""
LARGE = {"images": [8] * 2000}  # 19 MB, which is more than a socket holds


def post(body, length=None):
    head = f"POST /v1/batches/regions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {READ}\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode()


STALLS = {
    "silent": (1100, b""),
    "unfinished head": (1100, b"GET /health HTTP/1.1\r\nHo"),
    "unfinished body": (600, post("{", 100)),
    "unread answer": (11, post(json.dumps(LARGE))),
}


@contextmanager
def limited_service(root, seconds):
    command = [sys.executable, "-c", PROGRAM, add(root, numbered(0, 10)), str(seconds)]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | TOKENS) as process,
    ):
        try:
            yield (service := Service(process, log))
            assert (service.stop(), service.log()) == (0, "")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 2048), before[1]))
    with limited_service(tmp_path_factory.mktemp("patient"), 600) as service:
        yield service
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def connect(service, sent):
    client = socket.create_connection(("127.0.0.1", urlsplit(service.url).port), timeout=60)
    client.sendall(sent)
    return client


def read_to_the_end(client):
    size = 0
    with suppress(ConnectionResetError):
        while piece := client.recv(1 << 20):
            size += len(piece)
    return size


@pytest.mark.parametrize("stall", STALLS)
def test_a_good_client_is_answered_during_a_stall(patient, stall):
    count, sent = STALLS[stall]
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(patient, sent)) for _ in range(count)]
        for client in clients if stall == "unread answer" else ():
            client.recv(1)
        for route, content in (("/health", {}), ("/v1/records/grid/1", {}), ("/v1/batches/regions", {"json": LARGE})):
            response = patient.request(route, headers={"Connection": "close"}, **content)
            assert response.status == 200, route


def test_each_stall_is_timed_out(tmp_path):
    with limited_service(tmp_path, 0.5) as service, ExitStack() as stack:
        *others, reader = (stack.enter_context(connect(service, sent)) for _, sent in STALLS.values())
        assert [read_to_the_end(client) for client in others] == [0, 0, 0]
        while b'/v1/batches/{group}",status="200"' not in service.request("/metrics").data:
            pass
        assert 0 < read_to_the_end(reader) < 18_000_000


def test_an_endless_head_is_cut(patient):
    with connect(patient, b"GET /") as client, pytest.raises(ConnectionError):
        client.sendall(b"a" * 32 * HEAD_BYTES)


def test_health_says_when_the_shards_or_the_manifest_are_gone(tmp_path):
    with limited_service(tmp_path / "store", 600) as service:
        (tmp_path / "store" / "shards").rename(tmp_path / "unmounted")
        assert service.request("/health").status == 503
        (tmp_path / "unmounted").rename(tmp_path / "store" / "shards")
        assert service.request("/health").status == 200
        shutil.rmtree(tmp_path / "store")
        assert service.request("/health").status == 503


def test_an_allowance_refuses_what_working_clients_hold(monkeypatch):
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(limits, "WAIT_SECONDS", 0.1)
    allowance, (ours, theirs) = limits.Allowance(10, "Full."), socket.socketpair()
    with ours, theirs, (holder := Connection(ours)).request():
        asyncio.run(allowance.borrow(holder, 7))
        with pytest.raises(HTTPException, match="503"):
            asyncio.run(allowance.borrow(Connection(theirs), 4))
        ours.sendall(b"not cut")
    allowance.give_back(holder)
    assert allowance.used == 0
