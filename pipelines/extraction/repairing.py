"""The repair job. It publishes new records before it drops any damaged shard, so it resumes like the others."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from featshard.compute.resources import Device, Precision, Resources
from featshard.extract.concepts.recipe import ATTACHMENT, ConceptRecipe
from featshard.extract.recipe import Existing, recipe_of
from featshard.extract.settings import MovedWeights
from featshard.pipelines.execution.executor import RAY_FROM_IMAGES, execute
from featshard.pipelines.extraction.identity import content_or_none
from featshard.pipelines.extraction.planning import WorkItem
from featshard.pipelines.extraction.scanning import printable
from featshard.pipelines.extraction.shard_job import ShardJob, ShardOutput
from featshard.pipelines.paths import PathLike, moved_weights
from featshard.pipelines.reporting import Reporter
from featshard.store.errors import MISSING, DamagedStoreError, FeatshardError
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.upkeep.vacuum import live_records, rewrite_shards
from featshard.store.upkeep.verify import Damage, DamagedShard, damaged_index, damaged_shards, readable
from featshard.store.writer import StoreWriter, open_writer


@dataclass(frozen=True)
class RepairReport:
    damage: list[Damage]
    computed: int  # images
    failed: int
    seconds: float
    failures: list[Failure]  # the images whose records could not be made again, and why


def repair(
    store: PathLike,
    *,
    detector_weights: PathLike | None = None,
    backbone_weights: PathLike | None = None,
    workers: int | None = None,
    address: str | None = None,
    device: Device = "auto",
    give_up: bool = False,
    reporter: Reporter | None = None,
) -> RepairReport:
    """Restore the manifest and the index from their other copies, keep the intact records of damaged shards, and
    compute only the lost ones, by the store's own recipes. The arguments are the options of `featshard repair`."""
    started, reporter = time.monotonic(), reporter or Reporter()
    resources = Resources(device, "auto", workers, address)
    damage = damaged_index(Snapshot(store))
    with open_writer(store) as writer:
        writer.restore_index(writer.manifest)
        shards = list(damaged_shards(writer.at_opening, partial(reporter.progress, "Checking bytes"), set()))
        if shards and writer.manifest.is_mirror:
            raise FeatshardError(f"{store} is a mirror. `featshard mirror --verify` fetches its damaged shards again.")
        job = _Repair(writer, shards, give_up, reporter)
        for version_ids in job.rounds():
            job.extract(version_ids, moved_weights(detector_weights, backbone_weights), resources)
        job.write_trained_concepts()
        with suppress(DamagedStoreError):  # a missing shard may have stayed listed
            writer.finish_erasing()  # damage may have stopped a removal
    failures = list(job.failures.values())
    computed = len({position for shard in shards for position in shard.lost} - job.failures.keys())
    damage += [shard.damage for shard in shards]
    return RepairReport(damage, computed, len(failures), time.monotonic() - started, failures)


class _Repair:
    """It is also the scheduler's ledger."""

    def __init__(self, writer: StoreWriter, shards: Sequence[DamagedShard], give_up: bool, reporter: Reporter) -> None:
        self._writer, self._shards, self._reporter = writer, shards, reporter
        self._give_up = give_up
        self._series, self._catalog = writer.manifest.series, writer.at_opening.catalog
        self._lost: dict[str, list[int]] = defaultdict(list)
        for shard in shards:
            self._lost[shard.version_id] += shard.lost
        self._waiting: dict[bytes, WorkItem] = {}
        self._reasons: dict[bytes, str] = {}
        self.failures: dict[int, Failure] = {}

    def rounds(self) -> list[dict[str, str]]:
        """The versions that networks make, by group. One pass over an image makes one version of each."""
        rounds: list[dict[str, str]] = [{}]
        for version_id in self._lost:
            if ATTACHMENT not in (series := self._series[version_id]).attachments:
                if series.version.group in rounds[-1]:
                    rounds.append({})
                rounds[-1][series.version.group] = version_id
        return rounds

    def extract(self, ids: Mapping[str, str], moved: MovedWeights, resources: Resources) -> None:
        versions = {group: self._series[each].version for group, each in ids.items()}
        versions = {group: each for group, each in versions.items() if not Existing().obstacle(each)}
        for group, version in versions.items():
            for image in map(self._catalog.entry, self._lost[version.id]):
                earlier, path = self._waiting.get(image.content), str(image.source.path_of(image.id))
                if earlier and path != earlier.path and content_or_none(path) != image.content:
                    path = earlier.path  # a copy may be intact
                groups = tuple({*(earlier.groups if earlier else ()), group})
                self._waiting[image.content] = WorkItem(path, image.content, groups)
        if total := len(self._waiting):
            recipe = recipe_of(
                Existing(self._writer.location, [versions[each] for each in self._groups_waiting()]), moved
            )
            execute(
                ShardJob(recipe, resources.device, self._precision(ids), self._writer.scratch, []),
                self,
                self._writer.scratch,
                self._reporter,
                lambda in_hand: self._reporter.progress("Extracting", total - self.remaining() + in_hand, total),
                resources,
                worth_ray=total >= RAY_FROM_IMAGES,
            )
        for version_id in ids.values():
            self._drop_damage(version_id)

    def write_trained_concepts(self) -> None:
        """From the stored features, so last."""
        for version_id, lost in self._lost.items():
            if recipe := ConceptRecipe.of_store(self._writer.snapshot(), version_id):
                from featshard.pipelines.concepts.writing import write_concepts_of

                snapshot, inputs = self._writer.snapshot(), recipe.description.inputs.values()
                has_inputs = snapshot.has_records(inputs)
                write_concepts_of(self._writer, recipe, [each for each in lost if has_inputs[each]], self._reporter)
                self._drop_damage(version_id)

    def items(self) -> Iterator[WorkItem]:
        return iter(list(self._waiting.values()))

    def remaining(self) -> int:
        return len(self._waiting)

    def killed_a_worker_before(self, item: WorkItem) -> bool:
        return False

    def record(self, items: list[WorkItem], output: ShardOutput) -> None:
        self._writer.publish(output.shards)
        for item, outcome in zip(items, output.outcomes, strict=True):
            del self._waiting[item.content]
            if isinstance(outcome, str):
                self._reasons[item.content] = outcome

    def record_killer(self, item: WorkItem, reason: str) -> None:
        self.record([item], ShardOutput([], [reason]))

    def _groups_waiting(self) -> set[str]:
        return {group for item in self._waiting.values() for group in item.groups}

    def _precision(self, ids: Mapping[str, str]) -> Precision:
        """What was made in float32 may have been asked for in float32."""
        damaged = (each for each in self._shards if each.version_id in ids.values() and each.lost)
        exact = any(self._series[each.version_id].shards[each.number].precision == "float32" for each in damaged)
        return "float32" if exact else "auto"

    def _drop_damage(self, version_id: str) -> None:
        snapshot, version = self._writer.snapshot(), self._series[version_id].version
        live, places = live_records(snapshot, version_id), snapshot.places(version_id)
        shard_of = snapshot.locations(version_id).entries["shard"]
        made = Existing().obstacle(version) if ATTACHMENT not in self._series[version_id].attachments else None
        usual = f"they were made {made}; run that command again" if made else "the features behind them are gone"
        for shard in (each for each in self._shards if each.version_id == version_id):
            failures = {}
            for position in (each for each in shard.lost if shard_of[places[each]] == shard.number):
                image = self._catalog.entry(position)
                reason = f"{image.id} lost its {version.group}: {self._reasons.get(image.content, usual)}"
                path = printable(str(image.source.path_of(image.id) or image.source.folder))
                failures[position] = Failure(image.id, path, reason)
            self.failures |= failures
            if failures and shard.damage.problem == MISSING and not self._give_up:
                self._reporter.message(f"{shard.damage.file} stays listed, in case it comes back; --give-up drops it.")
                continue
            intact = live[shard.number][readable(snapshot, version_id, live[shard.number])]
            rewrite_shards(self._writer, snapshot, version_id, {shard.number: intact}, list(failures.values()))
