"""Writes a trained detector's concepts for a whole store: its own, or one that borrows it."""

import numpy as np

from featshard.extract.concepts.detector import ConceptDetector
from featshard.extract.concepts.recipe import ATTACHMENT, ConceptRecipe
from featshard.pipelines.paths import PathLike, user_path
from featshard.pipelines.reporting import Reporter
from featshard.store import FeatshardError, FeatureStore, records
from featshard.store.shards import ShardWriter
from featshard.store.snapshot import Snapshot
from featshard.store.writer import StoreWriter, open_writer

SHARD_IMAGES = 100_000


def borrow_concepts(store: PathLike, lender: PathLike, *, reporter: Reporter | None = None) -> int:
    """Give `store` the concept detector of `lender`, whose features must have the same recipe.
    Returns the number of images that now have its concepts."""
    recipe = ConceptRecipe.of_store(Snapshot(user_path(lender)))
    if recipe is None:
        raise FeatshardError(f"{lender} has no trained concept detector. `featshard train-concepts` makes one.")
    with open_writer(user_path(store)) as writer:
        for group, version in recipe.description.inputs.items():
            writer.manifest.version_id(group)  # says so if the group is missing
            writer.declare(version)  # and names the difference if its recipe is another
        return write_concepts(writer, recipe, reporter or Reporter())


def write_concepts(writer: StoreWriter, recipe: ConceptRecipe, reporter: Reporter) -> int:
    """For every image that has the detector's inputs. The version becomes current once it is whole."""
    snapshot, version, inputs = writer.snapshot(), recipe.version(), recipe.description.inputs
    store, detector, keys = FeatureStore(snapshot), ConceptDetector(recipe), snapshot.catalog.keys(version)
    eligible = np.logical_and.reduce([snapshot.places(each.id) >= 0 for each in inputs.values()])
    if not eligible.any():
        raise FeatshardError(f"No image of {writer.root} has {' and '.join(inputs)}.")
    missing = eligible & (snapshot.places(version.id) < 0) if version.id in snapshot.manifest.series else eligible
    positions = list({keys[position].tobytes(): position for position in np.flatnonzero(missing).tolist()}.values())
    # Concepts are no more exact than the least exact features behind them.
    precisions = {
        shard.precision for each in inputs.values() for shard in snapshot.manifest.series[each.id].shards.values()
    }
    writer.declare(version, beside_others=True, attachments={ATTACHMENT: recipe.file.here().read_bytes()})
    for start in range(0, len(positions), SHARD_IMAGES):
        shard = ShardWriter(writer.scratch, version, device="cpu", precision=min(precisions))
        for done, position in enumerate(positions[start : start + SHARD_IMAGES], start + 1):
            image = snapshot.catalog.entry(position)
            arrays = {group: store.get(image.id, each.id) for group, each in inputs.items()}
            concepts = detector(arrays, image.content, (image.width, image.height))
            shard.add(records.encode(keys[position].tobytes(), version.fields, concepts))
            reporter.progress("Writing concepts", done, len(positions))
        writer.publish([shard.seal()])
    writer.make_current(version.id)
    return int(eligible.sum())
