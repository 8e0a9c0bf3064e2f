"""Stored bytes for the Python reader and for mirrors, which check them. Only files that the manifest lists are
ever opened, and no part of a request becomes a path."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from featshard.service import answers, limits
from featshard.service.connections import connection_of
from featshard.service.public_files import PublicFiles
from featshard.store import DamagedStoreError
from featshard.store.backends import protocol
from featshard.store.layout.manifest import Part


def storage_routes(public: PublicFiles, memory: limits.Allowance) -> APIRouter:
    routes, one_at_a_time = APIRouter(tags=["storage"]), CapacityLimiter(1)

    @routes.get(protocol.MANIFEST_ROUTE, tags=["features"], response_model=dict[str, Any])
    def manifest() -> Response:
        """The store's manifest: its groups, and each version's recipe, fields, names and shards."""
        return Response(public.now().manifest, media_type="application/json")

    @routes.get(protocol.FILES_ROUTE + "/{name:path}", **answers.documented("The file's bytes"))
    async def file(name: str, request: Request, size: Annotated[int | None, Query(ge=0)] = None) -> Response:
        """A shard or an index file that the manifest lists. `size` asks for the start of an index file."""
        files = await run_sync(public.now)
        if isinstance(entry := await run_sync(files.entry, name), Part):
            await memory.borrow(connection_of(request), entry.size)
            return answers.binary((await run_sync(next, files.stream(name)))[:size])

        def pieces() -> Iterator[memoryview]:
            with suppress(DamagedStoreError):  # the client sees that the answer is short, or that it is damaged
                yield from files.stream(name)

        return StreamingResponse(pieces(), 200, {"Content-Length": str(entry.size)}, answers.BINARY)

    @routes.get(protocol.CHECKSUMS_ROUTE, **answers.documented("Lines of a shard's name, a space and its checksum"))
    async def checksums() -> Response:
        """Of the shards that are sent with the server's paths blanked out, and so differ from the manifest."""
        files = await run_sync(public.now)

        async def lines() -> AsyncIterator[str]:
            for name in files.shard_names():  # each sends a line, even an empty one, so the client does not time out
                checksum = await run_sync(files.changed_checksum, name, limiter=one_at_a_time)
                yield f"{name} {checksum}\n" if checksum else "\n"

        return StreamingResponse(lines(), media_type=answers.BINARY)

    @routes.post(protocol.STORED_ROUTE + "/{version}", **answers.documented("The records, one after another"))
    async def stored(version: str, request: Request) -> Response:
        """Records as they are stored. The body has 16 bytes for each: shard (u32), offset (u64) and size (u32)."""
        if len(body := await request.body()) % protocol.SPAN.itemsize:
            raise HTTPException(422, f"The body is not a list of {protocol.SPAN.itemsize}-byte entries.")
        spans = np.frombuffer(body, protocol.SPAN)
        limits.check_batch(len(spans), size := int(spans["size"].sum(dtype=np.int64)))
        await memory.borrow(connection_of(request), size)
        return answers.binary(await run_sync(lambda: public.now().read_spans(version, spans)))

    return routes
