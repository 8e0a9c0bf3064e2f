import json
import shutil
from importlib.util import find_spec

import pytest

from featshard.captioner.data import read_caption_file
from featshard.captioner.metrics import read_results
from tests.support.shared_data import require, shared


@pytest.fixture
def write(tmp_path):
    """Writes text exactly as given, or anything else as JSON."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return path

    return write_file


@pytest.fixture
def toolkit():
    require(find_spec("pycocoevalcap"), "needs pycocoevalcap: pip install pycocoevalcap")


@pytest.fixture
def java(toolkit):
    require(shutil.which("java"), "needs a Java runtime on the PATH")


@pytest.fixture(scope="session")
def coco_sample():
    """Results, references, and pycocoevalcap's scores for them."""
    references = read_caption_file(shared("metrics/references.json"))
    results = read_results(shared("metrics/results.json"), references)
    return results, references.references(), json.loads(shared("metrics/expected.json").read_text())
