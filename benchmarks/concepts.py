"""Scores a store's trained concept detector on the test split, beside word frequency alone and beside the
untrained concepts. An untrained concept stands for the caption words that equal the last word of its
class's name, or its plural; other words fall back on their frequency."""

from pathlib import Path

import click
import numpy as np

from featshard.captioner.data import load_dataset
from featshard.cli.figure_table import print_figures
from featshard.extract.concepts.quality import measure_quality
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines.concepts.training import word_scores, words_present
from featshard.store import FeatureStore
from featshard.store.snapshot import Snapshot


def untrained_scores(snapshot: Snapshot, ids: list[str], words: list[str], frequency: np.ndarray) -> np.ndarray:
    versions = (series.version for series in snapshot.manifest.series.values() if not series.attachments)
    version = next(each for each in versions if each.group == "concepts")
    last_words = [name.split()[-1] for name in version.names["words"]]
    stands_for = np.array([[word in (last, f"{last}s") for word in words] for last in last_words])
    concepts = FeatureStore(snapshot).batch(ids, version.id)
    detected = (stands_for[concepts["words"]] * concepts["scores"][..., None]).max(axis=1)
    return np.where(stands_for.any(axis=0), detected, frequency)


@click.command(help=__doc__)
@click.argument("path", metavar="STORE", type=Path)
@click.option("--captions", type=Path, required=True)
@click.option("--splits", type=Path)
def main(path: Path, captions: Path, splits: Path | None) -> None:
    snapshot = Snapshot(path)
    store, recipe = FeatureStore(snapshot), ConceptRecipe.of_store(snapshot)
    dataset, words = load_dataset(captions, splits, store.ids(), store=store), recipe.description.words
    test, frequency = dataset.split("test"), words_present(dataset.split("train"), words).mean(axis=0)
    present = words_present(test, words)
    systems = {
        "Trained": word_scores(store, recipe, test),
        "Untrained": untrained_scores(snapshot, [image.id for image in test], words, frequency),
        "Frequency": np.broadcast_to(frequency, present.shape),
    }
    results = [measure_quality(scores, present, recipe.description.parts_of_speech) for scores in systems.values()]
    rows = [
        [f"AP, {part}", *(f"{each.average_precision[part]:.3f}" for each in results)]
        for part in results[0].average_precision
    ]
    top_nouns = ["Precision, top 5 nouns", *(f"{each.top_nouns_precision:.3f}" for each in results)]
    print_figures([[f"{len(test):,} test images", *systems], *rows, top_nouns])


if __name__ == "__main__":
    main()
