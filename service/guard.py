"""What every request passes first: the token and the limits, before any of its body is read."""

import time

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from featshard.service import limits
from featshard.service.connections import Connection, connection_of
from featshard.service.metrics import Metrics
from featshard.service.tokens import UPLOAD_TOKEN_VARIABLE, Access, Tokens

UPLOADS_ROUTE = "/v1/uploads"
RECEIVED_PIECE_BYTES = 64 << 10
SENT_PIECE_BYTES = 256 << 10
PAGE_FILES = {
    "/": "index.html",
    **{f"/{name}": name for name in ("app.js", "api.js", "dom.js", "image.js", "page.css")},
}
PUBLIC = frozenset({*PAGE_FILES, "/health", "/openapi.json"})  # none of them says anything of the store
POLICY = b"default-src 'self'; img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
HEADERS = [
    (b"content-security-policy", POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


class Guard:
    def __init__(self, app: ASGIApp, tokens: Tokens, metrics: Metrics, memory: limits.Allowance) -> None:
        self._app, self._tokens, self._metrics, self._memory = app, tokens, metrics, memory
        self._open: list[Connection] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, connection = time.perf_counter(), connection_of(scope)
        limit = limits.UPLOAD_BYTES if scope["path"] == UPLOADS_ROUTE else limits.BODY_BYTES
        exchange = _Exchange(connection, receive, send, limit, self._memory)
        try:
            self._admit(scope, limit)
            answer = self._app
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
        self._open.append(connection)
        try:
            with connection.request():
                await answer(scope, exchange.receive, exchange.send)
        finally:
            self._open.remove(connection)
            self._memory.give_back(connection)
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.sent.inc(exchange.sent)
            self._metrics.requests.labels(route, exchange.status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)

    def _admit(self, scope: Scope, limit: int) -> None:
        headers = dict(scope["headers"])
        access = scope["access"] = self._tokens.access(headers.get(b"authorization", b""))
        if access == Access.NONE and scope["path"] not in PUBLIC:
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})
        if scope["path"] == UPLOADS_ROUTE and access != Access.UPLOAD:
            if not self._tokens.upload:
                raise HTTPException(403, "This service was started without --uploads.")
            raise HTTPException(403, f"This token only reads. Uploads need the one in {UPLOAD_TOKEN_VARIABLE}.")
        _check_size(int(headers.get(b"content-length", 0)), limit)
        connection_of(scope).has_token |= access != Access.NONE
        most = limits.REQUESTS_IN_HAND
        if len(self._open) >= most and sum(each.is_being_served for each in self._open) >= most:
            raise limits.busy("The service has too many requests in hand.")


class _Exchange:
    """One request's bytes, a piece at a time, so that the connection shows how long its client has stalled."""

    def __init__(self, connection: Connection, receive: Receive, send: Send, limit: int, memory: limits.Allowance):
        self._connection, self._receive, self._send = connection, receive, send
        self._limit, self._memory = limit, memory
        self.status, self.sent = 500, 0
        self._received, self._is_received = 0, False
        self._piece_began: float | None = None

    async def receive(self) -> Message:
        if self._is_received:  # it only listens for the connection's end
            return await self._receive()
        self._piece_began = self._piece_began or time.monotonic()
        with self._connection.waiting(self._piece_began):
            message = await self._receive()
        before, size = self._received, len(message.get("body", b""))
        self._received, self._is_received = before + size, not message.get("more_body")
        _check_size(self._received, self._limit)
        if self._received // RECEIVED_PIECE_BYTES > before // RECEIVED_PIECE_BYTES:  # a trickle is a stall
            self._piece_began = None
        if self._limit == limits.BODY_BYTES:  # uploads go to the disk
            self._memory.charge(self._connection, size)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, message["headers"] = message["status"], [*message["headers"], *HEADERS]
            return await self._send_piece(message)
        body = memoryview(message.get("body", b""))
        self._memory.charge(self._connection, max(0, len(body) - self._memory.loans[self._connection]))
        for start in range(0, len(body) or 1, SENT_PIECE_BYTES):
            piece = bytes(body[start : start + SENT_PIECE_BYTES])  # a view in the socket's buffer would keep it all
            has_more = start + len(piece) < len(body) or message.get("more_body", False)
            await self._send_piece({"type": message["type"], "body": piece, "more_body": has_more})
            self.sent += len(piece)

    async def _send_piece(self, message: Message) -> None:
        with self._connection.waiting(time.monotonic()):
            await self._send(message)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"The request is larger than the limit of {limit >> 20} MiB.")
