"""Every model's name, and its family's config. A family's file, and so torch, is imported on first use."""

from pkgutil import resolve_name

from featshard.captioner.config import FamilyConfig
from featshard.store.errors import check_choice

MODELS = {
    **dict.fromkeys(["updown", "cfg", "cfg-v", "cfg-e", "cfg-a"], "featshard.captioner.models.top_down:TopDownConfig"),
    **dict.fromkeys(["sda", "sda-g", "sda-gs"], "featshard.captioner.models.sda:SdaConfig"),
}


def family_of(name: str) -> type[FamilyConfig]:
    check_choice("model", name, MODELS)
    return resolve_name(MODELS[name])  # type: ignore[no-any-return]
