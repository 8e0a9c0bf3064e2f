import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from featshard.store import FeatureStore
from tests.support.photos import QUICK_OPTIONS

ROOT = Path(__file__).parents[1]
PACKAGES = [marker.parent.name for marker in ROOT.glob("*/py.typed")]


def test_the_wheel_holds_every_source_file_and_runs_outside_the_checkout(tmp_path, photos):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    sources = {f"featshard/{path.relative_to(tmp_path / 'source')}" for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "source"], cwd=tmp_path, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == sources
        wheel.extractall(tmp_path / "site")
    program = "from featshard.cli import main; assert '/site/' in main.__file__; main.main()"
    command = [sys.executable, "-c", program, "extract", photos, "-o", "store", *QUICK_OPTIONS]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert len(FeatureStore.open(tmp_path / "store")) == 3
