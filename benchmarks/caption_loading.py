"""Times loading a generated Karpathy file of COCO's size, and the CIDEr-D reward on it.

python -m benchmarks.caption_loading [--images N]
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import msgspec
import numpy as np

from featshard.captioner.data import Vocabulary, load_dataset
from featshard.captioner.metrics import CiderReward

COCO_IMAGES = 123_287
CAPTIONS_PER_IMAGE = 5
DISTINCT_WORDS = 28_000
BATCH_IMAGES = 16
REWARD_BATCHES = 200


def write_karpathy_file(path: Path, images: int) -> None:
    """Captions of 8 to 13 words drawn by Zipf's law, under COCO's 2014 file names."""
    generator = np.random.default_rng(0)
    words = np.array([f"w{rank:x}" for rank in range(DISTINCT_WORDS)], dtype=object)
    weights = 1 / np.arange(1, DISTINCT_WORDS + 1)
    drawn = generator.choice(words, (images, CAPTIONS_PER_IMAGE, 13), p=weights / weights.sum())
    lengths = generator.integers(8, 14, (images, CAPTIONS_PER_IMAGE))
    entries = []
    for number in range(images):
        captions = [row[:length].tolist() for row, length in zip(drawn[number], lengths[number], strict=True)]
        sentences = [
            {"tokens": tokens, "raw": " ".join(tokens).capitalize() + ".", "imgid": number, "sentid": index}
            for index, tokens in enumerate(captions, number * CAPTIONS_PER_IMAGE)
        ]
        entries.append(
            {
                "filepath": "train2014",
                "filename": f"COCO_train2014_{number:012}.jpg",
                "sentids": [sentence["sentid"] for sentence in sentences],
                "imgid": number,
                "cocoid": number,
                "split": {0: "val", 1: "test", 2: "restval"}.get(number % 25, "train"),
                "sentences": sentences,
            }
        )
    path.write_bytes(msgspec.json.format(msgspec.json.encode({"images": entries}), indent=0))


def report(step: str, start: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    click.echo(f"{step:<44}{time.perf_counter() - start:6.2f} s   peak so far {peak / 1e9:.2f} GB")


@click.command(help=__doc__)
@click.option("--images", default=COCO_IMAGES, show_default=True)
def main(images: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dataset_coco.json")
        with ProcessPoolExecutor(1) as pool:  # keeps the generator's memory out of the measurement
            pool.submit(write_karpathy_file, path, images).result()
        click.echo(f"{images:,} images, {path.stat().st_size / 1e6:.0f} MB")
        store_ids = [f"train2017/{number:012}.jpg" for number in range(images)]
        start = time.perf_counter()
        dataset = load_dataset(path, image_ids=store_ids)
        vocabulary = dataset.vocabulary()
        report("Load, match to 2017 names, build vocabulary", start)

    references = [image.captions for image in dataset.split("train")]
    start = time.perf_counter()
    reward = CiderReward(references, vocabulary)
    report("Prepare the reward", start)

    generator = np.random.default_rng(0)
    seconds = 0.0
    for batch in generator.integers(len(references), size=(REWARD_BATCHES, BATCH_IMAGES)):
        samples = np.full((BATCH_IMAGES * CAPTIONS_PER_IMAGE, 16), Vocabulary.END)
        for row, words in zip(samples, (words for image in batch for words in references[image]), strict=True):
            row[: len(words)] = vocabulary.encode(words)
        start = time.perf_counter()
        reward(samples, batch.repeat(CAPTIONS_PER_IMAGE))
        seconds += time.perf_counter() - start
    click.echo(f"Reward {len(samples)} samples: {1000 * seconds / REWARD_BATCHES:.1f} ms")


if __name__ == "__main__":
    main()
