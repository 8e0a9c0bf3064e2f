"""Accepts connections, and cuts those whose client keeps the service waiting."""

import asyncio
import resource
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STRANGER_SECONDS = 10  # for a client that has not shown a token
STALL_SECONDS = 60  # for one that has, to send or take the next piece, or to begin its next request
MOST_CONNECTIONS = 4096
HEAD_BYTES = 1 << 20


class Connection:
    def __init__(self, client: socket.socket) -> None:
        self.has_token = False
        self._client, self._requests, self._idle_since = client, 0, time.monotonic()
        self._waits: list[float] = []

    @property
    def is_being_served(self) -> bool:
        """Whether it is the service's turn."""
        return bool(self._requests) and not self._waits

    def stalled_for(self) -> float:
        """The seconds for which it has been the client's turn."""
        now = time.monotonic()
        return now - (min(self._waits, default=now) if self._requests else self._idle_since)

    @contextmanager
    def request(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests, self._idle_since = self._requests - 1, time.monotonic()

    @contextmanager
    def waiting(self, since: float) -> Iterator[None]:
        self._waits.append(since)
        try:
            yield
        finally:
            self._waits.remove(since)

    def cut(self) -> None:
        """At the socket, which works in a TLS handshake too, and does not wait for unsent bytes."""
        with suppress(OSError):
            self._client.shutdown(socket.SHUT_RDWR)


def connection_of(scope: Mapping[str, Any]) -> Connection:
    """That of a request."""
    connection: Connection = scope["state"]["connection"]
    return connection


class Connections:
    """They stay fewer than the process's descriptors: a new one displaces the one that has stalled longest."""

    def __init__(self) -> None:
        self._open: set[Connection] = set()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(MOST_CONNECTIONS, descriptors * 3 // 4) if descriptors > 0 else MOST_CONNECTIONS

    async def accept(self, listener: socket.socket, tls: ssl.SSLContext | None, state: Any, **settings: Any) -> None:
        """Until it is cancelled. `state` and `settings` are for uvicorn's protocol."""
        loop, starting = asyncio.get_running_loop(), set()
        listener.setblocking(False)

        async def start(client: socket.socket, connection: Connection) -> None:
            def protocol() -> _Protocol:
                return _Protocol(
                    connection, self._open.discard, app_state=state | {"connection": connection}, **settings
                )

            try:
                await loop.connect_accepted_socket(protocol, client, ssl=tls)
            except OSError:  # a failed handshake
                self._open.discard(connection)

        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # the client has gone already, or something else has used up the descriptors
                await asyncio.sleep(0.01)
                continue
            self._open.add(connection := Connection(client))
            if len(self._open) > self._most:
                self._cut(max(self._open, key=Connection.stalled_for))
            starting.add(task := asyncio.create_task(start(client, connection)))
            task.add_done_callback(starting.discard)

    async def time_out(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(STRANGER_SECONDS / 10)
            for each in list(self._open):
                if each.stalled_for() > (STALL_SECONDS if each.has_token else STRANGER_SECONDS):
                    self._cut(each)

    def cut_all(self) -> None:
        for each in list(self._open):
            self._cut(each)

    def _cut(self, connection: Connection) -> None:
        connection.cut()
        self._open.discard(connection)


class _Protocol(HttpToolsProtocol):
    """uvicorn's, which sets no limit to a request's head."""

    def __init__(self, connection: Connection, on_close: Callable[[Connection], None], **settings: Any) -> None:
        super().__init__(**settings)
        self._connection, self._on_close = connection, on_close
        self._head_bytes: int | None = None

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: Any) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > HEAD_BYTES:
                self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(self._connection)
        super().connection_lost(exc)
