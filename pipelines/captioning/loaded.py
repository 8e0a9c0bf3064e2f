"""A captioner that stays loaded, for programs, the service and the caption job's workers."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import batched, groupby, islice
from numbers import Integral
from operator import length_hint
from typing import Any, TypedDict, Unpack, overload

from featshard.captioner.caption_files import Caption
from featshard.captioner.explanation import Explanation
from featshard.captioner.run_folder import Run
from featshard.captioner.search_settings import SearchSettings
from featshard.compute.resources import Device, Precision, Resources
from featshard.compute.runtime import MOST_STREAMS, memory_checked
from featshard.extract.images import ImageError
from featshard.extract.recipe import Recipe
from featshard.pipelines.captioning.ensemble import Ensemble, open_runs
from featshard.pipelines.captioning.inputs import Photograph, Picture, as_photograph, is_batch
from featshard.pipelines.captioning.photo_features import Extracted, Failed, HeldFeatures, PhotoEncoder, recipe_for
from featshard.pipelines.captioning.streams import in_streams
from featshard.pipelines.paths import PathLike, moved_weights, user_paths
from featshard.pipelines.run_features import FeatureSource
from featshard.pipelines.viewing.photo_files import changed_photographs
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError

_turn = threading.RLock()  # one for all captioners: each call uses every core, and sets torch's number of threads


class _Options(TypedDict, total=False):
    search: SearchSettings | None
    store: PathLike | FeatureStore | None
    allow_changed: bool


def load_captioner(
    runs: PathLike | Sequence[PathLike],
    *,
    store: PathLike | FeatureStore | None = None,
    search: SearchSettings | None = None,
    detector_weights: PathLike | None = None,
    backbone_weights: PathLike | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> "LoadedCaptioner":
    """Load a run, or several as an ensemble, to caption images with it many times.

    With a `store`, strings and numbers name its images, and the networks that read photographs are only loaded
    if one is given. The other arguments are the options of `featshard caption`.
    """
    members, resources = open_runs(user_paths(runs)), Resources(device, precision)
    recipe = partial(recipe_for, members, moved_weights(detector_weights, backbone_weights))
    captioner = LoadedCaptioner(members, recipe, resources, search or SearchSettings(), store)
    if store is None:
        try:
            _ = captioner.encoder
        except ConflictError as error:
            raise ConflictError(f"{error}\nTo caption stored images, give load_captioner their store=.") from None
    return captioner


class LoadedCaptioner:
    """`load_captioner` makes one. Threads may share it; their calls take turns."""

    def __init__(
        self,
        runs: Sequence[Run],
        recipe: Callable[[], Recipe],
        resources: Resources,
        search: SearchSettings,
        store: PathLike | FeatureStore | None = None,
        *,
        tabulate: bool = False,
    ) -> None:
        self.runs, self.search, self.store = runs, search, None if store is None else FeatureStore.of(store)
        self.ensemble, self._recipe, self._resources = Ensemble(runs, resources, tabulate=tabulate), recipe, resources
        if self.store is not None:
            for features in self.ensemble.features:
                features.reading(self.store)  # which refuses another recipe

    @overload
    def __call__(self, images: Picture, **options: Unpack[_Options]) -> Caption: ...

    @overload
    def __call__(self, images: Iterable[Picture], **options: Unpack[_Options]) -> list[Caption]: ...  # type: ignore[overload-cannot-match]

    def __call__(
        self,
        images: Any,
        *,
        search: SearchSettings | None = None,
        store: PathLike | FeatureStore | None = None,
        allow_changed: bool = False,
    ) -> Caption | list[Caption]:
        """A caption for one image, or a list of them for several. An image is a path, a file's bytes, a PIL image,
        an array or, with a store, an id. `search` and `store` replace those that it was loaded with."""
        search, features = search or self.search, self.store if store is None else FeatureStore.of(store)
        given, captions = images if is_batch(images) else [images], list[Caption]()
        named: Iterator[Any] = (_named(*each, features, allow_changed) for each in enumerate(given))
        for are_ids, some in groupby(named, lambda each: isinstance(each, str)):
            if are_ids and features is not None:
                captions += self._of_ids(features, list(some), search)
            else:
                captions += self._of_photographs(some, length_hint(given, MOST_STREAMS), search)
        return captions if given is images else captions[0]

    def explain(
        self,
        image: Picture,
        *,
        search: SearchSettings | None = None,
        store: PathLike | FeatureStore | None = None,
        allow_changed: bool = False,
    ) -> Explanation:
        """One image's caption, with each word's probability and attention. In an ensemble, they are the first run's."""
        features = self.store if store is None else FeatureStore.of(store)
        with _turn, memory_checked():
            source: FeatureSource
            if isinstance(named := _named(0, image, features, allow_changed), Photograph):
                source, named = self.hold([named]), named.name
            else:
                assert features is not None
                source = features
            (caption,) = self.ensemble.caption(source, [named], search or self.search)
            return self.ensemble.explain(source, caption)

    @cached_property
    def encoder(self) -> PhotoEncoder:
        return PhotoEncoder(self._recipe(), self._resources)

    def hold(self, photos: Sequence[Photograph]) -> HeldFeatures:
        """Their features, by their names."""
        found = (_unless_failed(each) for each in self.encoder(photos, len(photos)))
        return HeldFeatures({each.info.id: each for each in found})

    def caption_photographs(
        self, photos: Iterable[Photograph], count: int, search: SearchSettings
    ) -> list[Caption | Failed]:
        """One batch, of about `count`."""
        outcomes = self.encoder(photos, count)
        held = {str(place): each for place, each in enumerate(outcomes) if isinstance(each, Extracted)}
        captions = iter(self.ensemble.caption(HeldFeatures(held), list(held), search) if held else ())
        return [each if isinstance(each, Failed) else next(captions) for each in outcomes]

    def _of_photographs(self, photos: Iterator[Photograph], count: int, search: SearchSettings) -> Iterator[Caption]:
        """They are taken one by one, so that a generator of large pictures never fills the memory."""
        while True:
            with _turn, memory_checked():
                outcomes = self.caption_photographs(islice(photos, self.ensemble.batch_size(search)), count, search)
            if not outcomes:
                return
            yield from map(_unless_failed, outcomes)

    def _of_ids(self, store: FeatureStore, ids: list[str], search: SearchSettings) -> Iterator[Caption]:
        work, size = partial(self.ensemble.caption, store, settings=search), self.ensemble.batch_size(search)
        for batches in batched(batched(ids, size), MOST_STREAMS):
            with _turn:
                captions = in_streams(self.ensemble.runtime, work, batches, len(batches))
            yield from captions


def _named(index: int, image: object, store: FeatureStore | None, allow_changed: bool) -> Photograph | str:
    """A photograph, or a stored image's full id."""
    if store is None or not isinstance(image, str | Integral):
        return as_photograph(image, index)
    stored = store.image(str(image)).id
    if not allow_changed and (changed := changed_photographs(store, [stored])):
        raise FeatshardError(f"{changed[0].path}: {changed[0].reason}.")
    return stored


def _unless_failed[T](outcome: T | Failed) -> T:
    if isinstance(outcome, Failed):
        raise ImageError(f"{outcome.name}: {outcome.reason}.")
    return outcome
