"""On real Ray processes, all of them private and on loopback."""

import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from featshard.extract.recipe import Recipe
from featshard.pipelines import extract
from featshard.pipelines.execution.ray_session import private_environment
from featshard.pipelines.extraction.shard_job import ShardJob
from featshard.store import FeatshardError, FeatureStore
from featshard.store.upkeep.verify import verify
from tests.support.photos import (
    QUICK,
    QUICK_OPTIONS,
    cosines,
    featshard,
    start_featshard,
    wait_for_images,
    write_images,
)

# Loaded by every process of the job. It stands in for a decoder with a bug, and for a slow machine.
TROUBLE = """
import os, time
from PIL import Image
real_open = Image.open
def troubled_open(file, *arguments, **options):
    time.sleep(float(os.environ.get("DECODING_SECONDS", 0)))
    if hasattr(file, "getvalue") and file.getvalue().endswith(b"poison"):
        os.kill(os.getpid(), 9)
    return real_open(file, *arguments, **options)
Image.open = troubled_open
"""


@pytest.fixture
def trouble(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(TROUBLE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


def assert_whole(store, folder):
    """Equal to what one undisturbed process makes."""
    extract(folder, store.with_name("reference"), workers=0, **QUICK)
    found, expected = FeatureStore.open(store), FeatureStore.open(store.with_name("reference"))
    assert sorted(found.ids()) == sorted(expected.ids())
    assert cosines(*(each.batch(expected.ids(), "global")["features"] for each in (found, expected))).min() > 0.9999
    assert not verify(store).damage


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_a_private_ray_stays_private_and_a_killed_driver_resumes(tmp_path, trouble, monkeypatch):
    folder, store = write_images(tmp_path / "photos", 60), tmp_path / "store"
    arguments = ["extract", folder, "-o", store, *QUICK_OPTIONS, "--workers", 2, "--json"]
    with monkeypatch.context() as patch:
        patch.setenv("DECODING_SECONDS", "0.5")
        driver = start_featshard(*arguments)
    wait_for_images(store, driver)
    children = psutil.Process(driver.pid).children(recursive=True)
    try:
        connections = [each for process in children for each in process.net_connections()]
        assert any(each.status == psutil.CONN_LISTEN for each in connections)
        assert all(is_loopback(end) for each in connections for end in (each.laddr, each.raddr) if end)
        variables = next(process for process in children if process.name() == "gcs_server").environ()
        assert (variables["RAY_AUTH_MODE"], variables["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
        assert Path(variables["HOME"], "ray_bootstrap_config.yaml").exists()
        assert "Another job" in featshard(*arguments, status=1).stderr
    finally:
        driver.kill()
        driver.wait()
    try:
        kept = len(FeatureStore.open(store))
        report = json.loads(featshard(*arguments).stdout)
    finally:
        for process in children:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        driver.communicate()
    assert 0 < kept < 60
    assert (report["cached"], report["extracted"]) == (kept, 60 - kept)
    assert_whole(store, folder)


def test_ctrl_c_ends_every_process(tmp_path, trouble, monkeypatch):
    monkeypatch.setenv("DECODING_SECONDS", "0.5")
    store = tmp_path / "store"
    driver = start_featshard(
        "extract", write_images(tmp_path / "photos", 60), "-o", store, *QUICK_OPTIONS, "--workers", 1
    )
    kept = wait_for_images(store, driver)
    children = psutil.Process(driver.pid).children(recursive=True)
    os.killpg(driver.pid, signal.SIGINT)
    _, messages = driver.communicate()
    assert driver.returncode == 130
    assert "Traceback" not in messages
    assert len(FeatureStore.open(store)) >= kept
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(children, 30)[1])


def test_an_image_that_kills_its_worker_is_isolated(tmp_path, trouble):
    folder, store = write_images(tmp_path / "photos", 8), tmp_path / "store"
    with (folder / "2.png").open("ab") as file:
        file.write(b"poison")
    arguments = ["extract", folder, "-o", store, *QUICK_OPTIONS]
    assert "2.png: it kills the worker" in featshard(*arguments, "--workers", 2, status=3).stderr
    assert len(FeatureStore.open(store)) == 7
    # Small as the rerun is, it must not take that image into the driver's own process.
    assert "cached 7, failed 1" in featshard(*arguments, status=3).stderr


TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
options = {"num_cpus": 1, "object_store_memory": 100 << 20}
cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **options})
try:
    second = cluster.add_node(**options)
    print("address", cluster.address, flush=True)
    sys.stdin.readline()
    cluster.remove_node(second, allow_graceful=False)
    sys.stdin.read()
finally:
    cluster.shutdown()
"""


def test_a_node_is_lost_mid_run(tmp_path, trouble, monkeypatch):
    folder, store = write_images(tmp_path / "photos", 70), tmp_path / "store"
    with private_environment() as variables, monkeypatch.context() as patch:
        for name, value in (variables | {"DECODING_SECONDS": "0.25"}).items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", TWO_NODES], **pipes) as cluster:
            address = next(line.split()[1] for line in cluster.stdout if line.startswith("address"))
            driver = start_featshard("extract", folder, "-o", store, *QUICK_OPTIONS, "--address", address, "--json")
            wait_for_images(store, driver)
            print(file=cluster.stdin, flush=True)
            output, messages = driver.communicate()
    assert driver.returncode == 0, messages
    assert "Ray workers: 2" in messages
    assert "A worker was lost" in messages
    assert json.loads(output)["extracted"] == 70
    assert_whole(store, folder)


def test_a_worker_that_cannot_see_the_files_says_so(tmp_path):
    job = ShardJob(Recipe(), "cpu", "auto", tmp_path / "store" / "scratch" / "job", [[str(tmp_path / "a.jpg")]])
    with pytest.raises(FeatshardError, match=r"cannot read .*a\.jpg or write to the store .*store\."):
        job.worker(1)


def test_an_address_where_nothing_answers(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(FeatshardError, match="No Ray cluster answers"):
            extract(
                write_images(tmp_path / "photos", 1),
                tmp_path / "store",
                address=f"127.0.0.1:{unused.getsockname()[1]}",
                **QUICK,
            )
