"""What every request passes first: the token and the limits, before any of its body is read."""

import time

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from featshard.service import limits
from featshard.service.metrics import Metrics
from featshard.service.tokens import UPLOAD_TOKEN_VARIABLE, Access, Tokens

UPLOADS_ROUTE = "/v1/uploads"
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
    def __init__(self, app: ASGIApp, tokens: Tokens, metrics: Metrics) -> None:
        self._app, self._tokens, self._metrics = app, tokens, metrics
        self._open = limits.Allowance(limits.OPEN_REQUESTS, "The service has too many open requests.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, received = time.perf_counter(), 500, 0
        limit = limits.UPLOAD_BYTES if scope["path"] == UPLOADS_ROUTE else limits.BODY_BYTES

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            _check_size(received := received + len(message.get("body", b"")), limit)
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *HEADERS]
            self._metrics.sent.inc(len(message.get("body", b"")))
            await send(message)

        try:
            with self._open.borrowing() as borrow:
                try:
                    self._admit(scope, limit)
                    borrow(scope["path"] not in PUBLIC)
                except HTTPException as refusal:
                    answer: ASGIApp = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
                else:
                    answer = self._app
                await answer(scope, receive_within_limit, send_with_headers)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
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


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"The request is larger than the limit of {limit >> 20} MiB.")
