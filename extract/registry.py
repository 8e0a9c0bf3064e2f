"""Every family of models. A stored spec can name only what is listed here, so it never causes another import."""

from pkgutil import resolve_name
from typing import Any

import msgspec

from featshard.extract.format_1 import spec_in_prose
from featshard.extract.producer import Spec
from featshard.store.errors import FeatshardError
from featshard.store.layout.versions import Version

# Of the families that could claim a name or make a group, the first does.
FAMILIES = [
    "featshard.extract.detectors.frcnn.spec:FrcnnSpec",
    "featshard.extract.detectors.detectron.spec:DetectronSpec",
    "featshard.extract.detectors.detr.spec:DetrSpec",
    "featshard.extract.backbones.user_model:UserModelSpec",
    "featshard.extract.backbones.siglip:SiglipSpec",
    "featshard.extract.backbones.transformers_model:TransformersSpec",
    "featshard.extract.backbones.resnet:ResNetSpec",
    "featshard.extract.backbones.timm_model:TimmSpec",
    "featshard.extract.naming.spec:NamingSpec",
]


def families() -> list[type[Spec]]:
    return [resolve_name(each) for each in FAMILIES]


def makers() -> dict[str, type[Spec]]:
    """For each kind of group, the first family that makes it."""
    return {kind: family for family in reversed(families()) for kind in family.kinds}


def spec_of(version: Version) -> Spec | None:
    """None if no model of ours made it from a photograph."""
    stored = version.spec or spec_in_prose(version)
    try:
        return _decode(stored) if stored else None
    except (KeyError, msgspec.ValidationError) as error:
        raise FeatshardError(
            f"{version.id} was made by a model that this featshard does not know ({error}). Upgrade it."
        ) from None


def _decode(stored: dict[str, Any]) -> Spec:
    family = {each.__struct_config__.tag: each for each in families()}[stored["family"]]
    spec = msgspec.convert(stored | {"inputs": ()}, family)
    return msgspec.structs.replace(spec, inputs=tuple(map(_decode, stored.get("inputs", ()))))
