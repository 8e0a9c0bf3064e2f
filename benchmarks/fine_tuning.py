"""Fine-tunes RUN on 100 of COCO's photographs, and scores it on the rest, beside RUN itself and a model from nothing.

COCO has val2017/ and captions_val2017.json. The 100 are the first by name: 85 to train on and 15 to validate.
RUN must have been trained on `siglip` features. WORK keeps the store and the runs, and is reused.
"""

from pathlib import Path

import click

from featshard.captioner.data import read_caption_file
from featshard.captioner.metrics import Settings, evaluate, read_results
from featshard.captioner.run_folder import Run
from featshard.cli.figure_table import print_figures
from featshard.pipelines import caption, extract, train


@click.command(help=__doc__)
@click.argument("run", type=Path)
@click.argument("coco", type=Path)
@click.argument("work", type=Path)
def main(run: Path, coco: Path, work: Path) -> None:
    store, lists, captions = work / "coco.store", work / "splits", coco / "captions_val2017.json"
    model, names = Run.open(run).description.model, sorted(path.name for path in (coco / "val2017").iterdir())
    lists.mkdir(parents=True, exist_ok=True)
    for split, part in (("train", names[:85]), ("val", names[85:100]), ("test", names[100:])):
        (lists / f"{split}.txt").write_text("\n".join(part))
    extract(coco / "val2017", store, features=model.groups)
    tuned = train(store, captions, work / "tuned", splits=lists, init=run)
    fresh = train(store, captions, work / "fresh", splits=lists, model=model.name, size="small")
    rows, references = [["", "Seconds", "Validation CIDEr", "Test CIDEr"]], read_caption_file(captions)
    for folder, report in ((run, None), (work / "fresh", fresh), (work / "tuned", tuned)):
        caption(folder, store, results := work / f"{folder.name}.jsonl", images=names[100:])
        scores = evaluate(read_results(results, references), references.references(), Settings(("cider",)))
        score, (low, high) = scores.scores["CIDEr"], scores.intervals["CIDEr"]
        training = [f"{report.seconds:.0f}", f"{100 * report.best.cider:.1f}"] if report else ["", ""]
        rows.append([folder.name, *training, f"{100 * score:.1f} ({100 * low:.1f}–{100 * high:.1f})"])
    print_figures(rows)


if __name__ == "__main__":
    main()
