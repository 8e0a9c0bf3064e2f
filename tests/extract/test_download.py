"""Against a server on this machine."""

import hashlib
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from featshard.extract.detectors.frcnn import spec
from featshard.extract.download import Download
from featshard.extract.recipe import make_recipe
from featshard.extract.settings import ModelSettings
from featshard.extract.weights import WeightsError

FILES = {
    "pytorch_model.bin": bytes(range(256)) * 40,
    "objects_vocab.txt": b"horse,pony\n" * 1600,
    "attributes_vocab.txt": b"gray\n" * 400,
}
WEIGHTS = FILES["pytorch_model.bin"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`lengths` says how many bytes each next answer sends before it hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.takes_ranges else 0
            state.starts.append(start)
            body = state.files[self.path[1:]][start:]
            self.send_response(200 if not start else 206 if body else 416)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: state.lengths.pop(0) if state.lengths else None])

        def log_message(self, *_):
            pass

    state = SimpleNamespace(files=dict(FILES), starts=[], lengths=[], takes_ranges=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "driver"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        for name, content in FILES.items():
            url = f"http://127.0.0.1:{running.server_port}/{name}"
            monkeypatch.setitem(spec.DOWNLOADS, name, Download(url, hashlib.sha256(content).hexdigest()))
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield state
        running.shutdown()


def detector():
    return make_recipe(ModelSettings(preset="paper", features=("regions",))).producers["regions"]


def test_the_preset_downloads_once_with_progress(server, capsys):
    assert detector().weights.here().read_bytes() == WEIGHTS
    assert (detector().labels[0], detector().attributes[0]) == ("horse", "gray")
    assert len(server.starts) == 3
    assert "pytorch_model.bin: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(("takes_ranges", "starts"), [(True, [0, 1000, 3000, 3000]), (False, [0, 0, 0, 0])])
def test_it_resumes_within_a_job_and_in_the_next(server, takes_ranges, starts):
    server.takes_ranges, server.lengths = takes_ranges, [1000, 2000, 0]
    with pytest.raises(WeightsError, match=r"(?s)closed early.*--detector-weights"):
        detector()
    assert detector().weights.here().read_bytes() == WEIGHTS
    assert server.starts[:4] == starts


def test_other_bytes_are_never_kept(server):
    server.files["pytorch_model.bin"] = WEIGHTS[::-1]
    with pytest.raises(WeightsError, match="SHA-256"):
        detector()
    server.files = FILES
    detector().weights.path.write_bytes(b"damaged in the cache")
    assert detector().weights.here().read_bytes() == WEIGHTS


def test_a_worker_on_another_machine_downloads_for_itself(server, tmp_path, monkeypatch):
    travelled = pickle.loads(pickle.dumps(detector()))
    travelled.weights.path.unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "worker"))
    assert travelled.weights.here().is_relative_to(tmp_path / "worker")
    assert travelled.weights.here().read_bytes() == WEIGHTS
