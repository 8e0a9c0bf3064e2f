"""Test data that is too large, or not ours, to commit. It lies in `shared/` beside the checkout."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("FEATSHARD_TEST_DATA", Path(__file__).resolve().parents[3] / "shared"))


def require(available, reason):
    """Skip where something optional is absent, except in CI, which must run everything."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared(relative):
    path = SHARED / relative
    require(path.exists(), f"needs the test data {relative}; set FEATSHARD_TEST_DATA to the folder that holds it")
    return path
