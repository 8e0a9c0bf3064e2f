"""Uploads: received to the disk, queued, and computed a few at a time."""

import asyncio
import logging
import secrets
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from featshard.extract.images import ImageError
from featshard.pipelines.extraction.uploads import Stored, Upload, Uploads, already_stored
from featshard.service import answers, limits
from featshard.service.connections import connection_of
from featshard.service.guard import UPLOADS_ROUTE
from featshard.service.live_store import LiveStore
from featshard.service.views import Captions, image_view
from featshard.store import NotFoundError
from featshard.store.layout.catalog import ContentHash
from featshard.store.layout.records import Arrays

BATCH = 16
FLUSH_SECONDS = 2
RECEIVING_SECONDS = 600
_BODY = {"required": True, "content": answers.BINARY_CONTENT}
_Waiting = tuple[Upload, "asyncio.Future[Stored | Exception]"]


class UploadQueue:
    """Whatever arrives while one batch is computed makes the next, so a lone upload never waits."""

    def __init__(self, uploads: Uploads, live: LiveStore) -> None:
        self.places = limits.Allowance(limits.QUEUED_UPLOADS, "The queue of uploads is full.")
        self._uploads, self._live = uploads, live
        self._waiting: asyncio.Queue[_Waiting | None] = asyncio.Queue()

    async def store(self, request: Request) -> Stored:
        file, digest = self._uploads.scratch / secrets.token_hex(8), ContentHash()
        await self.places.borrow(connection := connection_of(request), 1)
        try:
            async with asyncio.timeout(RECEIVING_SECONDS):
                with file.open("wb") as received:
                    async for chunk in request.stream():
                        received.write(chunk)
                        digest.update(chunk)
            upload = Upload(file, digest.digest())
            if found := await run_in_threadpool(self._live.read, partial(already_stored, content=upload.content)):
                return found
            future: asyncio.Future[Stored | Exception] = asyncio.Future()
            self._waiting.put_nowait((upload, future))
            if isinstance(outcome := await future, Exception):
                raise outcome
            return outcome
        except TimeoutError:
            raise HTTPException(408, f"The upload took more than {RECEIVING_SECONDS} seconds.") from None
        finally:
            self.places.give_back(connection)
            file.unlink(missing_ok=True)

    def close(self) -> None:
        self._waiting.put_nowait(None)

    async def work(self) -> None:
        """Until it is closed and the queue is empty."""
        while True:
            taken = []
            with suppress(TimeoutError):
                taken.append(await asyncio.wait_for(self._waiting.get(), FLUSH_SECONDS))
            taken += [self._waiting.get_nowait() for _ in range(min(BATCH - 1, self._waiting.qsize()))]
            await self._compute([each for each in taken if each])
            if None in taken:
                return

    async def _compute(self, batch: list[_Waiting]) -> None:
        outcomes: dict[bytes, Any]
        try:
            if not batch:
                await asyncio.to_thread(self._uploads.flush)
                return
            uploads = [upload for upload, _ in batch]
            outcomes = await asyncio.to_thread(self._live.read, partial(self._uploads.add, uploads))
        except Exception as error:  # such as a full disk; the next batch may do better
            logging.getLogger(__name__).error("Uploads cannot be stored: %s", error)
            outcomes = {upload.content: limits.busy(f"The upload cannot be stored: {error}") for upload, _ in batch}
        for upload, future in batch:
            outcome = outcomes[upload.content]
            if isinstance(outcome, ImageError):
                outcome = HTTPException(422, f"The upload gives no features: {outcome}.")
            if not future.done():  # shutting down may have cancelled it
                future.set_result(outcome)


def upload_routes(queue: UploadQueue, captions: Captions | None) -> APIRouter:
    routes = APIRouter(tags=["uploads"])

    @routes.post(
        UPLOADS_ROUTE,
        openapi_extra={"requestBody": _BODY},
        **answers.documented("A safetensors file of `group.field` arrays. Its metadata has `id`, `cached`, `caption`."),
    )
    async def upload(request: Request) -> Response:
        """The body is an image file. With `Accept: application/json`, the answer is labels instead of arrays."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the image file itself as the body, as `curl --data-binary @photo.jpg` does.")
        stored = await queue.store(request)
        caption = await captions.view(lambda: stored.store, stored.id) if captions else {}
        as_json = request.headers.get("accept", "").startswith("application/json")
        return await run_in_threadpool(answer, stored, caption, as_json)

    def answer(stored: Stored, caption: dict[str, Any], as_json: bool) -> Response:
        store, image, cached = stored
        if as_json:
            return JSONResponse(image_view(store, image) | caption | {"cached": cached})
        arrays: Arrays = {}
        for group in store.groups():
            with suppress(NotFoundError):  # such as a group of the user's own
                arrays |= {f"{group}.{field}": array for field, array in store.get(image, group).items()}
        said = {"caption": caption["caption"]} if caption else {}
        return answers.tensors(arrays, {"id": image, "cached": str(cached).lower(), **said})

    return routes
