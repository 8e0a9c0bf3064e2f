"""Stored bytes for the Python reader and for mirrors, which check them. Only files that the manifest lists are
ever opened, and no part of a request becomes a path."""

import os
from collections.abc import Callable, Iterator
from typing import Annotated, BinaryIO

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from featshard.service import answers, limits
from featshard.service.live_store import LiveStore, files_of
from featshard.store import DamagedStoreError
from featshard.store.backends import protocol
from featshard.store.layout.logs import read_log
from featshard.store.layout.manifest import Part
from featshard.store.layout.shard_reading import check_size, read_spans

GONE = "The store no longer lists this file."


def storage_routes(live: LiveStore, memory: limits.Allowance) -> APIRouter:
    routes = APIRouter(tags=["storage"])

    @routes.get(protocol.FILES_ROUTE + "/{name:path}", **answers.documented("The file's bytes"))
    def file(
        name: str,
        borrow: Annotated[Callable[[int], None], Depends(memory)],
        size: Annotated[int | None, Query(ge=0)] = None,
    ) -> Response:
        """A shard or an index file that the manifest lists. `size` asks for the start of an index file."""
        snapshot = files_of(live.now())
        if (entry := snapshot.manifest.files.get(name)) is None:
            raise HTTPException(410, GONE)
        if isinstance(entry, Part):
            borrow(entry.size)
            return answers.binary(memoryview(read_log(snapshot.root, (entry,)))[:size])
        try:
            check_size(snapshot.root / name, entry)
            pieces = _pieces((snapshot.root / name).open("rb"))
        except FileNotFoundError:
            raise DamagedStoreError(GONE) from None
        return StreamingResponse(pieces, media_type=answers.BINARY, headers={"Content-Length": str(entry.size)})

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
        return answers.binary(await run_in_threadpool(read, version, spans.tolist(), size))

    def read(version: str, spans: list[tuple[int, int, int]], size: int) -> memoryview:
        snapshot = files_of(live.now())
        series, data = snapshot.manifest.series.get(version), np.empty(size, np.uint8).data
        by_shard: dict[int, list[tuple[int, memoryview]]] = {}
        end = 0
        for shard, offset, length in spans:
            if not series or shard not in series.shards or offset + length > series.shards[shard].size:
                raise HTTPException(410, GONE)
            by_shard.setdefault(shard, []).append((offset, data[end : (end := end + length)]))
        for shard, wanted in by_shard.items():
            read_spans(snapshot.shard_path(version, shard), wanted)
        return data

    return routes


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: os.read(file.fileno(), answers.PIECE_BYTES), b"")
