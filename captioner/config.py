"""How models and their schedules are described. Needs no torch."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

import msgspec

if TYPE_CHECKING:
    from featshard.captioner.models.protocol import Captioner

Size = Literal["paper", "small"]
Baseline = Literal["greedy", "mean"]
SIZES, BASELINES = get_args(Size), get_args(Baseline)
_MADE_FROM = {"labels": ("regions",), "grid_at_boxes": ("regions", "grid")}


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    """What a model's shapes owe to the data."""

    tokens: int
    channels: dict[str, int]
    labels: int = 0
    grid_shape: tuple[int, int] = (0, 0)  # rows and columns
    # For each of the store's concept ids: its row of the word embedding, or -1 if it is no noun.
    # Rows from `tokens` on are for concepts that no caption uses.
    concept_rows: list[int] = []


class Offered(NamedTuple):
    """The features that a new model may choose from."""

    kinds: tuple[str, ...] = ("regions", "grid", "global", "concepts")
    grid_adds_to_regions: bool = False  # the regions have boxes, and were not pooled from the grid


class Stage(msgspec.Struct, frozen=True, kw_only=True):
    epochs: int
    images: int  # in a batch, each with up to five captions or samples
    learning_rate: float
    decay: Literal["none", "steps", "linear"] = "none"
    patience: int
    optimizer: Literal["adam", "rmsprop"] = "adam"
    weight_decay: float = 0.0
    clip_value: float | None = None
    label_smoothing: float = 0.0
    temperature: float = 1.0  # of the self-critical samples; below 1 they stay near the captions that search finds


class Schedule(msgspec.Struct, frozen=True, kw_only=True):
    xe: Stage
    scst: Stage
    baseline: Baseline
    max_words: int


class FamilyConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Each family extends it with its own settings, which a run keeps, and answers these questions."""

    name: str
    dropout: float = 0.5

    @classmethod
    def usual_size(cls, train_images: int, *, on_fast_hardware: bool) -> Size:
        """`on_fast_hardware` means a GPU or a cluster."""
        return "paper"

    @classmethod
    def sized(cls, name: str, size: Size, offered: Offered) -> Self:
        raise NotImplementedError

    @property
    def reads(self) -> tuple[str, ...]:
        """Some of "regions", "labels", "grid_at_boxes", "grid", "global" and "concepts"."""
        raise NotImplementedError

    def schedule(self, size: Size, train_images: int) -> Schedule:
        raise NotImplementedError

    def build(self, inputs: Inputs) -> "Captioner":
        raise NotImplementedError

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(group for each in self.reads for group in _MADE_FROM.get(each, (each,))))


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """An LSTM model of any size. The family that `name` belongs to takes the settings that it knows."""

    name: str
    embedding: int
    hidden: int
    attention: int
    dropout: float = 0.5
    project_regions: bool = True
    rectify_regions: bool = False
    normalise_features: bool = False
    add_grid: bool = False
    cosine_sharpness: float | None = None


def small_batch(train_images: int) -> int:
    """A few hundred images would otherwise get too few steps to learn even a sentence's shape."""
    return min(max(train_images // 50, 8), 32)


def small_schedule(train_images: int, scst_epochs: int) -> Schedule:
    images = small_batch(train_images)
    passes = min(max(600 * images // train_images, 6), 40)
    regularised: dict[str, Any] = {"weight_decay": 0.1, "label_smoothing": 0.1}
    xe = Stage(epochs=passes, images=images, learning_rate=2e-3, decay="linear", patience=passes - 1, **regularised)
    scst = Stage(epochs=scst_epochs, images=32, learning_rate=2e-4, decay="linear", patience=4, temperature=0.5)
    return Schedule(xe=xe, scst=scst, baseline="mean", max_words=20)
