"""METEOR 1.5, by the Java program that comes with pycocoevalcap.

The program is driven directly because the bootstrap needs its per-image statistics.
"""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np

from featshard.captioner.metrics.ngrams import Floats
from featshard.captioner.metrics.tally import Tally
from featshard.captioner.metrics.toolkit import java_command, java_failure, toolkit_folder

# Columns of the program's statistics; each pair is (candidate, reference).
_LENGTHS = slice(0, 2)
_CHUNKS = -3
_MATCHED_WORDS = slice(-2, None)


class Meteor:
    def __init__(self, requests: IO[str], replies: IO[str], log: IO[str]) -> None:
        self._requests, self._replies, self._log = requests, replies, log

    def tally(self, candidates: Sequence[Sequence[str]], references: Sequence[Sequence[Sequence[str]]]) -> Tally:
        rows = np.array(
            [
                self._ask("SCORE", [" ".join(tokens) for tokens in (*image, candidate)], replies=1)[0]
                for candidate, image in zip(candidates, references, strict=True)
            ]
        )
        # In METEOR's corpus total, a caption that matches whole and in order adds no fragment.
        whole = (rows[:, _MATCHED_WORDS] == rows[:, _LENGTHS]).all(axis=1) & (rows[:, _CHUNKS] == 1)
        rows[whole, _CHUNKS] = 0
        return Tally(rows, self._scores)

    def _scores(self, totals: Floats) -> dict[str, Floats]:
        sets = [" ".join(map(str, row)) for row in totals.tolist()]
        *scores, _of_all_sets = self._ask("EVAL", sets, replies=len(sets) + 1)
        return {"METEOR": np.ravel(scores)}

    def _ask(self, verb: str, fields: list[str], replies: int) -> list[list[float]]:
        request = " ||| ".join([verb, *(field.replace("|||", "") for field in fields)])
        try:
            print(request, file=self._requests, flush=True)
            return [list(map(float, next(self._replies).split())) for _ in range(replies)]
        except (OSError, StopIteration, ValueError) as error:
            self._log.seek(0)
            raise java_failure("METEOR", self._log.read()) from error


@contextmanager
def running_meteor() -> Iterator[Meteor]:
    command = java_command("METEOR", toolkit_folder("METEOR") / "meteor-1.5.jar", heap="2G")
    command += ["-", "-", "-stdio", "-l", "en", "-norm"]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        assert process.stdin
        assert process.stdout
        try:
            yield Meteor(process.stdin, process.stdout, log)
        finally:
            process.kill()
            with suppress(BrokenPipeError):  # a request that a dead program never read
                process.stdin.close()
