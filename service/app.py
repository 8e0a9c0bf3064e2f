"""Puts the routes together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

import anyio.to_thread
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from featshard.pipelines.extraction.uploads import Uploads
from featshard.service import limits
from featshard.service.guard import Guard
from featshard.service.live_store import LiveStore
from featshard.service.metrics import Metrics
from featshard.service.routes.features import feature_routes
from featshard.service.routes.page import page_routes
from featshard.service.routes.storage import storage_routes
from featshard.service.routes.uploads import UploadQueue, upload_routes
from featshard.service.tokens import Tokens
from featshard.service.views import Captions
from featshard.store import AmbiguousNameError, DamagedStoreError, FeatshardError, NotFoundError

THREADS = 16
STATUSES = {AmbiguousNameError: 409, NotFoundError: 404, DamagedStoreError: 410, FeatshardError: 503}


def create_app(live: LiveStore, tokens: Tokens, uploads: Uploads | None, captions: Captions | None) -> FastAPI:
    queue, metrics = uploads and UploadQueue(uploads, live), Metrics()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        anyio.to_thread.current_default_thread_limiter().total_tokens = THREADS
        working = queue and asyncio.create_task(queue.work())
        yield
        if queue and working:
            queue.close()
            await working

    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="featshard", version=version("featshard"), lifespan=lifespan, docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    memory = limits.Allowance(limits.ANSWER_BYTES_IN_ALL, "The service is sending too much at once.")
    app.include_router(storage_routes(live, memory))
    app.include_router(feature_routes(live, memory))
    app.include_router(page_routes(live, captions))
    if queue:
        app.include_router(upload_routes(queue, captions))

    @app.get("/health", tags=["operations"], openapi_extra={"security": []})
    def health() -> JSONResponse:
        """200 while the store can be read."""
        try:
            live.now()
        except (FeatshardError, OSError):
            return JSONResponse({"status": "the store cannot be read"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", tags=["operations"], response_class=Response)
    def prometheus() -> Response:
        metrics.images.set(len(live.now()))
        metrics.queued.set(queue.places.used if queue else 0)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(FeatshardError)
    async def explain(request: Request, error: FeatshardError) -> JSONResponse:
        return JSONResponse(
            {"detail": str(error)}, next(each for kind, each in STATUSES.items() if isinstance(error, kind))
        )

    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own answer repeats the input, and fails on one that JSON cannot hold."""
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
        return JSONResponse({"detail": "; ".join(problems)}, 422)

    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))
    app.add_middleware(Guard, tokens=tokens, metrics=metrics)
    description = app.openapi()
    description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"token": []}]
    return app
