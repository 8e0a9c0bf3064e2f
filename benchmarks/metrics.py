"""Times tokenizing, BLEU, ROUGE-L and CIDEr-D beside pycocoevalcap, and compares their scores.

    python -m benchmarks.metrics REFERENCES [--results FILE] [--images N]

Needs pycocoevalcap and Java. Without results, each image's first caption is scored against its others.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import click

from featshard.captioner.data import read_caption_file
from featshard.captioner.metrics import Settings, evaluate, read_results

Scores = dict[str, float]


def toolkit_tokens(captions: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    annotations = {image: [{"caption": text} for text in texts] for image, texts in captions.items()}
    return dict(PTBTokenizer().tokenize(annotations))


def toolkit_scores(results: Mapping[str, str], references: Mapping[str, Sequence[str]]) -> Scores:
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    truths = toolkit_tokens({image: references[image] for image in results})
    candidates = toolkit_tokens({image: [text] for image, text in results.items()})
    bleu, _ = Bleu(4).compute_score(truths, candidates, verbose=0)
    return {
        **{f"BLEU-{order}": score for order, score in enumerate(bleu, 1)},
        "ROUGE-L": Rouge().compute_score(truths, candidates)[0],
        "CIDEr": Cider().compute_score(truths, candidates)[0],
    }


def own_scores(results: Mapping[str, str], references: Mapping[str, Sequence[str]], resamples: int) -> Scores:
    return evaluate(results, references, Settings(resamples=resamples)).scores


@click.command(help=__doc__)
@click.argument("references_file", metavar="REFERENCES", type=click.Path(exists=True, path_type=Path))
@click.option("--results", "results_file", type=click.Path(exists=True, path_type=Path))
@click.option("--images", default=2500, show_default=True)
@click.option("--repeats", default=5, show_default=True)
def main(references_file: Path, results_file: Path | None, images: int, repeats: int) -> None:
    file = read_caption_file(references_file)
    references = file.references()
    if results_file is None:
        results = {image: texts.pop(0) for image, texts in references.items() if len(texts) > 1}
    else:
        results = read_results(results_file, file)
    results = dict(islice(results.items(), images))

    contenders: dict[str, Callable[[], Scores]] = {
        "pycocoevalcap": partial(toolkit_scores, results, references),
        "featshard": partial(own_scores, results, references, resamples=0),
        "featshard, with intervals": partial(own_scores, results, references, Settings().resamples),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    scores = {}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            scores[name] = run()
            seconds[name].append(time.perf_counter() - start)

    click.echo(f"{len(results):,} images, median of {repeats} runs")
    for name in contenders:
        median = statistics.median(seconds[name])
        ratio = statistics.median(seconds["pycocoevalcap"]) / median
        gap = max(abs(score - scores["pycocoevalcap"][metric]) for metric, score in scores[name].items())
        click.echo(f"{name:<26}{median:7.3f} s {ratio:6.1f}x   largest score difference {gap:.1e}")


if __name__ == "__main__":
    main()
