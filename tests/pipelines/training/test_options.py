"""The options of training, more epochs for a finished run, and what training shows of itself."""

from functools import partial

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace
from tensorboardX.proto.event_pb2 import Event

from featshard.captioner.run_folder import Run
from featshard.captioner.training import trainer
from featshard.pipelines import train
from featshard.store import FeatshardError
from tests.support.photos import featshard
from tests.support.reporters import Interrupter, Messages
from tests.support.scenes import SCHEDULE, quick_config, write_captions, write_store


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "draw_curves", lambda history: b"")
    store = write_store(tmp_path / "store", range(54))
    return partial(train, store, write_captions(tmp_path / "captions.json", range(45), range(45, 54), []))


def begin(job, run, xe=None, **options):
    schedule = replace(SCHEDULE, xe=replace(SCHEDULE.xe, **xe or {}))
    return job(run, model=quick_config("sda-g"), schedule=schedule, **options)


def epochs(report):
    return " ".join(f"{epoch.stage}{epoch.epoch}" for epoch in report.history)


def events(run, tag):
    """(step, value) pairs as TensorBoard reads them: a new session drops what came before it from its step on."""
    found = []
    for path in sorted(run.glob("tensorboard/*tfevents*")):
        data = path.read_bytes()
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            if event.HasField("session_log"):
                found = [pair for pair in found if pair[0] < event.step]
            values = (each for each in event.summary.value if each.tag == tag)
            found += [(event.step, b"".join(each.tensor.string_val).decode() or each.simple_value) for each in values]
    return found


def test_the_commands_options_reach_the_run(job, tmp_path):
    options = ["--lr", 0.003, "--scst-lr", 1e-5, "--batch-size", 15, "--min-count", 46, "--xe-epochs", 1]
    arguments = [job.args[0], "--captions", job.args[1], "-o", run := tmp_path / "run", "--scst-epochs", 1]
    featshard("train", *arguments, "--model", "sda-g", "--size", "small", *options)
    description = Run.open(run).description
    assert description.words == ["a", "runs"]
    rates = [rate for _, rate in events(run, "train/lr")]
    assert rates == pytest.approx([peak * left / 6 / 0.95 for peak in (0.003, 1e-5) for left in (5, 3, 1)])
    assert epochs(job(run, reporter=(messages := Messages()))) == "xe1 scst1"
    assert "has finished" in messages.text
    assert Run.open(run).description == description
    for option in ({"lr": 0.1}, {"min_count": 2}, {"batch_size": 4}, {"seed": 1}, {"scst_epochs": 0}):
        with pytest.raises(FeatshardError, match="holds another run"):
            job(run, **option)


@pytest.mark.parametrize("option", [{"lr": 0}, {"lr": float("nan")}, {"batch_size": 0}, {"min_count": 0}])
def test_bad_values_are_refused(job, tmp_path, option):
    with pytest.raises(FeatshardError, match=f"--{next(iter(option)).replace('_', '-')} must be"):
        job(tmp_path / "run", **option)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("stage", ["xe", "scst"])
def test_more_epochs_at_a_constant_rate_equal_a_longer_run(job, tmp_path, stage):
    short = {"xe_epochs": 2, "scst_epochs": int(stage == "scst")}
    long = short | {f"{stage}_epochs": 3}
    begin(job, tmp_path / "extended", **short)
    assert epochs(job(tmp_path / "extended", **long)) == epochs(begin(job, tmp_path / "long", **long))
    both = [safetensors.torch.load_file(tmp_path / name / "checkpoint.safetensors") for name in ("extended", "long")]
    torch.testing.assert_close(*both, rtol=0, atol=0)


def test_a_stage_that_lost_patience_gets_it_anew_and_only_once(job, tmp_path):
    stuck = {"learning_rate": 0.0, "patience": 2}
    assert epochs(begin(job, tmp_path / "run", stuck, scst_epochs=0)) == "xe1 xe2 xe3"
    for _ in range(2):
        assert epochs(job(tmp_path / "run", xe_epochs=20, scst_epochs=0)) == "xe1 xe2 xe3 xe4 xe5"
    history = job(tmp_path / "run", xe_epochs=7, scst_epochs=0, lr=0.02).history
    assert history[6].train < 0.9 * history[4].train


def test_more_cross_entropy_after_both_stages_keeps_the_best_weights(job, tmp_path, monkeypatch):
    first = begin(job, run := tmp_path / "run", {"decay": "linear"}, xe_epochs=12)
    kept = {name: (run / name).read_bytes() for name in ("weights.safetensors", "xe-weights.safetensors")}
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    report = Interrupter(every=2).finish(partial(job, run, xe_epochs=13, lr=30.0))  # a rate that wrecks the model
    assert epochs(report) == epochs(first) + " xe13 scst1"
    assert report.history[-2].cider < first.best.cider / 2
    assert (run / "xe-weights.safetensors").read_bytes() == kept["xe-weights.safetensors"]
    assert report.best.cider >= first.best.cider
    assert (
        report.best is report.history[-1] or (run / "weights.safetensors").read_bytes() == kept["weights.safetensors"]
    )
    assert epochs(job(run, scst_epochs=2, batch_size=45)).endswith("xe13 scst1 scst2")
    assert [step for step, _ in events(run, "validation/CIDEr")][-3:] == [70, 75, 76]


def test_events_hold_each_step_once_however_often_the_run_is_stopped(job, tmp_path):
    messages, options = Messages(), {"xe_epochs": 2, "scst_epochs": 1}
    report = begin(job, tmp_path / "unbroken", reporter=messages, **options)
    Interrupter(every=7).finish(partial(begin, job, tmp_path / "broken", **options))
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    assert len(list((tmp_path / "broken/tensorboard").iterdir())) == 3
    for tag, steps in {
        "train/loss": range(1, 11),
        "train/reward": range(11, 16),
        "validation/CIDEr": (5, 10, 15),
    }.items():
        assert [step for step, _ in events(broken, tag)] == list(steps)
        assert events(broken, tag) == events(unbroken, tag)
    scores = [score for _, score in events(broken, "validation/CIDEr")]
    assert scores == pytest.approx([epoch.cider for epoch in report.history])
    shown = events(broken, "validation/captions/text_summary")[-1][1].splitlines()
    assert [line.split()[0] for line in shown] == [f"scenes/scene{number}.jpg:" for number in (45, 48, 51)]
    assert all(line.strip() in messages.text for line in shown)
