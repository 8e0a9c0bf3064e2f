"""What clients see of the store's files and of errors: nothing of the server's absolute paths."""

import threading

from featshard.service.live_store import LiveStore
from featshard.store.layout.hiding import hidden_in_text, hidden_path
from featshard.store.without_paths import WithoutPaths


class PublicFiles:
    def __init__(self, live: LiveStore) -> None:
        self._live, self._changing = live, threading.Lock()
        self._view = WithoutPaths(live.files())

    def now(self) -> WithoutPaths:
        with self._changing:
            if (files := self._live.files()) is not self._view.files:
                self._view = WithoutPaths(files, self._view)
            return self._view

    def text(self, message: str) -> str:
        """Bytes of a file name that are not UTF-8 become escapes."""
        message = message.replace(self._live.location, hidden_path(self._live.location))
        return hidden_in_text(message).encode(errors="backslashreplace").decode()
