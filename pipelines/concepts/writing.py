"""Writes a trained detector's concepts for a whole store: its own, or one that borrows it."""

from collections.abc import Sequence

import numpy as np

from featshard.extract.concepts.detector import ConceptDetector
from featshard.extract.concepts.recipe import ATTACHMENT, ConceptRecipe
from featshard.pipelines.paths import PathLike
from featshard.pipelines.reporting import Reporter
from featshard.store import FeatshardError, FeatureStore
from featshard.store.layout import records
from featshard.store.layout.manifest import least_exact
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import group_name
from featshard.store.snapshot import Snapshot
from featshard.store.writer import StoreWriter, open_writer

SHARD_IMAGES = 100_000


def borrow_concepts(
    store: PathLike, lender: PathLike, *, feature_set: str | None = None, reporter: Reporter | None = None
) -> int:
    """Give `store` the concept detector of `lender`, whose features must have the same recipe.
    Returns the number of images that now have its concepts."""
    recipe = ConceptRecipe.of_store(Snapshot(lender), group_name(feature_set, "concepts"))
    if recipe is None:
        raise FeatshardError(f"{lender} has no trained concept detector. `featshard train-concepts` makes one.")
    with open_writer(store) as writer:
        for version in recipe.description.inputs.values():
            writer.manifest.version_id(version.group)  # says so if the group is missing
            writer.declare(version)  # and names the difference if its recipe is another
        return write_concepts(writer, recipe, reporter or Reporter())


def write_concepts(writer: StoreWriter, recipe: ConceptRecipe, reporter: Reporter) -> int:
    """For every image that has the detector's inputs. The version becomes current once it is whole."""
    snapshot, version, inputs = writer.snapshot(), recipe.version(), recipe.description.inputs
    eligible = snapshot.has_records(inputs.values())
    if not eligible.any():
        raise FeatshardError(f"No image of {writer.location} has {' and '.join(inputs)}.")
    writer.declare(version, beside_others=True, attachments={ATTACHMENT: recipe.file.here().read_bytes()})
    write_concepts_of(writer, recipe, np.flatnonzero(eligible & ~snapshot.has_records([version])).tolist(), reporter)
    writer.make_current(version.id)
    return int(eligible.sum())


def write_concepts_of(writer: StoreWriter, recipe: ConceptRecipe, positions: Sequence[int], reporter: Reporter) -> None:
    snapshot, version, inputs = writer.snapshot(), recipe.version(), recipe.description.inputs
    store, detector, keys = FeatureStore(snapshot), ConceptDetector(recipe), snapshot.catalog.keys(version)
    positions = list({keys[position].tobytes(): position for position in positions}.values())
    series = (snapshot.manifest.series.get(each.id) for each in inputs.values())
    precision = least_exact(shard.precision for each in series if each for shard in each.shards.values())
    for start in range(0, len(positions), SHARD_IMAGES):
        shard = ShardWriter(writer.scratch, version, device="cpu", precision=precision)
        for done, position in enumerate(positions[start : start + SHARD_IMAGES], start + 1):
            image = snapshot.catalog.entry(position)
            arrays = {group: store.get(image.id, each.id) for group, each in inputs.items()}
            concepts = detector(arrays, image.content, (image.width, image.height))
            shard.add(records.encode(keys[position].tobytes(), version.fields, concepts))
            reporter.progress("Writing concepts", done, len(positions))
        writer.publish([shard.seal()])
