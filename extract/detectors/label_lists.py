"""Class names, one to a line."""

from pathlib import Path

from featshard.extract.weights import WeightsError

OBJECTS_FILE = "objects_vocab.txt"


def read_labels(path: Path, count: int | None = None) -> list[str]:
    """Of synonyms that a line lists with commas, the first."""
    try:
        lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
    except UnicodeDecodeError:
        raise WeightsError(f"{path} is not UTF-8 text.") from None
    labels = [line.partition(",")[0].strip() for line in lines if line.strip()]
    if count is not None and len(labels) != count:
        raise WeightsError(f"{path} lists {len(labels):,} names, and the detector has {count:,}.")
    return labels
