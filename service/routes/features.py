"""Features for programs in any language."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query, Response

from featshard.service import answers, limits
from featshard.service.live_store import LiveStore
from featshard.store import FeatureStore
from featshard.store.backends import protocol


def feature_routes(live: LiveStore, memory: limits.Allowance) -> APIRouter:
    routes = APIRouter(tags=["features"])

    @routes.get(protocol.MANIFEST_ROUTE, response_model=dict[str, Any])
    def manifest() -> Response:
        """The store's manifest: its groups, and each version's recipe, fields, names and shards."""
        return Response(live.files().encoded_manifest(), media_type="application/json")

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

    @routes.post("/v1/batches/{group}", **answers.documented("A safetensors file, by field, with `count`"))
    def batch(
        group: str,
        images: Annotated[list[str | int], Body(embed=True)],
        borrow: Annotated[Callable[[int], None], Depends(memory)],
    ) -> Response:
        """Several images' arrays, stacked and zero-padded. The metadata's `ids` is a JSON list."""

        def answer(store: FeatureStore) -> Response:
            ids = store.ids_at(map(store.position, images))
            limits.check_batch(len(images), size := store.batch_bytes(ids, group))
            borrow(size)
            return answers.tensors(
                store.batch(ids, group), {"ids": json.dumps(ids), "version": store.version(group).id}
            )

        limits.check_batch(len(images))
        return live.read(answer)

    return routes
