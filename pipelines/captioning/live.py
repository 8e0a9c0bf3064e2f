"""A run that stays loaded, to caption one image at a time."""

from pathlib import Path

from featshard.captioner.caption_files import Caption
from featshard.captioner.figures import WordView
from featshard.captioner.run_folder import Run
from featshard.captioner.search_settings import SearchSettings
from featshard.compute.resources import Device, Precision, Resources
from featshard.pipelines.captioning.attention import explain
from featshard.pipelines.captioning.worker import CaptionJob
from featshard.store import FeatureStore


class LiveCaptions:
    """For one thread at a time."""

    def __init__(self, folder: Path, store: FeatureStore, device: Device, precision: Precision) -> None:
        self.run = Run.open(folder)
        self._worker = CaptionJob([self.run], store, SearchSettings(), Resources(device, precision), 1).worker(None)

    def caption(self, store: FeatureStore, image: str) -> tuple[Caption, list[WordView]]:
        """`store` may be a later state of the first, or any other with its recipes."""
        self._worker.features[0].read_from(store)
        (caption,) = self._worker.caption([store.image(image).id])
        return caption, explain(self._worker, caption)[0]
