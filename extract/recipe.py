"""From the user's settings and a store's versions to the producers of each group. Loads no network."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import msgspec

from featshard.extract.concepts.recipe import ConceptRecipe, TrainedConcepts
from featshard.extract.lineup import Lineup, OtherModelError
from featshard.extract.producer import ModelSpec, Producer, Spec
from featshard.extract.registry import makers, spec_of
from featshard.extract.settings import ModelSettings, MovedWeights
from featshard.extract.weights import WeightsError
from featshard.store.errors import ConflictError, FeatshardError, check_choice
from featshard.store.layout.manifest import least_exact
from featshard.store.layout.versions import GROUPS, Version, group_name, recipe_differences
from featshard.store.snapshot import Snapshot

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime


@dataclass(frozen=True)
class Recipe:
    """Both are by group."""

    versions: dict[str, Version] = field(default_factory=dict)
    producers: dict[str, Producer] = field(default_factory=dict)

    def __or__(self, other: "Recipe") -> "Recipe":
        return Recipe(self.versions | other.versions, self.producers | other.producers)

    def only(self, groups: Collection[str]) -> "Recipe":
        kept = [group for group in self.versions if group in groups]
        return Recipe({each: self.versions[each] for each in kept}, {each: self.producers[each] for each in kept})

    def steps(self, groups: Iterable[str]) -> list[Producer]:
        """The producers that these groups need, each after its own needs."""
        return list(dict.fromkeys(_after_their_needs(self.producers[group] for group in groups)))

    def precision(self, group: str, runtime: "Runtime") -> str:
        return least_exact(each.precision(runtime) for each in self.steps([group]))


@dataclass(frozen=True)
class Existing:
    """What a store or a run has: versions, and the trained detectors of those that are concepts."""

    owner: object = None  # for messages
    versions: Sequence[Version] = ()
    detectors: Sequence[ConceptRecipe] = ()

    @classmethod
    def in_store(cls, snapshot: Snapshot) -> "Existing":
        """Its current versions."""
        current = snapshot.manifest.current
        detectors = filter(None, (ConceptRecipe.of_store(snapshot, group) for group in current))
        return cls(
            snapshot.location, [snapshot.manifest.series[each].version for each in current.values()], list(detectors)
        )

    def extractable(self) -> "Existing":
        """Without the further sets and groups that a photograph is not enough for."""
        return replace(self, versions=[x for x in self.versions if x.group in GROUPS or not self.obstacle(x)])

    def detector_of(self, version: Version) -> ConceptRecipe | None:
        return next((each for each in self.detectors if each.version().id == version.id), None)

    def by_set(self) -> dict[str | None, dict[str, Version]]:
        sets: dict[str | None, dict[str, Version]] = defaultdict(dict)
        for version in self.versions:
            sets[version.feature_set][version.kind] = version
        return sets

    def obstacle(self, version: Version, settings: ModelSettings | None = None) -> str | None:
        """How a version was made, if a photograph and these settings are not enough to make it."""
        settings = settings or ModelSettings()
        if detector := self.detector_of(version):
            return next(filter(None, (self.obstacle(x, settings) for x in detector.description.inputs.values())), None)
        if (spec := spec_of(version)) is None:
            return "by another program, and stored with import or add_features"
        if version.keyed_by_boxes and not settings.given_boxes:
            return "at the boxes given with --boxes"
        for each in spec.with_inputs():
            if isinstance(each, ModelSpec) and each.runs_code and not settings.backbone:
                of_set = f"--set {version.feature_set} " if version.feature_set else ""
                return f"by your own code, which runs only under `extract {of_set}--backbone {each.name}`"
        return None


def make_recipe(settings: ModelSettings, stored: Existing | None = None) -> Recipe:
    """For an extraction. Its options are about one set. Unless they choose a set or groups, the store's other sets
    grow too, as far as a photograph is enough for them."""
    stored, resolver = stored or Existing(), _Resolver()
    sets = stored.by_set()
    own = {kind: each for kind, each in sets.pop(settings.feature_set, {}).items() if kind in makers()}
    kinds = settings.features
    if kinds is None and own and not settings.preset:
        kinds = tuple(own)
    elif kinds is None:
        is_wanted = settings != ModelSettings() or not any(map(spec_of, stored.versions))
        kinds = (*GROUPS, *own) if is_wanted else ()
    elif not kinds:
        raise FeatshardError(f"features is empty; choose from {', '.join(sorted(makers()))}.")
    try:
        recipe = resolver.of_set(settings, kinds, stored, own)
    except WeightsError as error:
        is_unnamed = (settings.detector_weights and not settings.detector) or (
            settings.backbone_weights and not settings.backbone
        )
        if is_unnamed and not (settings.preset or own):
            raise WeightsError(f"{error}\nIf they are weights for the paper preset, add --preset paper.") from error
        raise
    _refuse_idle_options(settings, recipe)
    for name, versions in sets.items() if settings.feature_set is None and settings.features is None else ():
        possible = [kind for kind, each in versions.items() if not stored.obstacle(each)]
        try:
            recipe |= resolver.of_set(ModelSettings(feature_set=name), possible, stored, versions)
        except WeightsError as error:
            raise WeightsError(
                f"{error}\nThat is about the set {name}. Add to it alone with `extract --set {name}` and its weights, "
                "and to the first set alone with --features."
            ) from error
    if not recipe.versions:
        raise _out_of_reach(stored.versions[0], stored, stored.obstacle(stored.versions[0]))
    return recipe


def _refuse_idle_options(settings: ModelSettings, recipe: Recipe) -> None:
    of_regions = {
        "--detector": settings.detector,
        "--detector-size": settings.detector_size,
        "--selection": settings.selection,
        "--objects": settings.objects,
        "--attributes": settings.attributes,
    }
    idle = [option for option, value in of_regions.items() if value and not _makes_regions(recipe)]
    if settings.given_boxes and not any(each.keyed_by_boxes for each in recipe.versions.values()):
        idle.append("--boxes")
    if idle:
        raise FeatshardError(f"{idle[0]} needs regions or concepts among --features.")


def _makes_regions(recipe: Recipe) -> bool:
    return any(each.kind == "regions" for step in recipe.steps(recipe.versions) for each in step.versions())


def recipe_of(stored: Existing, moved: MovedWeights) -> Recipe:
    """Makes exactly these versions. Moved weights are for whichever set they fit."""
    recipe, resolver, sets = Recipe(), _Resolver(), stored.by_set()
    for name, versions in sets.items():
        unmoved = ModelSettings(feature_set=name)
        settings = replace(unmoved, detector_weights=moved.detector, backbone_weights=moved.backbone)
        try:
            recipe |= resolver.of_set(settings, versions, stored, versions)
        except (ConflictError, WeightsError):
            if len(sets) == 1 or settings == unmoved:
                raise
            recipe |= resolver.of_set(unmoved, versions, stored, versions)
    return recipe


class _Resolver:
    def __init__(self) -> None:
        self._producers: dict[Spec, Producer] = {}

    def __call__(self, spec: Spec) -> Producer:
        if spec not in self._producers:
            producer = spec.producer(self)  # whose own spec also has the revisions that it found
            self._producers[spec] = self._producers.setdefault(producer.spec, producer)
        return self._producers[spec]

    def of_set(
        self, settings: ModelSettings, kinds: Iterable[str], stored: Existing, versions: Mapping[str, Version]
    ) -> Recipe:
        """`versions` are those that the set has, by kind."""
        recipe, specs = Recipe(), list(filter(None, map(spec_of, versions.values())))
        for kind in dict.fromkeys(kinds):
            check_choice("features", kind, sorted(makers()))
            group, version = group_name(settings.feature_set, kind), versions.get(kind)
            if version:
                producer = self._again(version, settings, stored, specs)
            else:
                producer = self(makers()[kind].chosen(Lineup(settings, None, specs)))
            recipe.versions[group] = version or msgspec.structs.replace(producer.version(kind), group=group)
            recipe.producers[group] = producer
        return recipe

    def _again(self, version: Version, settings: ModelSettings, stored: Existing, others: Sequence[Spec]) -> Producer:
        if how := stored.obstacle(version, settings):
            raise _out_of_reach(version, stored, how)
        if detector := stored.detector_of(version):
            needs = (self._again(each, settings, stored, others) for each in detector.description.inputs.values())
            return TrainedConcepts(detector, tuple(needs))
        try:
            producer = self(makers()[version.kind].chosen(Lineup(settings, spec_of(version), others)))
        except OtherModelError as error:
            raise _contradiction(version, stored, str(error)) from None
        wanted = producer.version(version.kind)
        if differences := recipe_differences(version.recipe, wanted.recipe):
            name, theirs, ours = differences[0]
            if None in (theirs, ours) and version.models != wanted.models:  # another kind of recipe altogether
                name, theirs, ours = "models", _models(version), _models(wanted)
            raise _contradiction(version, stored, f"{name}: {theirs} in the store, {ours} now")
        return producer


def _models(version: Version) -> str:
    return " and ".join(dict.fromkeys(version.models.values()))


def _out_of_reach(version: Version, stored: Existing, how: str | None) -> ConflictError:
    return ConflictError(
        f"The {version.group} of {stored.owner} were made {how}, so a photograph alone cannot give them.\n"
        "`extract --set NAME` adds other features beside them."
    )


def _contradiction(version: Version, stored: Existing, difference: str) -> ConflictError:
    return ConflictError(
        f"The {version.group} of {stored.owner} were made by another recipe.\n  {difference}\n"
        "Leave out the model options to use that recipe, or keep both by giving a new name to `extract --set NAME`."
    )


def _after_their_needs(producers: Iterable[Producer]) -> Iterator[Producer]:
    for each in producers:
        yield from _after_their_needs(each.needs)
        yield each
