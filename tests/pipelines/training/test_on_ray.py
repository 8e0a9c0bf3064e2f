"""Only a lost worker makes training on Ray start again."""

from contextlib import suppress

import psutil
import pytest
from msgspec.structs import replace

from featshard.pipelines import Reporter, train
from featshard.pipelines.execution.ray_session import ray_session
from tests.support.scenes import SCHEDULE, quick_config, write_captions, write_store


class Listener(Reporter):
    def __init__(self):
        self.messages = []

    def message(self, text):
        self.messages.append(text)

    def times_said(self, start):
        return sum(text.startswith(start) for text in self.messages)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    home = tmp_path_factory.mktemp("scenes")
    with ray_session(None):
        yield (
            write_store(home / "store", range(27)),
            write_captions(home / "captions.json", range(18), range(18, 27), []),
        )


def test_an_error_in_training_is_reported_once_as_itself(world, tmp_path):
    impossible, listener = replace(SCHEDULE, xe=replace(SCHEDULE.xe, weight_decay=-1)), Listener()
    with pytest.raises(ValueError, match="Invalid weight_decay"):
        train(*world, tmp_path / "run", model=quick_config("sda-g"), schedule=impossible, workers=1, reporter=listener)
    assert (listener.times_said("Ray workers"), listener.times_said("A worker was lost")) == (1, 0)


def test_training_goes_on_after_a_lost_worker(world, tmp_path):
    class Killer(Listener):
        has_killed = False

        def progress(self, activity, done, total):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if not self.has_killed and "ray::TrainerProcess" in "".join(process.cmdline()):
                        process.kill()
                        self.has_killed = True

    options = {"model": quick_config("sda-g"), "schedule": SCHEDULE, "xe_epochs": 12, "scst_epochs": 0}
    report = train(*world, tmp_path / "run", workers=2, reporter=(killer := Killer()), **options)
    assert killer.times_said("A worker was lost") == 1
    assert [epoch.epoch for epoch in report.history] == list(range(1, 13))
