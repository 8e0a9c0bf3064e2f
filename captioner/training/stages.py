"""When a stage of training is over, and what may change when a run goes on."""

from msgspec.structs import replace

from featshard.captioner.config import Schedule, Stage
from featshard.captioner.run_folder import Extension, RunDescription
from featshard.captioner.training.checkpoint import Position


def is_over(run: RunDescription, position: Position) -> bool:
    """A finished stage that is given more epochs gets its patience anew."""
    stage: Stage = getattr(run.schedule, position.stage)
    scores = [epoch.cider for epoch in position.epochs_of_stage()]
    recent = len(position.history) - (run.extension.after if run.extension else 0)
    if len(scores) >= stage.epochs:
        return True
    return bool(scores and recent) and min(len(scores) - 1 - scores.index(max(scores)), recent) >= stage.patience


def next_position(run: RunDescription, saved: Position) -> Position:
    """The checkpoint's, unless cross-entropy has been given more epochs since the second stage began."""
    if saved.stage == "scst" and run.extension and run.extension.stage == "xe":
        position, has_gone_on = saved.entering("xe"), len(saved.history) > run.extension.after
        if not (has_gone_on or is_over(run, position)):
            return position
    return saved


def is_xe_over(run: RunDescription, saved: Position) -> bool:
    position = next_position(run, saved)
    return position.stage == "scst" or is_over(run, position)


def with_allowed_changes(run: RunDescription, saved: Position, wanted: Schedule) -> RunDescription:
    """Either stage takes another number of epochs, down to those that it has done. A finished one that gets more
    also takes another learning rate and batch size. All of the second stage can change until it begins."""
    position = next_position(run, saved)
    xe, more_xe = _changed(run.schedule.xe, wanted.xe, position.entering("xe"), is_xe_over(run, saved))
    if more_xe or position.stage == "xe":
        schedule = replace(run.schedule, xe=xe, scst=wanted.scst, baseline=wanted.baseline)
        extension = Extension("xe", len(saved.history)) if more_xe else run.extension
    else:
        scst, more_scst = _changed(run.schedule.scst, wanted.scst, position, is_over(run, position))
        schedule = replace(run.schedule, xe=xe, scst=scst)
        extension = Extension("scst", len(saved.history)) if more_scst else run.extension
    return replace(run, schedule=schedule, extension=extension)


def _changed(stored: Stage, wanted: Stage, position: Position, has_ended: bool) -> tuple[Stage, bool]:
    done = len(position.epochs_of_stage())
    if wanted.epochs == stored.epochs or wanted.epochs < done:
        return stored, False
    if has_ended and wanted.epochs > done:
        return replace(stored, epochs=wanted.epochs, learning_rate=wanted.learning_rate, images=wanted.images), True
    return replace(stored, epochs=wanted.epochs), False
