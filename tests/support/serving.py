"""`featshard serve` on a free port of this machine."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

import urllib3

from featshard.store import FeatureStore
from tests.support.photos import COMMAND

READ, UPLOAD = "token-that-reads", "token-that-uploads"
TOKENS = {"FEATSHARD_TOKEN": READ, "FEATSHARD_UPLOAD_TOKEN": UPLOAD}


class Service:
    def __init__(self, process, log):
        self.process, self._log, self.said = process, log, []
        for line in process.stdout:
            self.said.append(line.strip())
            if line.startswith("Serving"):
                self.url = line.split()[-1]
                return
        raise AssertionError(self.log())

    def request(self, route, token=READ, headers=None, **content):
        headers = (headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
        return urllib3.request(
            "POST" if content else "GET", self.url + route, headers=headers, retries=False, timeout=120, **content
        )

    def open(self, **options):
        return FeatureStore.open(self.url, token=READ, **options)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


@contextmanager
def serving(store, *options, port=0, variables=TOKENS):
    command = [COMMAND, "serve", *map(str, (store, "--port", port, *options))]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | variables) as process,
    ):
        try:
            yield (service := Service(process, log))
            assert service.stop() == 0
            assert "Traceback" not in service.log()
        finally:
            process.kill()
