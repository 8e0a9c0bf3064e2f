"""Scores one system's captions, or compares two systems'."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from itertools import chain

from featshard.captioner.data.unspaced import is_unspaced, spaced
from featshard.captioner.metrics.ngrams import Floats
from featshard.captioner.metrics.ptb import ptb_tokenize
from featshard.captioner.metrics.report import Comparison, Difference, Interval, Report
from featshard.captioner.metrics.scorer import Scorer
from featshard.captioner.metrics.settings import Settings
from featshard.captioner.metrics.tally import score_with_resamples
from featshard.store.errors import FeatshardError
from featshard.store.wording import examples

FEW_IMAGES_FOR_CIDER = 100
# English words that leave a caption hanging.
BAD_ENDINGS = frozenset(
    {"a", "an", "the", "his", "its", "their", "and", "or", "while", "is", "are"}
    | {"at", "by", "for", "from", "in", "into", "near", "of", "on", "onto", "to", "with"}
)

_DEFAULTS = Settings()

Results = Mapping[str, str]
References = Mapping[str, Sequence[str]]


def evaluate(results: Results, references: References, settings: Settings = _DEFAULTS) -> Report:
    """Score one caption for each of any subset of the references' images. All text is untokenized."""
    [(report, _)] = _run([results], references, settings)
    return report


def compare(first: Results, second: Results, references: References, settings: Settings = _DEFAULTS) -> Comparison:
    """Score two systems on the same images, with a paired bootstrap of their differences."""
    if unpaired := sorted(first.keys() ^ second.keys()):
        raise FeatshardError(
            f"A paired comparison needs the same images in both results. Only one of them has {examples(unpaired)}."
        )
    if not settings.resamples:
        raise FeatshardError("A paired comparison needs resamples; 1,000 is the usual number.")
    (before, resampled_before), (after, resampled_after) = _run([first, second], references, settings)
    differences = {
        name: Difference.of(after.scores[name] - score, resampled_after[name] - resampled_before[name])
        for name, score in before.scores.items()
    }
    return Comparison(before, after, differences)


def _run(
    systems: Sequence[Results], references: References, settings: Settings
) -> list[tuple[Report, dict[str, Floats]]]:
    images = tuple(sorted(systems[0]))  # so that the bootstrap does not depend on a file's order
    _check(images, references)
    used = [references[image] for image in images]
    if settings.frequencies == "all":
        used += [captions for image, captions in references.items() if captions and image not in systems[0]]
    by_character = is_unspaced(chain.from_iterable(used)) or any(is_unspaced(each.values()) for each in systems)
    signature = _signature(used, len(images), settings, by_character)
    warnings = _warnings(len(used), len(references), settings)
    if by_character:
        used = [list(map(spaced, captions)) for captions in used]
        systems = [{image: spaced(caption) for image, caption in results.items()} for results in systems]
        warnings += ("Captions without spaces between words are scored character by character.",)
    outcomes = []
    with ExitStack() as cleanup:
        scorer = Scorer(used, len(images), settings.metrics, cleanup)
        for results in systems:
            candidates = ptb_tokenize(results[image] for image in images)
            tallies = scorer.tallies(candidates)
            values = score_with_resamples(tallies, settings.resamples, settings.seed)
            resampled = {name: value[1:] for name, value in values.items() if settings.resamples}
            report = Report(
                images=images,
                scores={name: float(value[0]) for name, value in values.items()},
                intervals={name: Interval.of(value) for name, value in resampled.items()},
                per_image={name: value for tally in tallies for name, value in tally.per_image.items()},
                bad_endings=sum(tokens[-1] in BAD_ENDINGS for tokens in candidates if tokens) / len(images),
                empty_captions=candidates.count(()),
                signature=signature,
                warnings=warnings,
            )
            outcomes.append((report, resampled))
    return outcomes


def _check(images: Sequence[str], references: References) -> None:
    if not images:
        raise FeatshardError("There are no results to score.")
    if unknown := [image for image in images if not references.get(image)]:
        raise FeatshardError(f"There are no reference captions for {examples(unknown)}.")
    if any(isinstance(references[image], str) for image in images):
        raise TypeError("each image's references must be a list of captions, not one string")


def _signature(references: Sequence[Sequence[str]], scored: int, settings: Settings, by_character: bool) -> str:
    """Equal signatures mean comparable scores. The digest ignores image names and order."""
    texts = ["\t".join(sorted(map(str.strip, image))) for image in references]
    ordered = "\n".join([*sorted(texts[:scored]), "", *sorted(texts[scored:])])
    parts = {
        "featshard": version("featshard"),
        "tokens": "ptb,characters" if by_character else "ptb",
        "images": scored,
        "references": hashlib.sha256(ordered.encode(errors="replace")).hexdigest()[:12],
        "cider": f"D,frequencies={settings.frequencies}" if "cider" in settings.metrics else None,
        "bootstrap": f"{settings.resamples},seed={settings.seed}" if settings.resamples else None,
    }
    return "|".join(f"{name}:{value}" for name, value in parts.items() if value)


def _warnings(documents: int, available: int, settings: Settings) -> tuple[str, ...]:
    if "cider" not in settings.metrics or documents >= FEW_IMAGES_FOR_CIDER:
        return ()
    effect = (
        "with one image every caption scores 0"
        if documents == 1
        else f"with {documents} images (fewer than {FEW_IMAGES_FOR_CIDER}) the score is unreliable"
    )
    warning = f"The set is too small for CIDEr's document frequencies: {effect}."
    if settings.frequencies == "scored" and available > documents:
        warning += f" `--frequencies all` takes them from all {available:,} images of the references."
    return (warning,)
