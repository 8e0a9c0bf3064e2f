"""The HTTP service and its web page."""

from featshard.store.installation import explaining_missing_packages

with explaining_missing_packages():
    from featshard.service.server import serve

__all__ = ["serve"]
