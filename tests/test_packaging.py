import configparser
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from featshard import pipelines
from featshard.store import FeatureStore
from featshard.store.installation import explaining_missing_packages
from tests.support.photos import QUICK_OPTIONS
from tests.support.serving import READ, serving
from tests.support.stores import add, arrays_of, numbered

ROOT = Path(__file__).parents[1]
PACKAGES = [marker.parent.name for marker in ROOT.glob("*/py.typed")]
# uvicorn is faster with the first two, and huggingface_hub must not get one version of the third.
USED_BY_OTHERS = {"httptools", "uvloop", "httpx2"}


def copy_source(source):
    """Builds leave files where they run."""
    for name in (*PACKAGES, "reader"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    return source


def test_the_wheel_holds_every_source_file_and_runs_outside_the_checkout(tmp_path, photos):
    source = copy_source(tmp_path / "source")
    files = (path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file())
    sources = {f"featshard/{path.relative_to(source)}" for path in files}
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


def test_the_reader_installs_small_and_reads_a_served_store(tmp_path):
    """With the README's command, in a new environment."""
    home = tmp_path / "environment"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"FEATSHARD_TOKEN": READ}

    def run(program, *arguments, status=0, cwd=tmp_path):
        command = [home / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    subprocess.run([sys.executable, "-m", "venv", home], env=variables, check=True)
    command = re.search(r"pip install \S*reader", (ROOT / "README.md").read_text())[0]
    run(*command.split(), cwd=copy_source(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    assert "No broken requirements" in run("pip", "check")
    assert sum(path.lstat().st_blocks * 512 for path in home.rglob("*")) < 150e6

    store = add(tmp_path / "store", numbered(0, 5))
    read = "import sys, featshard.store as s; print(s.FeatureStore.open(sys.argv[1]).get('3.jpg', 'regions')['boxes'])"
    with serving(store) as service:
        for location in (service.url, store):
            assert run("python", "-c", read, location) == f"{arrays_of(3)['boxes']}\n"
            assert "5 images" in run("featshard", "info", location)
            assert "all intact" in run("featshard", "verify", location)
        assert "5 images" in run("featshard", "mirror", service.url, "-o", "mirror")
        assert "5 images" in run("featshard", "copy", service.url, "-o", "copy")
    assert "a run of cfg" in run("featshard", "info", ROOT / "tests/fixtures/format-1/run")
    assert "train-concepts" in run("featshard", "--help")

    for job in ("extract . -o new", "serve store", "caption run store", "export store --format parquet -o a"):
        said = run("featshard", *job.split(), status=1)
        assert "`pip install .`" in said
        assert "Traceback" not in said
    for names in ("pipelines import train", "service import serve", "captioner.loading import FeatureDataset"):
        assert "`pip install .`" in run("python", "-c", f"from featshard.{names}", status=1).splitlines()[-1]


def test_a_package_that_the_users_own_code_lacks_is_not_ours_to_explain():
    with pytest.raises(ModuleNotFoundError, match=r"^No module named"), explaining_missing_packages():
        import a_package_of_the_users  # noqa: F401


def test_a_job_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(pipelines.add_features)) is pipelines.add_features


def test_the_source_imports_every_dependency():
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    required = {canonicalize_name(x) for x in re.findall(r"^[\w-]+", settings["options"]["install_requires"], re.M)}
    text = "".join(path.read_text() for name in PACKAGES for path in (ROOT / name).rglob("*.py"))
    owners, modules = packages_distributions(), set(re.findall(r"^\s*(?:from|import) (\w+)", text, re.M))
    assert required - {canonicalize_name(x) for module in modules for x in owners.get(module, ())} == USED_BY_OTHERS
