"""Each module measures one thing beside its peer: `python -m benchmarks.NAME --help`."""
