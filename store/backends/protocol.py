"""What the remote reader and the service agree on. It asks for bytes as they are stored, so that their
checksums cover the whole way from the server's disk."""

import numpy as np

TOKEN_VARIABLE = "FEATSHARD_TOKEN"
MANIFEST_ROUTE = "/v1/manifest"
FILES_ROUTE = "/v1/files"
CHECKSUMS_ROUTE = "/v1/checksums"
STORED_ROUTE = "/v1/stored"
SPAN = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("size", "<u4")])
MOST_IMAGES = 4096
MOST_BYTES = 256 << 20
