"""Features for programs in any language."""

import json
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from featshard.service import answers, limits
from featshard.service.connections import connection_of
from featshard.service.live_store import LiveStore
from featshard.store import FeatureStore


class BatchRequest(msgspec.Struct):
    images: list[str | int]


_BATCH_BODY = {
    "required": True,
    "content": {"application/json": {"schema": msgspec.json.schema(BatchRequest)["$defs"]["BatchRequest"]}},
}


def feature_routes(live: LiveStore, memory: limits.Allowance) -> APIRouter:
    routes = APIRouter(tags=["features"])

    @routes.get("/v1/ids")
    def ids(
        group: str | None = None,
        offset: Annotated[int, Query(ge=0, le=2**32)] = 0,
        limit: Annotated[int, Query(ge=1, le=limits.IDS_A_PAGE)] = limits.IDS_A_PAGE,
    ) -> dict[str, int | list[str]]:
        """`ids`, in the order in which they were added, and their `total`. With `group`, those that have it."""

        def page(store: FeatureStore) -> dict[str, int | list[str]]:
            positions = store.positions(group or None)
            return {"total": len(positions), "ids": store.ids_at(positions[offset : offset + limit].tolist())}

        return live.read(page)

    @routes.get("/v1/records/{group}/{image:path}", **answers.documented("A safetensors file, by field"))
    def record(group: str, image: str) -> Response:
        """One image's arrays. `image` is an id, file name, stem or COCO number; `group` may be a version's id."""
        store = live.now()
        return answers.tensors(
            store.get(image, group), {"id": store.image(image).id, "version": store.version(group).id}
        )

    @routes.post(
        "/v1/batches/{group}",
        openapi_extra={"requestBody": _BATCH_BODY},
        **answers.documented("A safetensors file, by field, with `count`"),
    )
    async def batch(group: str, request: Request) -> Response:
        """Several images' arrays, stacked and zero-padded. The metadata's `ids` is a JSON list."""
        images = await run_in_threadpool(_images_in, await request.body())
        size = await run_in_threadpool(live.read, lambda store: store.batch_bytes(images, group))
        limits.check_batch(len(images), size)
        await memory.borrow(connection_of(request), size)

        def answer(store: FeatureStore) -> Response:
            ids = store.ids_at(map(store.position, images))
            return answers.tensors(
                store.batch(ids, group), {"ids": json.dumps(ids), "version": store.version(group).id}
            )

        return await run_in_threadpool(live.read, answer)

    return routes


def _images_in(body: bytes) -> list[str | int]:
    """Not through FastAPI's validation, which describes every wrong item before any limit is applied."""
    try:
        images = msgspec.json.decode(body, type=BatchRequest).images
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f'The body must be {{"images": [names or numbers]}}: {error}') from None
    limits.check_batch(len(images))
    return images
