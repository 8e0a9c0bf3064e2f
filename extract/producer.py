"""What every model offers to an extraction. It has three forms, of which only the last needs torch:

- a `Spec` says which model is meant, and is stored with the features;
- a `Producer` has found its files, and knows the versions that it makes;
- a `Network` has loaded them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import Field, Version

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime
    from featshard.extract.lineup import Lineup

Made = dict[str, Arrays]  # for one image, by kind of group
Resolve = Callable[["Spec"], "Producer"]  # gives equal specs one producer, so that its network runs once
Corners = tuple[float, float, float, float]


class Photo:
    """A decoded image, with what several networks share."""

    def __init__(self, image: Image.Image, given_boxes: NDArray[np.float32] | None = None, content: bytes = b""):
        self.image, self.given_boxes, self.content = image, given_boxes, content
        self._resized: dict[object, NDArray[np.uint8]] = {}

    def resized(self, size: tuple[int, int], resample: int, part: Corners | None = None) -> NDArray[np.uint8]:
        if (key := (size, resample, part)) not in self._resized:
            self._resized[key] = np.asarray(self.image.resize(size, resample, part))
        return self._resized[key]


class Network(Protocol):
    def prepare(self, photo: Photo) -> Any:
        """The network's input. Runs on a decoding thread."""

    def __call__(self, inputs: Sequence[Any], needed: Sequence[Sequence[Made]]) -> list[Made]:
        """For a batch. `needed` has, for each image, what each of the producer's `needs` made of it."""


class Spec(msgspec.Struct, frozen=True, kw_only=True, tag_field="family"):
    """A subclass is a family of models. Its tag and its fields are stored, so they must keep their meaning."""

    kinds: ClassVar[tuple[str, ...]]  # of the groups that it makes
    inputs: tuple["Spec", ...] = ()

    @classmethod
    def chosen(cls, lineup: "Lineup") -> "Spec":
        """The spec that makes this family's groups under the user's options."""
        return lineup.stored(cls) or cls()

    def producer(self, resolve: Resolve) -> "Producer":
        raise NotImplementedError

    def with_inputs(self) -> Iterator["Spec"]:
        yield self
        for each in self.inputs:
            yield from each.with_inputs()


class ModelSpec(Spec, frozen=True, kw_only=True):
    """A model that users choose by name."""

    runs_code: ClassVar[bool] = False  # of the user's, which only the user may ask for
    name: str
    weights: str | None = None  # a local file or folder, in place of a download
    revision: str | None = None  # on the Hub

    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        """The spec, if the model is of this family."""
        raise NotImplementedError


class Producer(ABC):
    """It travels to the workers by pickle."""

    spec: Spec
    needs: tuple["Producer", ...] = ()

    @abstractmethod
    def versions(self) -> list[Version]:
        """One for each kind of group that it makes."""

    @abstractmethod
    def load(self, runtime: "Runtime") -> Network: ...

    def precision(self, runtime: "Runtime") -> str:
        """What the shards record."""
        return runtime.precision

    def before_loading(self) -> None:  # noqa: B027
        """Work that the driver does once for all workers, and only if there is an image to compute."""

    def version(self, kind: str) -> Version:
        return next(each for each in self.versions() if each.kind == kind)

    def describe(self, kind: str, recipe: dict[str, Any], fields: Sequence[Field], **details: Any) -> Version:
        """A version that remembers this producer's spec. `recipe` holds every value that decides the arrays."""
        return Version(kind, recipe, tuple(fields), spec=msgspec.json.decode(msgspec.json.encode(self.spec)), **details)
