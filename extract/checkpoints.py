"""Loads weights strictly, and without running any code from the file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from featshard.extract.weights import WeightsError

NAMES_SHOWN = 3


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each container format has its own
        cause = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise WeightsError(f"{path} is damaged, or holds more than plain tensors: {cause}") from error
    # Training scripts wrap the tensors, and data-parallel ones prefix their names.
    for wrapper in ("state_dict", "model"):
        if isinstance(saved, Mapping) and wrapper in saved:
            saved = saved[wrapper]
    if not isinstance(saved, Mapping) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise WeightsError(f"{path} is not a state dict.")
    return {name.removeprefix("module."): tensor for name, tensor in saved.items()}


def check_fit(path: Path, model: str, found: Mapping[str, Tensor], expected: Mapping[str, Sequence[int]]) -> None:
    """Refuse a file whose tensors are not exactly the `expected` ones. Batch counters are no weights."""
    shapes, wanted = (
        {name: tuple(shape) for name, shape in side.items() if not name.endswith("num_batches_tracked")}
        for side in ({name: tensor.shape for name, tensor in found.items()}, expected)
    )
    problems = {
        "missing": [name for name in wanted if name not in shapes],
        "unexpected": [name for name in shapes if name not in wanted],
        "of another shape": [name for name in wanted if shapes.get(name, wanted[name]) != wanted[name]],
    }
    report_misfit(path, model, problems)


def report_misfit(path: Path, model: str, problems: Mapping[str, Sequence[str]]) -> None:
    listed = [f"{len(names)} {kind} ({', '.join(names[:NAMES_SHOWN])})" for kind, names in problems.items() if names]
    if listed:
        raise WeightsError(f"{path} does not fit {model}. Tensors: {'; '.join(listed)}.")
