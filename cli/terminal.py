"""Messages and progress on standard error; results on standard output."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from featshard.pipelines.reporting import Reporter

LOG_EVERY_SECONDS = 15
SHOW_EVERY_SECONDS = 0.1
LISTED = 20
EXIT_SOME_FAILED = 3


class TerminalReporter(Reporter):
    """A bar on a terminal, and a line now and then in a log file."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._activities: dict[str, TaskID] = {}
        self._logged_at, self._shown_at = time.monotonic(), 0.0

    def message(self, text: str) -> None:
        self._bar.console.out(plain(text), highlight=False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For asking a question."""
        self._bar.stop()
        yield
        self._bar.start()

    def count(self, activity: str, done: int) -> None:
        self.progress(activity, done, None)

    def progress(self, activity: str, done: int, total: int | None) -> None:
        if activity not in self._activities:
            for earlier in self._activities.values():
                self._bar.update(earlier, visible=False)
            self._activities[activity] = self._bar.add_task(activity, total=total, status="")
        task = self._bar.tasks[self._activities[activity]]
        if done != total and time.monotonic() - self._shown_at < SHOW_EVERY_SECONDS:
            return
        self._shown_at = time.monotonic()
        status = f"{done:,}" if total is None else f"{done:,}/{total:,}"
        if speed := task.speed:
            status += f", {speed:,.1f}/s"
            status += "" if total is None else f", {timedelta(seconds=round((total - done) / speed))} left"
        self._bar.update(task.id, completed=done, total=total, status=status)
        if not self._bar.console.is_terminal and time.monotonic() - self._logged_at > LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            self.message(f"{activity}: {status}")


@contextmanager
def terminal_reporter() -> Iterator[TerminalReporter]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}")
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
        speed_estimate_period=90,
    )
    with redirect_stdout(sys.stderr), bar:  # Ray prints its notices where our results go
        yield TerminalReporter(bar)


def plain(text: str) -> str:
    """File names can hold control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def say(text: str, *, err: bool = False) -> None:
    click.echo(plain(text), err=err)


def say_list(lines: Sequence[str], *, indent: str = "  ", err: bool = False) -> None:
    for line in lines[:LISTED]:
        say(indent + line, err=err)
    if len(lines) > LISTED:
        say(f"{indent}and {len(lines) - LISTED:,} more; --json lists them all", err=err)


def ask_or_stop(question: str, otherwise: str) -> None:
    """Declining is no error, but a script must be able to tell that the job was not done."""
    try:
        if click.confirm(question, err=True):
            return
    except click.Abort:  # also when there is nobody to ask
        raise click.ClickException(f"{otherwise} --yes goes on without asking.") from None
    say(otherwise, err=True)
    raise SystemExit(1)


def failure_lines(failures: Iterable[Any]) -> list[str]:
    return [f"{failure.path}: {failure.reason}" for failure in failures]


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def conclude(done: str, report: Any, as_json: bool) -> None:
    """End a job that may have failed for some of its inputs."""
    say(f"{done}, failed {report.failed:,} ({report.seconds:.1f} s)", err=True)
    say_list(failure_lines(report.failures), err=True)
    if as_json:
        print_json(report)
    if report.failed:
        raise SystemExit(EXIT_SOME_FAILED)


def say_damage(damage: Iterable[Any]) -> None:
    for each in damage:
        lost = (
            f"Images that lost their {each.group}: {len(each.images):,}" if each.group else "Its other copy is intact."
        )
        say(f"{each.file} {each.problem}. {lost}")
        say_list(each.images)
