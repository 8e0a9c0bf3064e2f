from collections import Counter

import pytest

from featshard.pipelines import Reporter
from featshard.pipelines.execution import scheduler
from featshard.pipelines.execution.placement import place_workers, visible_gpus
from featshard.pipelines.execution.scheduler import Scheduler
from featshard.pipelines.execution.tasks import Died, Finished
from featshard.store import FeatshardError


class FakePool:
    """Two workers. Each has two items in hand at a time, and takes at most ten of a task."""

    size = 2

    def __init__(self, killers=(), hanging=()):
        self.killers, self.hanging, self.tasks, self.killed, self.attempts = (
            set(killers),
            set(hanging),
            [],
            [],
            Counter(),
        )

    @property
    def has_idle_worker(self):
        return len(self.tasks) < self.size

    def submit(self, task):
        self.tasks.append(task)

    def kill(self, task, cause):
        self.killed.append(task)

    def wait(self, seconds):
        outcomes = [(task, outcome) for task in self.tasks if (outcome := self._run(task))]
        self.tasks = [task for task in self.tasks if all(task is not each for each, _ in outcomes)]
        return outcomes

    def _run(self, task):
        for index, item in enumerate(task.items[:10]):
            task.start(index)
            task.start(min(index + 1, len(task.items) - 1))
            self.attempts[item] += 1
            if item in self.killers or task in self.killed:
                return Died("crash")
            if item in self.hanging:
                return None
            task.finish(index)
        return Finished(min(10, len(task.items)), None)


class FakeLedger:
    def __init__(self, count, known_killers=()):
        self.count, self.known_killers = count, known_killers
        self.done, self.given_up, self.most_ahead = [], [], 0

    def items(self):
        for item in range(self.count):
            self.most_ahead = max(self.most_ahead, item + 1 - len(self.done))
            yield item

    def remaining(self):
        return self.count - len(self.done) - len(self.given_up)

    def killed_a_worker_before(self, item):
        return item in self.known_killers

    def record(self, items, output):
        self.done += items

    def record_killer(self, item, cause):
        self.given_up.append(item)


def schedule(pool, ledger, scratch):
    Scheduler(pool, ledger, scratch, Reporter()).run(lambda in_hand: None)
    assert sorted(ledger.done + ledger.given_up) == list(range(ledger.count))
    assert not list(scratch.iterdir())
    return sorted(ledger.given_up)


def test_every_item_is_done_once_and_the_queue_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_ITEMS", 20)
    ledger = FakeLedger(300)
    assert schedule(FakePool(), ledger, tmp_path) == []
    assert ledger.most_ahead <= 40


def test_only_the_killers_are_given_up(tmp_path):
    pool = FakePool(killers=[3, 4, 40])
    assert schedule(pool, FakeLedger(50), tmp_path) == [3, 4, 40]
    assert max(pool.attempts[killer] for killer in pool.killers) == 3


def test_known_killers_get_one_try_each(tmp_path):
    pool = FakePool(killers=range(30))
    assert schedule(pool, FakeLedger(40, known_killers=range(31)), tmp_path) == list(range(30))
    assert max(pool.attempts.values()) == 1


def test_a_job_whose_workers_always_die_ends(tmp_path):
    with pytest.raises(FeatshardError, match="keep dying"):
        schedule(FakePool(killers=range(1000)), FakeLedger(1000), tmp_path)


def test_a_stalled_worker_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "STALLED_SECONDS", 0)
    assert schedule(FakePool(hanging=[5]), FakeLedger(12), tmp_path) == [5]


def node(cores, gpus=0, gigabytes=256):
    return {"CPU": cores, "GPU": gpus, "memory": gigabytes << 30}


@pytest.mark.parametrize(
    ("nodes", "device", "workers", "expected"),
    [
        ([node(2)], "auto", None, (2, 1, 0)),
        ([node(64)], "auto", None, (16, 4, 0)),
        ([node(8, gigabytes=7)], "auto", None, (2, 4, 0)),
        ([node(2)], "auto", 3, (3, 0.5, 0)),
        ([node(3)] * 3, "auto", 4, (4, 1, 0)),
        ([node(4), node(32, 4), node(12, 2)], "auto", None, (6, 6, 1)),
        ([node(16, 1)], "cuda", 2, (2, 8, 0.5)),
        ([node(16, 1)], "cpu", 2, (2, 8, 0)),
    ],
)
def test_placement(nodes, device, workers, expected):
    assert place_workers(nodes, device, workers) == expected


def test_a_training_worker_sees_its_own_card_first_and_then_those_of_its_node():
    granted = [("a", ["2"]), ("b", ["0"]), ("a", ["5"]), ("c", [])]
    assert visible_gpus(granted) == [["2", "5"], ["0"], ["5", "2"], []]
