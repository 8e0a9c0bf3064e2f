"""Trains the captioners on Flickr8k with `--size small`, and scores each once on the test split with beam 3.

DATA has images/, Flickr8k.token.txt and the three official lists. WORK keeps the store, the runs and the
captions; whatever is there already is reused, so the script resumes. METEOR needs Java and pycocoevalcap.
"""

from pathlib import Path

import click

from featshard.captioner.data import read_caption_file
from featshard.captioner.metrics import Settings, evaluate, read_results
from featshard.captioner.models.registry import MODELS
from featshard.cli.terminal import terminal_reporter
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines import caption, extract, train, train_concepts
from featshard.store.snapshot import Snapshot

IN_BOTH_STAGES = ("transformer", "updown", "cfg", "sda")


@click.command(help=__doc__)
@click.argument("data", type=Path)
@click.argument("work", type=Path)
@click.option("--models", default=",".join(MODELS), show_default=True)
@click.option("--preset", default="siglip", show_default=True)
@click.option("--test/--no-test", default=True, help="Leave the test split alone while tuning.")
def main(data: Path, work: Path, models: str, preset: str, test: bool) -> None:
    store, captions = work / "flickr8k.store", data / "Flickr8k.token.txt"
    references = read_caption_file(captions)
    with terminal_reporter() as reporter:
        if not store.exists() or not ConceptRecipe.of_store(Snapshot(store)):
            extract(data / "images", store, preset=preset, reporter=reporter)
            train_concepts(store, captions, splits=data, reporter=reporter)
    for name in models.split(","):
        run, scst_epochs = work / "runs" / name, None if name in IN_BOTH_STAGES else 0
        with terminal_reporter() as reporter:
            report = train(
                store, captions, run, model=name, splits=data, size="small", scst_epochs=scst_epochs, reporter=reporter
            )
        for stage in dict.fromkeys(epoch.stage for epoch in report.history):
            epochs = [epoch for epoch in report.history if epoch.stage == stage]
            best, minutes = max(epochs, key=lambda epoch: epoch.cider), sum(epoch.seconds for epoch in epochs) / 60
            print(f"{name} {stage}: {minutes:.1f} min, validation CIDEr {100 * best.cider:.1f}")
        if test:
            results = work / "captions" / f"{name}.jsonl"
            caption(run, store, results, split="test")
            scores = evaluate(
                read_results(results, references),
                references.references(),
                Settings(("bleu", "meteor", "rouge", "cider")),
            )
            cells = (
                f"{metric} {100 * score:.1f} ({100 * low:.1f}–{100 * high:.1f})"
                for metric, score in scores.scores.items()
                for low, high in [scores.intervals[metric]]
            )
            print(f"{name} test: {', '.join(cells)}, bad endings {scores.bad_endings:.1%}", flush=True)


if __name__ == "__main__":
    main()
