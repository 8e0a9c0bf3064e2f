"""Loads the service on loopback with batches of 64 images' regions.

First one and two readers take batches through each interface, beside nginx (if it is installed) sending a file of a
batch's size. Then 32 readers, which compare every batch with the folder's, go on while `featshard extract` appends
the photographs of FOLDER to a copy of the store. Client and server share the machine's cores.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np
import psutil
import safetensors.numpy
import urllib3

from benchmarks.timing import duration, machine, timed
from featshard.cli.figure_table import print_figures
from featshard.store import FeatureStore
from tests.support.photos import COMMAND
from tests.support.serving import READ, serving

BATCH = 64
NGINX = """daemon off; master_process off; pid pid; error_log stderr; events {{}}
http {{ access_log off; sendfile on; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .; server {{ listen 127.0.0.1:{port}; root .; }} }}"""


def reader(interface: str, url: str) -> Callable[[list[str]], dict[str, np.ndarray]]:
    if interface == "Python reader":
        return partial(FeatureStore.open(url, token=READ).batch, group="regions")
    if interface == "nginx":
        return lambda ids: {"file": np.frombuffer(urllib3.request("GET", url).data, np.uint8)}
    post = partial(urllib3.PoolManager(retries=False).request, "POST", headers={"Authorization": f"Bearer {READ}"})
    return lambda ids: safetensors.numpy.load(post(f"{url}/v1/batches/regions", json={"images": ids}).data)


def read_for(seconds: float, url: str, root: Path, check: bool, interface: str, seed: int) -> list[tuple[float, int]]:
    """Each batch's seconds and bytes. Any error ends the benchmark."""
    local, read, random = FeatureStore.open(root), reader(interface, url), np.random.default_rng(seed)
    ids, timings, deadline = list(local.ids("regions")), [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        wanted = [ids[index] for index in random.integers(len(ids), size=BATCH)]
        took, batch = timed(partial(read, wanted))
        timings.append((took, sum(array.nbytes for array in batch.values())))
        if check:
            assert all(batch[name].tobytes() == each.tobytes() for name, each in local.batch(wanted, "regions").items())
    return timings


def read_in_threads(work: Callable[[str, int], list], interfaces: list[str], seed: int) -> list[tuple[float, int]]:
    with ThreadPoolExecutor(len(interfaces)) as threads:
        return [each for part in threads.map(work, interfaces, range(seed, seed + len(interfaces))) for each in part]


def load(title: str, interfaces: list[str], processes: int, seconds: float, *where: object) -> list[str]:
    work = partial(read_in_threads, partial(read_for, seconds, *where), interfaces)
    with ProcessPoolExecutor(processes) as pool:
        took, parts = timed(lambda: list(pool.map(work, range(0, 100 * processes, 100))))
    latencies, sizes = np.array([each for part in parts for each in part]).T
    percentiles = (duration(np.percentile(latencies, each)) for each in (50, 99))
    return [
        title,
        str(processes * len(interfaces)),
        f"{len(sizes):,}",
        f"{sizes.sum() / took / 1e6:,.0f}",
        *percentiles,
    ]


@contextmanager
def nginx(folder: Path, size: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "batch").write_bytes(os.urandom(size))
    (folder / "nginx.conf").write_text(NGINX.format(port=port))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf"]) as process:
        time.sleep(1)
        try:
            yield f"http://127.0.0.1:{port}/batch"
        finally:
            process.terminate()


@click.command(help=__doc__)
@click.argument("store", type=Path)
@click.argument("folder", type=Path)
@click.option("--preset", default="compact", show_default=True, help="The store's.")
@click.option("--seconds", default=60, show_default=True)
def main(store: Path, folder: Path, preset: str, seconds: int) -> None:
    rows = [["", "Readers", "Batches", "MB/s", "Median", "99th percentile"]]
    with tempfile.TemporaryDirectory(dir=store.parent) as work:
        root = shutil.copytree(store, Path(work, "store"), copy_function=os.link)
        local = FeatureStore.open(root)
        size = sum(array.nbytes for array in local.batch(list(local.ids("regions"))[:BATCH], "regions").values())
        if shutil.which("nginx"):
            with nginx(Path(work), size) as url:
                rows += [load("nginx", ["nginx"], readers, 4, url, root, False) for readers in (1, 2)]
        with serving(root) as service, ThreadPoolExecutor(1) as thread:
            interfaces = ["Python reader", "safetensors"]
            rows += [load(each, [each], count, 4, service.url, root, False) for each in interfaces for count in (1, 2)]
            extraction = [
                COMMAND,
                "extract",
                folder,
                "-o",
                root,
                "--preset",
                preset,
                "--name",
                "appended",
                "--workers",
                "0",
            ]
            with subprocess.Popen(extraction, stderr=subprocess.DEVNULL) as appending:
                loading = thread.submit(
                    load, "Both, checked, beside an extraction", interfaces * 4, 4, seconds, service.url, store, True
                )
                samples = []
                while not loading.done():
                    samples.append(
                        (
                            psutil.Process(service.process.pid).memory_info().rss,
                            service.request("/v1/ids?limit=1").json()["total"],
                        )
                    )
                    time.sleep(1)
                appending.terminate()
            rows.append(loading.result())
            refused = [
                line
                for line in service.request("/metrics").data.decode().splitlines()
                if "_total{" in line and '"200"' not in line
            ]
    print(f"{machine()}; a batch is {size / 1e6:.1f} MB")
    print_figures(rows)
    memory, totals = np.array(samples).T
    quarters = ", ".join(f"{part.max() / 1e6:.0f}" for part in np.array_split(memory, 4))
    print(f"The service's peak memory by quarter: {quarters} MB. Images served: {totals[0]:,} to {totals[-1]:,}.")
    print(f"Answers other than 200: {json.dumps(refused)}")


if __name__ == "__main__":
    main()
