"""The whole speed table, then every command and Python function, then the GPU part. Each runs in a process of its
own, one after another; give them the machine.

DATA holds data/coco/val2017, data/flickr8k and metrics/references.json. STORE is Flickr8k's, with trained concepts.
A row whose peer is not given is left out, and said to be. Each module's --help describes its peer.
"""

import subprocess
import sys
from pathlib import Path

import click


@click.command(help=__doc__)
@click.argument("data", type=Path)
@click.argument("store", type=Path)
@click.option("--frcnn-peer", type=Path)
@click.option("--frcnn-weights", type=Path)
@click.option("--captioning-peer", type=Path)
def main(data: Path, store: Path, frcnn_peer: Path, frcnn_weights: Path, captioning_peer: Path) -> None:
    photos, flickr = data / "data/coco/val2017", data / "data/flickr8k"
    captions = ("--captions", flickr / "Flickr8k.token.txt", "--splits", flickr)
    parts = {
        "extraction": (photos,),
        "frcnn": (photos, "--peer", frcnn_peer, "--weights", frcnn_weights),
        "reading": (store,),
        "captioner_speed": (store, *captions, "--peer", captioning_peer),
        "metrics": (data / "metrics/references.json", "--results", data / "metrics/results.json"),
        "interfaces": (),
        "gpu": (),
    }
    left_out = []
    for module, arguments in parts.items():
        print(f"\n{module}", flush=True)
        if None in arguments or subprocess.call([sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]):
            left_out.append(module)
    print(f"\nNot measured: {', '.join(left_out) or 'nothing'}.")


if __name__ == "__main__":
    main()
