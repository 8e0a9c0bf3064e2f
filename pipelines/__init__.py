"""Each job as one function. A job's dependencies, such as torch and Ray, are imported when it is."""

from importlib import import_module
from types import FunctionType
from typing import TYPE_CHECKING, Any

from featshard.store.installation import explaining_missing_packages

if TYPE_CHECKING:
    from featshard.pipelines.captioning.job import caption as caption
    from featshard.pipelines.captioning.loaded import load_captioner as load_captioner
    from featshard.pipelines.concepts.training import train_concepts as train_concepts
    from featshard.pipelines.concepts.writing import borrow_concepts as borrow_concepts
    from featshard.pipelines.exchange.copying import copy as copy
    from featshard.pipelines.exchange.exporting import export_features as export_features
    from featshard.pipelines.exchange.importing import import_features as import_features
    from featshard.pipelines.exchange.linking import link as link
    from featshard.pipelines.exchange.own_features import add_features as add_features
    from featshard.pipelines.extraction.job import extract as extract
    from featshard.pipelines.extraction.removing import remove as remove
    from featshard.pipelines.extraction.repairing import repair as repair
    from featshard.pipelines.reporting import Reporter as Reporter
    from featshard.pipelines.training.job import train as train
    from featshard.pipelines.viewing.show import show as show

_MODULES = {
    "Reporter": "reporting",
    "add_features": "exchange.own_features",
    "borrow_concepts": "concepts.writing",
    "caption": "captioning.job",
    "copy": "exchange.copying",
    "export_features": "exchange.exporting",
    "extract": "extraction.job",
    "import_features": "exchange.importing",
    "link": "exchange.linking",
    "load_captioner": "captioning.loaded",
    "remove": "extraction.removing",
    "repair": "extraction.repairing",
    "show": "viewing.show",
    "train": "training.job",
    "train_concepts": "concepts.training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explaining_missing_packages():
        found = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    if isinstance(found, FunctionType):  # it may import more when it runs
        found = explaining_missing_packages()(found)
        found.__module__ = __name__  # where pickle looks for it
    return globals().setdefault(name, found)
