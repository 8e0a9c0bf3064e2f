"""Chooses models: by the user's options first, then by what the store has, then by the preset."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from featshard.extract.producer import ModelSpec, Spec
from featshard.extract.registry import families
from featshard.extract.settings import DEFAULT_PRESET, PRESETS, ModelSettings
from featshard.extract.weights import WeightsError
from featshard.store.errors import FeatshardError


class OtherModelError(Exception):
    """The options name another model than the group's own, which is known before any weights are fetched."""


class Lineup:
    """For one group. `own` is its spec if the store has it, and `others` are those of the rest of its set."""

    def __init__(self, settings: ModelSettings, own: Spec | None = None, others: Sequence[Spec] = ()) -> None:
        self.settings, self.preset = settings, PRESETS[settings.preset or DEFAULT_PRESET]
        self._own = list(own.with_inputs()) if own else []
        self._stored = self._own + [each for spec in others for each in spec.with_inputs()]

    def stored[S: Spec](self, family: type[S]) -> S | None:
        return next((each for each in self._stored if isinstance(each, family)), None)

    def model[M: ModelSpec](self, role: type[M], name: str | None, weights: Path | None, presets_name: str) -> M:
        """A detector or a backbone. `name` and `weights` are the options for that role."""
        stored, local = self.stored(role), str(weights.absolute()) if weights else None
        if stored and (name or (presets_name if self.settings.preset else stored.name)) == stored.name:
            if stored.runs_code and not name:
                raise FeatshardError(f"The store's features come from your own code. Name it: --backbone {stored.name}")
            return replace(stored, weights=local or stored.weights)
        name, is_stored = name or presets_name, stored in self._own
        try:
            wanted = claimed(role, name, local)
        except WeightsError:
            if is_stored and stored and not local:
                raise OtherModelError(f"{stored.name} in the store, {name} now") from None
            raise
        if stored and wanted.name == stored.name:
            return replace(stored, weights=local or stored.weights)
        # Local weights go by any name, so only their digest can tell.
        if is_stored and stored and (type(wanted) is not type(stored) or not (wanted.weights or stored.weights)):
            raise OtherModelError(f"{stored.name} in the store, {wanted.name} now")
        return wanted


def claimed[M: ModelSpec](role: type[M], name: str, weights: str | None) -> M:
    for family in families():
        if issubclass(family, role) and (spec := family.claim(name, weights)):
            return spec
    raise FeatshardError(f"There is no model {name!r}. `featshard extract --help` says how models are named.")
