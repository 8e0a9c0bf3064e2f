"""Loads weights strictly, and without running any code from the file."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from featshard.extract.old_checkpoints import load_old_torch_file
from featshard.extract.weights import WeightsError, first_line
from featshard.store.presence import is_file

NAMES_SHOWN = 3


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Those whose names begin with `prefix`, without it."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
                return {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        saved = torch.load(path, "cpu", weights_only=True) if zipfile.is_zipfile(path) else load_old_torch_file(path)
    except Exception as error:  # each container format has its own
        cause = first_line(error).partition(". ")[0]
        raise WeightsError(f"{path} is damaged, or holds more than plain tensors: {cause}") from error
    # Training scripts wrap the tensors, and data-parallel ones prefix their names.
    for wrapper in ("state_dict", "model"):
        if isinstance(saved, Mapping) and wrapper in saved:
            saved = saved[wrapper]
    if not isinstance(saved, Mapping) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise WeightsError(f"{path} is not a state dict.")
    saved = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
    return {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}


def load_pretrained(kind: Any, folder: Path, optional: str | None = None) -> tuple[Any, bool]:
    """A model of transformers, which would fill in missing weights at random; and whether those of the part
    that is `optional` are missing."""
    # Without `attn_implementation`, a config.json could name a kernel to download and run.
    options = {
        "dtype": torch.float32,
        "local_files_only": True,
        "trust_remote_code": False,
        "attn_implementation": None,
    }
    try:
        with transformers_quiet(), _in_a_format_that_torch_reads(folder) as readable:
            model, loading = kind.from_pretrained(readable, output_loading_info=True, **options)
    except Exception as error:  # safetensors, torch and transformers each have their own
        raise WeightsError(f"The model in {folder} cannot be loaded: {first_line(error)}") from error
    missing = sorted(name for name in loading["missing_keys"] if not (optional and name.startswith(optional)))
    report_misfit(folder, type(model).__name__, {"missing": missing})
    return model.eval(), bool(loading["missing_keys"])


@contextmanager
def _in_a_format_that_torch_reads(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it if its only weights are older than torch 1.6."""
    weights = folder / "pytorch_model.bin"
    if not is_file(weights) or zipfile.is_zipfile(weights) or any(folder.glob("*.safetensors")):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        shutil.copy(folder / "config.json", copy)
        torch.save(read_tensors(weights), Path(copy, weights.name))
        yield Path(copy)


@contextmanager
def transformers_quiet() -> Iterator[None]:
    """What it would report is checked by its callers."""
    from transformers.utils import logging

    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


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
