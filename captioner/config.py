"""The models and schedules that can be asked for. Needs no torch."""

from typing import Any, Literal, get_args

import msgspec

ModelName = Literal["updown", "cfg", "cfg-v", "cfg-e", "cfg-a", "sda", "sda-g", "sda-gs"]
Size = Literal["paper", "small"]
Baseline = Literal["greedy", "mean"]
MODELS, SIZES, BASELINES = get_args(ModelName), get_args(Size), get_args(Baseline)
CONCEPTS_USED = 5


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    name: ModelName
    embedding: int
    hidden: int
    attention: int
    dropout: float = 0.5
    project_regions: bool = True
    rectify_regions: bool = False
    normalise_features: bool = False
    add_grid: bool = False  # each region also gets the backbone's grid, pooled at its box
    cosine_sharpness: float | None = None  # SDA: a softmax of this times the cosine, instead of equation 7

    @property
    def is_sda(self) -> bool:
        return self.name.startswith("sda")

    @property
    def groups(self) -> tuple[str, ...]:
        if self.is_sda:
            return ("global", "grid", "regions")[: {"sda-g": 1, "sda-gs": 2, "sda": 3}[self.name]]
        concepts = ("concepts",) if self.name in ("cfg", "cfg-a") else ()
        return ("regions", *concepts, *(("grid",) if self.add_grid else ()))


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    """What a model's shapes owe to the data."""

    tokens: int
    channels: dict[str, int]
    labels: int = 0
    # For each of the store's concept ids: its row of the word embedding, or -1 if it is no noun.
    # Rows from `tokens` on are for concepts that no caption uses.
    concept_rows: list[int] = []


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


def model_config(name: ModelName, size: Size, *, has_grid: bool) -> ModelConfig:
    is_sda = name.startswith("sda")
    if size == "small":
        return ModelConfig(
            name=name,
            embedding=512 if is_sda else 256,
            hidden=512,
            attention=256,
            dropout=0.4,
            rectify_regions=True,
            cosine_sharpness=10.0 if is_sda else None,
            normalise_features=True,
            add_grid=has_grid and name not in ("sda-g", "sda-gs"),
        )
    if is_sda:
        return ModelConfig(name=name, embedding=1024, hidden=1024, attention=512)
    if name == "updown":
        return ModelConfig(name=name, embedding=1000, hidden=1000, attention=512, project_regions=False)
    return ModelConfig(name=name, embedding=1000, hidden=1300, attention=1024)


def default_schedule(name: ModelName, size: Size, train_images: int = 6000) -> Schedule:
    if size == "small":
        # A few hundred images would otherwise get too few steps to learn even a sentence's shape.
        images = min(max(train_images // 50, 8), 32)
        passes = min(max(600 * images // train_images, 6), 40)
        regularised: dict[str, Any] = {"weight_decay": 0.1, "label_smoothing": 0.1}
        xe = Stage(epochs=passes, images=images, learning_rate=2e-3, decay="linear", patience=passes - 1, **regularised)
        epochs = 7 if name.startswith("sda") else 4
        scst = Stage(epochs=epochs, images=32, learning_rate=2e-4, decay="linear", patience=4, temperature=0.5)
        return Schedule(xe=xe, scst=scst, baseline="mean", max_words=20)
    if name.startswith("sda"):
        xe = scst = Stage(epochs=30, images=16, learning_rate=1e-4, patience=5, optimizer="rmsprop", clip_value=0.1)
    else:
        xe = Stage(epochs=30, images=16, learning_rate=5e-4, decay="steps", patience=5)
        scst = Stage(epochs=50, images=20, learning_rate=5e-5, patience=8)
    return Schedule(xe=xe, scst=scst, baseline="greedy", max_words=16)
