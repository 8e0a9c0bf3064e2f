"""The jobs that turn image files into shards."""
