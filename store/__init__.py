"""The feature store: immutable LMDB shards listed by a manifest. Needs neither torch nor Ray."""

from featshard.store.errors import AmbiguousNameError, DamagedStoreError, FeatshardError, NotFoundError, ServiceError
from featshard.store.reader import FeatureStore, ImageInfo

__all__ = [
    "AmbiguousNameError",
    "DamagedStoreError",
    "FeatshardError",
    "FeatureStore",
    "ImageInfo",
    "NotFoundError",
    "ServiceError",
]
