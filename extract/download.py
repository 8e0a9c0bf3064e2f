"""Downloads a file that is not on the Hub."""

from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from featshard.extract.cache import cache_folder
from featshard.extract.weights import ModelFile, WeightsError, file_sha256
from featshard.store.presence import exists

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 1 << 20
MOST_BYTES = 4 << 30
PARTIAL_CONTENT, RANGE_PAST_THE_END = 206, 416


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    @property
    def path(self) -> Path:
        return cache_folder(self.sha256[:16]) / self.url.rpartition("/")[2]

    def file(self) -> ModelFile:
        if exists(self.path) and ModelFile.at(self.path).sha256 != self.sha256:
            self.path.unlink()
        return ModelFile(self.fetch(), self.sha256, self.fetch)

    def fetch(self) -> Path:
        """Workers that share a cache take turns. What an interrupted download has fetched is kept."""
        from filelock import FileLock

        path, part = self.path, Path(f"{self.path}.part")
        if exists(path):
            return path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not exists(path):
                    self._complete(part)
                    part.replace(path)
        except (OSError, HTTPException) as error:
            raise WeightsError(f"Cannot download {self.url}: {error}") from error
        return path

    def _complete(self, part: Path) -> None:
        """Goes on after a dropped connection for as long as each attempt gains something."""
        from huggingface_hub import is_offline_mode

        if is_offline_mode():
            raise OSError("HF_HUB_OFFLINE is set")
        part.touch()
        while True:
            had = part.stat().st_size
            try:
                self._continue(part, had)
                break
            except (OSError, HTTPException) as error:
                if isinstance(error, HTTPError) and error.code == RANGE_PAST_THE_END:
                    break
                if part.stat().st_size <= had:
                    raise
        if file_sha256(part) != self.sha256:
            part.unlink()
            raise OSError(f"its SHA-256 is not the expected {self.sha256}")

    def _continue(self, part: Path, start: int) -> None:
        from huggingface_hub.utils import tqdm

        request = Request(self.url, headers={"Range": f"bytes={start}-"} if start else {})
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            start = start if response.status == PARTIAL_CONTENT else 0
            total = response.length and start + response.length
            bar = tqdm(desc=self.path.name, initial=start, total=total, unit="B", unit_scale=True)
            with bar, part.open("ab" if start else "wb") as file:
                while file.tell() <= MOST_BYTES and (chunk := response.read(CHUNK_BYTES)):
                    bar.update(file.write(chunk))
                if total and file.tell() < total:
                    raise ConnectionError("the connection closed early")
