"""Binary answers."""

from collections.abc import Mapping
from typing import Any

import safetensors.numpy
from fastapi import Response

from featshard.store.layout.records import Arrays

BINARY = "application/octet-stream"
BINARY_CONTENT = {BINARY: {"schema": {"type": "string", "format": "binary"}}}


def documented(description: str) -> dict[str, Any]:
    """A route's OpenAPI entry, for an answer that is not JSON."""
    responses = {200: {"description": description, "content": BINARY_CONTENT}}
    return {"response_class": Response, "responses": responses}


def binary(data: bytes | memoryview) -> Response:
    return Response(data, media_type=BINARY)


def tensors(arrays: Arrays, metadata: Mapping[str, str]) -> Response:
    return binary(safetensors.numpy.save(arrays, dict(metadata)))
