"""The web page, and the data behind it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from featshard.service.guard import PAGE_FILES
from featshard.service.live_store import LiveStore
from featshard.service.neighbours import Neighbours, vector_group
from featshard.service.public_files import PublicFiles
from featshard.service.search import Kind, Search, columns_of, intact
from featshard.service.tokens import Access
from featshard.service.views import Captions, image_view, photo_view
from featshard.store import FeatshardError, FeatureStore
from featshard.store.layout.hiding import hidden_in_json
from featshard.store.layout.versions import UNLABELLED
from featshard.store.upkeep.summary import summarise

Offset = Annotated[int, Query(ge=0, le=2**32)]
Limit = Annotated[int, Query(ge=1, le=1000)]
NEIGHBOURS_SHOWN = 12
SLOW_THREADS = 6


def page_routes(live: LiveStore, public: PublicFiles, captions: Captions | None) -> APIRouter:
    routes, search, neighbours = APIRouter(tags=["page"]), Search(), Neighbours()
    slow = CapacityLimiter(SLOW_THREADS)  # of their own, so that visitors never hold up readers of features
    for route, name in PAGE_FILES.items():
        routes.get(route, include_in_schema=False)(_static(Path(__file__).parents[1] / "page" / name))

    def prepare() -> None:
        with suppress(FeatshardError):  # the search that needs it will say so
            search.prepare(live.now())
            neighbours.prepare(live.now())

    preparing = threading.Thread(target=prepare, daemon=True)
    first_visit = threading.Lock()

    @routes.get("/v1/page/overview", response_model=dict[str, Any])
    def overview(request: Request) -> Response:
        """The store's summary, the words that can be searched for, and what this token and service can do."""
        if first_visit.acquire(blocking=False):
            preparing.start()
        store = live.now()
        summary = hidden_in_json(msgspec.to_builtins(summarise(store)))
        words = {
            kind: sorted(set(store.names(column.group, column.ids)) - {UNLABELLED})
            for kind, column in columns_of(store).items()
        }
        extras = {"name": Path(live.location).name, "failures": len(summary["failures"]), "words": words}
        extras["has_neighbours"] = bool(vector_group(store))
        abilities = {"run": captions and captions.name, "uploads": request.scope["access"] == Access.UPLOAD}
        return Response(msgspec.json.encode(summary | extras | abilities), media_type="application/json")

    @routes.get("/v1/page/search")
    async def find(
        kind: Kind = "name", q: Annotated[str, Query(max_length=1000)] = "", offset: Offset = 0, limit: Limit = 60
    ) -> dict[str, Any]:
        """The `ids` that fit, best first, their `total`, and how many were left out of this page as `damaged`. An empty
        query fits every image."""

        def page(store: FeatureStore) -> dict[str, Any]:
            found = search.find(store, kind, q)
            ids = store.ids_at(found[offset : offset + limit].tolist())
            shown = intact(store, kind, ids) if q.strip() else ids
            return {"total": len(found), "ids": shown, "damaged": len(ids) - len(shown)}

        return await run_sync(live.read, page, limiter=slow)

    @routes.get("/v1/page/image")
    def image(id: str) -> dict[str, Any]:
        """An image's size, labelled boxes and concepts."""
        return image_view(live.now(), id)

    @routes.get("/v1/page/neighbours")
    async def nearest(id: str) -> list[dict[str, Any]]:
        """The nearest images by global feature."""
        found = await run_sync(live.read, partial(neighbours.nearest, image=id, count=NEIGHBOURS_SHOWN), limiter=slow)
        return [{"id": other, "cosine": cosine} for other, cosine in found]

    @routes.get("/v1/page/caption")
    async def caption(id: str) -> dict[str, Any]:
        """The run's caption, and where it looked for each word."""
        if not captions:
            raise HTTPException(404, "This service was started without --run.")
        return await captions.view(live.now, id)

    @routes.get("/v1/page/photo", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def photo(id: str, side: Annotated[int, Query(ge=16, le=2048)] = 1024) -> Response:
        """The photograph, upright, at most `side` pixels long, and without its metadata."""
        return Response(await run_sync(lambda: photo_view(live.now(), id, side), limiter=slow), media_type="image/jpeg")

    @routes.get("/v1/page/failures")
    def failures(offset: Offset = 0, limit: Limit = 100) -> dict[str, Any]:
        """The inputs that gave no features, with the reasons."""
        found = public.now().failures
        return {"total": len(found), "failures": msgspec.to_builtins(found[offset : offset + limit])}

    return routes


def _static(path: Path) -> Callable[[], FileResponse]:
    return lambda: FileResponse(path)
