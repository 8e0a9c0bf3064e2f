"""Runs `featshard extract` twice, and reports its workers' memory over time and the rerun's seconds."""

import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import click
import psutil

SAMPLE_SECONDS = 0.5
PERIODS = 5


@click.command(context_settings={"ignore_unknown_options": True}, help=__doc__)
@click.argument("extract_arguments", nargs=-1, type=click.UNPROCESSED)
def main(extract_arguments: tuple[str, ...]) -> None:
    command = [str(Path(sys.executable).with_name("featshard")), "extract", *extract_arguments]
    driver = psutil.Popen(command)
    samples: dict[str, list[int]] = defaultdict(list)
    while driver.poll() is None:
        with suppress(psutil.Error):
            samples["driver"].append(driver.memory_info().rss)
            for child in driver.children(recursive=True):
                if "".join(child.cmdline()).startswith("ray::WorkerProcess"):
                    samples[f"worker {child.pid}"].append(child.memory_info().rss)
        time.sleep(SAMPLE_SECONDS)
    print(f"Peak resident memory in GB, in each of {PERIODS} equal periods:")
    for name, sizes in samples.items():
        step = -(-len(sizes) // PERIODS)
        print(f"  {name}:", *(f"{max(sizes[start : start + step]) / 1e9:.2f}" for start in range(0, len(sizes), step)))
    started = time.perf_counter()
    subprocess.run(command, check=True)
    print(f"Rerun: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
