"""Starts a private Ray, or joins the user's cluster.

By default Ray listens on outside interfaces, aims a socket at a public address to learn its own, and
asks three cloud providers' metadata services where it is. A private one does none of that.
"""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from featshard.store.errors import FeatshardError

OTHER_HOSTS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, it works on Linux too
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none:",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_DATA_USAGE_CLUSTER_METRICS_DISABLED": "1",
}
OBJECT_STORE_BYTES = 100 << 20  # only paths and summaries pass through it
CONNECT_SECONDS = 5
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """A Ray that the calling program has connected to already is used, and left running."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
    else:
        with _private_ray() if address is None else _joined_cluster(address):
            yield


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """The variables under which a Ray stays private, and the folder that they name."""
    from huggingface_hub.constants import HF_HOME

    # Under /tmp itself, because the paths of Ray's sockets may not pass 107 bytes.
    with tempfile.TemporaryDirectory(prefix="featshard-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file in its home, Ray takes itself for launched by hand and skips the metadata probes.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield {
            **NO_TELEMETRY,
            OTHER_HOSTS: "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
            "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy program starves the workers
            "HOME": home,
            # These would move with HOME.
            "HF_HOME": HF_HOME,
            "PYTHONUSERBASE": site.getuserbase(),
        }


@contextmanager
def _private_ray() -> Iterator[None]:
    with private_environment() as variables:
        home = {"HOME": variables.pop("HOME")}
        with _ray_under(variables) as ray:
            with _environment(home):  # only Ray's own processes keep it
                ray.init(address="local", include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, **_QUIET)
            yield


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    variables = dict(NO_TELEMETRY)
    if address != "auto" and _answers_on_loopback(address):
        variables[OTHER_HOSTS] = "0"
    with _ray_under(variables) as ray:
        try:
            ray.init(address=address, **_QUIET)
        except (ray.exceptions.RayError, ConnectionError, RuntimeError, ValueError) as error:
            raise FeatshardError(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield


def _answers_on_loopback(address: str) -> bool:
    """Also fails at once where Ray would go on trying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("give HOST:PORT, or auto")
        with socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS) as connection:
            peer: str = connection.getpeername()[0]
    except (OSError, ValueError) as error:
        raise FeatshardError(f"No Ray cluster answers at {address}: {error}") from None
    return peer.startswith("127.") or peer == "::1"


@contextmanager
def _ray_under(variables: Mapping[str, str]) -> Iterator[Any]:
    """Ray reads some variables once, when it is imported, which may have happened already."""
    with ExitStack() as afterwards, _environment(variables):
        import ray

        _reread_variables()
        afterwards.callback(_reread_variables)
        try:
            yield ray
        finally:
            ray.shutdown()


def _reread_variables() -> None:
    """Through Ray's private modules, which is why setup.cfg holds it to one minor version."""
    from ray._private import ray_constants
    from ray._private.authentication_test_utils import reset_auth_token_state

    reset_auth_token_state()
    ray_constants.ENABLE_RAY_CLUSTER = _other_hosts_allowed()


def _other_hosts_allowed() -> bool:
    return os.environ.get(OTHER_HOSTS, "1" if sys.platform == "linux" else "0").lower() in ("1", "true")


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
