"""How many workers a cluster gets, and each one's share of it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from featshard.compute.resources import Device
from featshard.store.errors import FeatshardError

WORKER_BYTES = 3 << 30
USUAL_CORES = 4


class Placement(NamedTuple):
    workers: int
    cpus: float
    gpus: float

    @property
    def cores(self) -> int:
        return max(1, int(self.cpus))

    def describe(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"Ray workers: {self.workers}, each with {self.cpus:g} CPU{gpus}."


def place_workers(nodes: Sequence[Mapping[str, float]], device: Device, workers: int | None) -> Placement:
    """One worker for each GPU, or for a few cores as far as memory allows. `nodes` are Ray's resources."""
    with_gpus = [node for node in nodes if node.get("GPU")] if device != "cpu" else []
    if with_gpus:
        gpus = sum(node["GPU"] for node in with_gpus)
        workers = workers or int(gpus)
        sharing = -(-workers // int(gpus))
        cores_per_gpu = min(node.get("CPU", 0) / node["GPU"] for node in with_gpus)
        return Placement(workers, _grantable(cores_per_gpu / sharing), _grantable(1 / sharing))
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes and workers:  # an autoscaler adds nodes once workers are asked for
        return Placement(workers, USUAL_CORES, 1 if device == "cuda" else 0)
    if device == "cuda":
        raise FeatshardError("--device cuda: Ray sees no GPU. Use --device cpu or auto.")
    if not nodes:
        raise FeatshardError("The cluster has no processors at present. If it scales on demand, give --workers.")
    cores = [int(node["CPU"]) or 1 for node in nodes]
    workers = workers or sum(
        max(1, min(max(min(count, USUAL_CORES), count // USUAL_CORES), int(node.get("memory", 0) // WORKER_BYTES)))
        for count, node in zip(cores, nodes, strict=True)
    )
    fitting = [share for share in range(1, max(cores) + 1) if sum(count // share for count in cores) >= workers]
    return Placement(workers, max(fitting, default=_grantable(1 / -(-workers // sum(cores)))), 0)


def visible_gpus(granted: Sequence[tuple[str, list[str]]]) -> list[list[str]]:
    """From each worker's node and cards: its own first, and then its neighbours', which NCCL must see."""
    return [
        list(dict.fromkeys([*own, *(card for other, cards in granted if other == node for card in cards)]))
        for node, own in granted
    ]


def _grantable(amount: float) -> float:
    """Ray grants whole resources, or a fraction of one."""
    return int(amount) if amount >= 1 else int(amount * 1000) / 1000
