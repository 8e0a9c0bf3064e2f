"""The HTTP service and its web page."""

from featshard.service.server import serve

__all__ = ["serve"]
