"""Puts the routes together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

import anyio.to_thread
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from featshard.pipelines.extraction.uploads import Uploads
from featshard.service import limits
from featshard.service.guard import Guard
from featshard.service.live_store import LiveStore
from featshard.service.metrics import Metrics
from featshard.service.public_files import PublicFiles
from featshard.service.routes.features import feature_routes
from featshard.service.routes.page import page_routes
from featshard.service.routes.storage import storage_routes
from featshard.service.routes.uploads import UploadQueue, upload_routes
from featshard.service.tokens import Tokens
from featshard.service.views import Captions
from featshard.store import AmbiguousNameError, DamagedStoreError, FeatshardError, NotFoundError

THREADS = 16
HEALTH_SECONDS = 5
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
    memory = limits.Allowance(
        limits.BYTES_IN_ALL, "The service is sending too much at once.", limits.SMALL_ANSWER_BYTES
    )
    public = PublicFiles(live)
    app.include_router(storage_routes(public, memory))
    app.include_router(feature_routes(live, memory))
    app.include_router(page_routes(live, public, captions))
    if queue:
        app.include_router(upload_routes(queue, captions))

    @app.get("/health", tags=["operations"], openapi_extra={"security": []})
    async def health() -> JSONResponse:
        """200 if a reader would be answered: it passes the same limits, and reads on the same threads."""
        try:
            async with asyncio.timeout(HEALTH_SECONDS):
                await anyio.to_thread.run_sync(lambda: live.files().check_reachable(), abandon_on_cancel=True)
        except TimeoutError:
            return JSONResponse({"status": "the store does not answer in time"}, 503)
        except (FeatshardError, OSError):
            return JSONResponse({"status": "the store cannot be read"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", tags=["operations"], response_class=Response)
    def prometheus() -> Response:
        metrics.images.set(len(live.now()))
        metrics.queued.set(queue.places.used if queue else 0)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def answer_error(request: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"detail": public.text(error.detail)}, error.status_code, error.headers)

    @app.exception_handler(FeatshardError)
    async def explain(request: Request, error: FeatshardError) -> JSONResponse:
        status = next(each for kind, each in STATUSES.items() if isinstance(error, kind))
        return await answer_error(request, HTTPException(status, str(error)))

    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own answer repeats the input, and fails on one that JSON cannot hold."""
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
        return JSONResponse({"detail": "; ".join(problems)}, 422)

    @app.exception_handler(ClientDisconnect)
    async def forget(request: Request, error: ClientDisconnect) -> Response:
        """Without a thread, since hundreds of stalled clients may go at once."""
        return Response(status_code=400)

    app.add_middleware(Guard, tokens=tokens, metrics=metrics, memory=memory)
    description = app.openapi()
    description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"token": []}]
    return app
