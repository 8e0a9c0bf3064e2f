"""Each job as one function. A job's dependencies, such as torch and Ray, are imported when it is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featshard.pipelines.captioning import caption as caption
    from featshard.pipelines.concept_training import train_concepts as train_concepts
    from featshard.pipelines.concept_writing import borrow_concepts as borrow_concepts
    from featshard.pipelines.exporting import export_features as export_features
    from featshard.pipelines.extraction import extract as extract
    from featshard.pipelines.importing import import_features as import_features
    from featshard.pipelines.pictures import show as show
    from featshard.pipelines.repairing import repair as repair
    from featshard.pipelines.reporting import Reporter as Reporter
    from featshard.pipelines.training import train as train

_MODULES = {
    "Reporter": "reporting",
    "borrow_concepts": "concept_writing",
    "caption": "captioning",
    "export_features": "exporting",
    "extract": "extraction",
    "import_features": "importing",
    "repair": "repairing",
    "show": "pictures",
    "train": "training",
    "train_concepts": "concept_training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
