"""`featshard evaluate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from featshard.cli.caption_options import reading_options
from featshard.cli.figure_table import print_figures
from featshard.cli.options import PATH, json_option

if TYPE_CHECKING:
    from featshard.captioner.metrics import Comparison, Report


@click.command("evaluate")
@click.argument("results", type=PATH)
@click.argument("second", type=PATH, required=False)
@click.option(
    "--references",
    required=True,
    type=PATH,
    metavar="FILE",
    help="The true captions, in any format that --captions reads.",
)
@click.option(
    "--metrics",
    default="bleu,rouge,cider",
    show_default=True,
    metavar="LIST",
    help="Any of bleu, rouge, cider, meteor and spice. The last two need Java and pycocoevalcap.",
)
@click.option(
    "--frequencies",
    type=click.Choice(["scored", "all"]),
    default="scored",
    show_default=True,
    help="Take CIDEr's document frequencies from the scored images, as papers do, or from all references.",
)
@click.option("--resamples", default=1000, show_default=True, help="For the bootstrap; 0 turns it off.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For the bootstrap.")
@reading_options
@json_option
def command(
    results: Path,
    second: Path | None,
    references: Path,
    metrics: str,
    frequencies: Literal["scored", "all"],
    resamples: int,
    seed: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Score captions against references.

    RESULTS is a caption file with one caption for each image. With a SECOND file for the same
    images, the two are compared by a paired bootstrap. A chosen column is used in each file that has it.
    """
    from featshard.captioner.metrics import Settings, compare, evaluate
    from featshard.captioner.metrics.result_files import read_for_scoring
    from featshard.cli.terminal import print_json
    from featshard.store.errors import FeatshardError

    try:
        settings = Settings(tuple(metrics.lower().replace(",", " ").split()), frequencies, resamples, seed)
    except FeatshardError as error:
        raise click.UsageError(str(error)) from error
    file, systems = read_for_scoring(references, [results] if second is None else [results, second], **options)
    for note in file.notes:
        click.echo(f"{references}: {note}", err=True)
    outcome: Report | Comparison
    if second is None:
        outcome = report = evaluate(systems[0], file.references(), settings)
        rows = _report_rows(report)
    else:
        outcome = compare(systems[0], systems[1], file.references(), settings)
        report, rows = outcome.first, _comparison_rows(outcome)
    for warning in report.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        print_json(outcome.summary())
    else:
        print_figures(rows)
        click.echo(f"\nScored {len(report.images):,} of the references' {len(file.images):,} images.")
        click.echo(f"Signature: {report.signature}")


def _report_rows(report: "Report") -> list[list[str]]:
    rows = [["", "Score", *(["95% interval"] if report.intervals else [])]]
    for name, score in report.scores.items():
        rows.append([name, f"{score:.4f}"])
        if interval := report.intervals.get(name):
            rows[-1].append(f"{interval.low:.4f} to {interval.high:.4f}")
    return rows + _fault_rows(report)


def _comparison_rows(comparison: "Comparison") -> list[list[str]]:
    rows = [["", "First", "Second", "Difference", "95% interval", "p"]]
    for name, (value, (low, high), p_value) in comparison.differences.items():
        scores = [f"{report.scores[name]:.4f}" for report in (comparison.first, comparison.second)]
        rows.append([name, *scores, f"{value:+.4f}", f"{low:+.4f} to {high:+.4f}", f"{p_value:.3f}"])
    return rows + _fault_rows(comparison.first, comparison.second)


def _fault_rows(*reports: "Report") -> list[list[str]]:
    return [
        ["Bad endings", *(f"{report.bad_endings:.1%}" for report in reports)],
        ["Empty captions", *(f"{report.empty_captions:,}" for report in reports)],
    ]
