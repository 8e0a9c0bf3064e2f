"""A store or a run as `info` prints it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from featshard.cli.terminal import failure_lines, say, say_list
from featshard.pipelines.reporting import format_bytes
from featshard.store.layout.versions import recipe_settings
from featshard.store.upkeep.summary import StoreSummary, VersionSummary
from featshard.store.wording import counted

if TYPE_CHECKING:
    from featshard.captioner.run_summary import RunSummary

FAILURES_SHOWN = 3
STAGES = {"xe": "cross-entropy", "scst": "self-critical"}


def say_store(store: StoreSummary, verbose: bool) -> None:
    say(f"{store.path}: {counted(store.images, 'image')}, {format_bytes(store.bytes)}, format {store.format}")
    if verbose:
        say_list([f"{each.name + '/' if each.name else 'imported'} from {each.folder}" for each in store.sources])
        _say_versions(store)
    else:
        _say_rows([(name, *_in_brief(group)) for name, group in store.groups.items()])
        if others := store.other_versions:
            say(f"  and {counted(len(others), 'earlier version')}, {format_bytes(sum(each.bytes for each in others))}")
    if store.failures:
        say(f"\nfailed: {len(store.failures):,}")
        shown = store.failures if verbose else store.failures[:FAILURES_SHOWN]
        say_list(failure_lines(shown))
        if len(shown) < len(store.failures):
            say(f"  and {len(store.failures) - len(shown):,} more; --json lists them all")


def say_run(run: "RunSummary", verbose: bool) -> None:
    weights = "no weights yet" if run.weights_bytes is None else f"{format_bytes(run.weights_bytes)} of weights"
    say(f"{run.path}: a run of {run.model['name']}, {weights}, format {run.format}")
    epochs = [
        f"{run.epochs.get(stage, 0)} of up to {run.schedule[stage]['epochs']} {name}"
        for stage, name in STAGES.items()
        if run.schedule[stage]["epochs"]
    ]
    rows = [
        ("features", ", ".join(version.group for version in run.features.values())),
        ("images", ", ".join(f"{count:,} {split}" for split, count in run.images.items())),
        ("vocabulary", counted(run.words, "word")),
        ("epochs", ", ".join(epochs)),
    ]
    if run.origin:
        rows.append(("started from", run.origin.folder))
    if best := run.best:
        when = f"{STAGES.get(best.stage, best.stage)} epoch {best.epoch}"
        rows.append(("best", f"validation CIDEr {best.cider:.3f} and BLEU-4 {best.bleu_4:.3f}, after {when}"))
    _say_rows(rows)
    if verbose:
        say("\nsettings")
        _say_rows([*recipe_settings({"model": run.model, **run.schedule, "seed": run.seed})])
        for version_id, version in run.features.items():
            say(f"\n{version.group}")
            _say_rows([("version", version_id), *version.models.items(), *recipe_settings(version.recipe)])


def _in_brief(group: VersionSummary) -> tuple[str, str, str]:
    main = "features" if "features" in group.fields else next(iter(group.fields))
    more = f" and {counted(len(group.fields) - 1, 'more field')}" if len(group.fields) > 1 else ""
    return counted(group.images, "image"), format_bytes(group.bytes), f"{main} {group.fields[main]}{more}"


def _say_versions(store: StoreSummary) -> None:
    others = [("not current", version) for version in store.other_versions]
    described: dict[str, list[tuple[str, object]]] = {}
    for title, version in [*store.groups.items(), *others]:
        recipe = [*version.models.items(), *recipe_settings(version.recipe)]
        if like := next((group for group, rows in described.items() if all(row in recipe for row in rows)), None):
            recipe = [("recipe", f"as for {like}"), *(row for row in recipe if row not in described[like])]
        elif recipe and title in store.groups:
            described[title] = recipe
        size = f"{format_bytes(version.bytes)} in {counted(version.shards, 'shard')}"
        say(f"\n{title}: {counted(version.images, 'image')}, {size}")
        rows = [
            ("version", version.version),
            ("fields", ", ".join(f"{name} {layout}" for name, layout in version.fields.items())),
            ("records", ", ".join(f"{count:,} ({how})" for how, count in version.records_by_precision.items())),
        ]
        _say_rows([*rows, *recipe])


def _say_rows(rows: Iterable[Sequence[object]]) -> None:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(("  " + "  ".join(map(str.ljust, row, widths))).rstrip())
