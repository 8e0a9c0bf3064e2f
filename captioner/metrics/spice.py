"""SPICE, by the Java program that comes with pycocoevalcap. Nothing is downloaded unasked."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from featshard.captioner.metrics.tally import Tally
from featshard.captioner.metrics.toolkit import java_command, java_failure, toolkit_folder
from featshard.store.errors import FeatshardError
from featshard.store.presence import exists

_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")


class Spice:
    def __init__(self) -> None:
        folder = toolkit_folder("SPICE")
        self._command = java_command("SPICE", folder / "spice-1.0.jar", heap="8G")
        if not all(exists(folder / "lib" / jar) for jar in _CORENLP_JARS):
            raise FeatshardError(
                f"SPICE needs Stanford CoreNLP 3.6.0, which is not in {folder / 'lib'}. Download it with "
                "`python -m pycocoevalcap.spice.get_stanford_models`, or leave spice out of --metrics."
            )

    def tally(self, candidates: Sequence[Sequence[str]], references: Sequence[Sequence[Sequence[str]]]) -> Tally:
        items = [
            {"image_id": index, "test": " ".join(candidate), "refs": [" ".join(tokens) for tokens in image]}
            for index, (candidate, image) in enumerate(zip(candidates, references, strict=True))
            if candidate
        ]
        scores = np.zeros(len(candidates))
        with tempfile.TemporaryDirectory() as folder:
            request, reply = Path(folder, "captions.json"), Path(folder, "scores.json")
            request.write_text(json.dumps(items))
            command = [*self._command, str(request), "-out", str(reply), "-silent"]
            finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if finished.returncode or not exists(reply):
                raise java_failure("SPICE", finished.stderr)
            for item in json.loads(reply.read_bytes()):
                scores[int(item["image_id"])] = item["scores"]["All"]["f"] or 0.0
        return Tally.of_mean("SPICE", scores)
