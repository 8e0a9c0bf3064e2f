"""Images for tests, and the command as users run it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from featshard.store import FeatshardError, FeatureStore

COMMAND = str(Path(sys.executable).with_name("featshard"))
QUICK = {"backbone": "resnet18.a1_in1k", "features": ["global"]}
QUICK_OPTIONS = ["--backbone", "resnet18.a1_in1k", "--features", "global"]


def sample_photos(folder):
    from skimage import data

    folder.mkdir()
    for name in ("astronaut", "chelsea", "coffee"):
        Image.fromarray(getattr(data, name)()).save(folder / f"{name}.png")
    return folder


def write_image(path, seed, size=(48, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(blocks).resize(size).save(path, "PNG")
    return path


def write_images(folder, count, first=0):
    for seed in range(first, first + count):
        write_image(folder / f"{seed}.png", seed)
    return folder


def featshard(*arguments, status=0, **variables):
    result = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def start_featshard(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that unless it is handled here.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen([COMMAND, *map(str, arguments)], start_new_session=True, **pipes)
    finally:
        signal.signal(signal.SIGINT, earlier)


def wait_for_images(store, process):
    """Until the running job has published something."""
    while process.poll() is None:
        try:
            if count := len(FeatureStore.open(store)):
                return count
        except FeatshardError:
            pass
        time.sleep(0.05)
    raise AssertionError(process.communicate())


def cosines(first, second):
    first, second = (np.asarray(side, np.float64) for side in (first, second))
    return np.vecdot(first, second) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)
