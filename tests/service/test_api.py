import http.client
import json
import subprocess
from urllib.parse import quote, urlsplit

import numpy as np
import psutil
import pytest
import safetensors.numpy

from featshard.service.limits import BODY_BYTES
from featshard.store import FeatureStore, ServiceError
from featshard.store.backends import protocol
from tests.support.photos import featshard
from tests.support.serving import READ, UPLOAD, serving
from tests.support.stores import REGIONS, add, arrays_of, assert_holds, numbered

ODD = {"photos/a b?#%é.jpg": 20, "photos/x/twin.jpg": 21, "photos/y/twin.jpg": 22}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    home = tmp_path_factory.mktemp("api")
    (home / "secret.txt").write_text("beside the store")
    return add(home / "store", numbered(0, 10), ODD)


@pytest.fixture(scope="module")
def service(root):
    with serving(root) as service:
        yield service


def test_records_and_batches_are_safetensors(service, root):
    for name, seed in ({"3": 3} | ODD).items():
        found = safetensors.numpy.load(service.request(f"/v1/records/regions/{quote(name)}").data)
        np.testing.assert_equal(found, arrays_of(seed))
    for group in ("regions", "grid"):
        data = service.request(f"/v1/batches/{group}", json={"images": [8, "0.jpg", 8]}).data
        np.testing.assert_equal(safetensors.numpy.load(data), FeatureStore.open(root).batch([8, 0, 8], group))
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert json.loads(header["__metadata__"]["ids"]) == ["photos/8.jpg", "photos/0.jpg", "photos/8.jpg"]
    assert service.request("/v1/ids?offset=1&limit=2").json() == {"total": 13, "ids": list(numbered(1, 3))}
    assert service.request("/v1/manifest").json()["current"]["regions"] == REGIONS.id


@pytest.mark.parametrize(
    ("route", "content", "status", "message"),
    [
        ("/v1/records/regions/nothing", {}, 404, "no image"),
        ("/v1/records/nothing/1", {}, 404, "Its groups"),
        ("/v1/records/regions/twin.jpg", {}, 409, "photos/x/twin.jpg"),
        ("/v1/batches/regions", {"json": {"images": [1] * (protocol.MOST_IMAGES + 1)}}, 413, "Split it"),
        ("/v1/batches/regions", {"body": bytes(BODY_BYTES + 1)}, 413, "limit"),
        ("/v1/batches/regions", {"body": iter([bytes(BODY_BYTES), b" "])}, 413, "limit"),
        ("/v1/batches/regions", {"json": {"images": "1"}}, 422, "array"),
        ("/v1/batches/regions", {"json": {"images": [float("nan")]}}, 422, "malformed"),
        ("/v1/batches/regions", {"json": {"images": [{}] * 300_000}}, 422, "images[0]"),
        ("/v1/batches/regions", {"body": b'{"a":' + b"[" * 100_000}, 422, "The body must be"),
        (f"/v1/stored/{REGIONS.id}", {"body": b"odd"}, 422, "entries"),
        (f"/v1/stored/{REGIONS.id}", {"body": np.array([(1, 0, 2**31)], protocol.SPAN).tobytes()}, 413, "Split it"),
        (f"/v1/stored/{REGIONS.id}", {"body": np.array([(1, 2**63, 9)], protocol.SPAN).tobytes()}, 410, "no longer"),
        ("/v1/uploads", {"body": b"image"}, 403, "without --uploads"),
    ],
)
def test_refusals(service, route, content, status, message):
    response = service.request(route, **content)
    assert (response.status, message in response.data.decode()) == (status, True)


@pytest.mark.parametrize("token", [None, "wrong", READ[:-1], UPLOAD])
def test_every_route_but_health_needs_the_token(service, token):
    description = service.request("/openapi.json", token=None).json()
    assert len(description["paths"]) > 12
    for route, methods in description["paths"].items():
        content = {"body": b"{}"} if "post" in methods else {}
        status = service.request(f"{route}?token={READ}", token=token, **content).status
        assert status == (200 if route == "/health" else 401), route
    assert READ not in service.log() + service.request("/metrics").data.decode()


@pytest.mark.parametrize("name", ["../secret.txt", "..%2fsecret.txt", "%2e%2e/secret.txt", "index/../../secret.txt"])
def test_no_name_leaves_the_store(service, root, name):
    routes = ("/", "/v1/files/", f"/v1/files/{root}/", "/v1/records/regions/", "/v1/page/photo?id=photos/")
    for route in routes:
        connection = http.client.HTTPConnection(urlsplit(service.url).netloc)  # it sends dots as they are
        connection.request("GET", route + name, headers={"Authorization": f"Bearer {READ}"})
        response = connection.getresponse()
        assert response.status in (404, 410)
        assert b"beside the store" not in response.read()
        connection.close()


def test_it_listens_on_loopback_and_counts_requests(service):
    sockets = psutil.Process(service.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    service.request("/v1/records/grid/1")
    metrics = service.request("/metrics").data.decode()
    assert 'featshard_requests_total{route="/v1/records/{group}/{image:path}",status="200"}' in metrics
    assert "featshard_images 13.0" in metrics


def test_tls_with_a_token_that_it_made(root, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *subject]
    subprocess.run(making, check=True, capture_output=True)
    with serving(root, "--tls-cert", cert, "--tls-key", key, variables={"FEATSHARD_TOKEN": ""}) as service:
        token = service.said[0].removeprefix("FEATSHARD_TOKEN=")
        with pytest.raises(ServiceError, match="SSL_CERT_FILE"):
            FeatureStore.open(service.url, token=token)
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert_holds(FeatureStore.open(service.url, token=token), ODD)
    assert "not a PEM certificate" in featshard("serve", root, "--tls-cert", key, status=1).stderr


def test_mistakes_at_the_start(service, root, tmp_path):
    assert "Cannot listen" in featshard("serve", root, "--port", urlsplit(service.url).port, status=1).stderr
    same = {"FEATSHARD_TOKEN": READ, "FEATSHARD_UPLOAD_TOKEN": READ}
    assert "are the same" in featshard("serve", root, "--uploads", tmp_path, status=1, **same).stderr
