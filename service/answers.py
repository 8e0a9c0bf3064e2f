"""Binary answers."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

import safetensors.numpy
from fastapi.responses import StreamingResponse

from featshard.store.layout.records import Arrays

BINARY = "application/octet-stream"
BINARY_CONTENT = {BINARY: {"schema": {"type": "string", "format": "binary"}}}
PIECE_BYTES = 4 << 20


def documented(description: str) -> dict[str, Any]:
    """A route's OpenAPI entry, for an answer that is not JSON."""
    responses = {200: {"description": description, "content": BINARY_CONTENT}}
    return {"response_class": StreamingResponse, "responses": responses}


def binary(data: bytes | bytearray | memoryview) -> StreamingResponse:
    """In pieces, so that the request lasts, and counts against the limits, until a slow client has them."""

    async def pieces() -> AsyncIterator[memoryview]:
        for start in range(0, len(data), PIECE_BYTES):
            yield memoryview(data)[start : start + PIECE_BYTES]

    return StreamingResponse(pieces(), media_type=BINARY, headers={"Content-Length": str(len(data))})


def tensors(arrays: Arrays, metadata: Mapping[str, str]) -> StreamingResponse:
    return binary(safetensors.numpy.save(arrays, dict(metadata)))
