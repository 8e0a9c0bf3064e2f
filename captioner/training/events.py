"""A run's figures as TensorBoard events."""

import time
from collections.abc import Mapping
from pathlib import Path
from textwrap import indent
from typing import Any

from tensorboardX import RecordWriter, summary
from tensorboardX.proto import event_pb2


class Events:
    """Writes at once: the library's SummaryWriter queues events that its `flush` does not wait for, and writes over
    a file of the same second. Without a folder, it writes nothing."""

    def __init__(self, folder: Path | None, steps_done: int) -> None:
        self._folder, self._first_step = folder, steps_done + 1
        self._writer: RecordWriter | None = None

    def scalars(self, step: int, figures: Mapping[str, float]) -> None:
        for tag, value in figures.items():
            self._write(step=step, summary=summary.scalar(tag, value))

    def text(self, step: int, tag: str, text: str) -> None:
        self._write(step=step, summary=summary.text(tag, indent(text, "    ")))  # or it would be read as Markdown

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        if self._folder is None:
            return
        if self._writer is None:
            self._folder.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{int(time.time())}.{len(list(self._folder.iterdir())):04}"
            self._writer = RecordWriter(str(self._folder / name))
            self._write(file_version="brain.Event:2")
            # This makes readers forget the steps that an interrupted job took after its last checkpoint.
            self._write(step=self._first_step, session_log={"status": "START"})
        self._writer.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
