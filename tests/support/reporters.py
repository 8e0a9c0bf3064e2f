"""Reporters that listen to a job, or stop it."""

from featshard.pipelines.reporting import Reporter


class Messages(Reporter):
    def __init__(self):
        self.text = ""

    def message(self, text):
        self.text += text


class Interrupter(Reporter):
    def __init__(self, every):
        self.every, self.steps = every, 0

    def progress(self, activity, done, total):
        self.steps += 1
        if self.steps % self.every == 0:
            raise KeyboardInterrupt

    def finish(self, job):
        """Runs the job again until it gets through."""
        while True:
            try:
                return job(reporter=self)
            except KeyboardInterrupt:
                continue
