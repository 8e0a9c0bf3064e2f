"""Stored bytes for the Python reader and for mirrors, which check them. Only files that the manifest lists are
ever opened, and no part of a request becomes a path."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from featshard.service import answers, limits
from featshard.service.live_store import LiveStore
from featshard.store.backends import protocol
from featshard.store.layout.manifest import Part


def storage_routes(live: LiveStore, memory: limits.Allowance) -> APIRouter:
    routes = APIRouter(tags=["storage"])

    @routes.get(protocol.FILES_ROUTE + "/{name:path}", **answers.documented("The file's bytes"))
    def file(
        name: str,
        borrow: Annotated[Callable[[int], None], Depends(memory)],
        size: Annotated[int | None, Query(ge=0)] = None,
    ) -> Response:
        """A shard or an index file that the manifest lists. `size` asks for the start of an index file."""
        if isinstance(entry := (files := live.files()).file(name), Part):
            borrow(entry.size)
            return answers.binary(next(files.stream(name))[:size])
        files.check_size(name)
        return StreamingResponse(files.stream(name), 200, {"Content-Length": str(entry.size)}, answers.BINARY)

    @routes.post(protocol.STORED_ROUTE + "/{version}", **answers.documented("The records, one after another"))
    async def stored(
        version: str, request: Request, borrow: Annotated[Callable[[int], None], Depends(memory)]
    ) -> Response:
        """Records as they are stored. The body has 16 bytes for each: shard (u32), offset (u64) and size (u32)."""
        if len(body := await request.body()) % protocol.SPAN.itemsize:
            raise HTTPException(422, f"The body is not a list of {protocol.SPAN.itemsize}-byte entries.")
        spans = np.frombuffer(body, protocol.SPAN)
        limits.check_batch(len(spans), size := int(spans["size"].sum(dtype=np.int64)))
        borrow(size)
        columns = spans["shard"], spans["offset"], spans["size"]
        return answers.binary(await run_in_threadpool(lambda: live.files().read_bytes(version, *columns)))

    return routes
