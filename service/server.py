"""Starts the service, and ends it cleanly."""

import asyncio
import ipaddress
import signal
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import ExitStack

import uvicorn

from featshard.compute.resources import Device, Precision
from featshard.pipelines.extraction.uploads import open_uploads
from featshard.pipelines.paths import PathLike, moved_weights, user_path
from featshard.service.app import create_app
from featshard.service.connections import STALL_SECONDS, Connections
from featshard.service.live_store import LiveStore
from featshard.service.tokens import Tokens
from featshard.service.views import Captions
from featshard.store import FeatshardError

SHUTDOWN_SECONDS = 30
LAST_BYTES_SECONDS = 3


def serve(
    store: PathLike,
    *,
    run: PathLike | None = None,
    uploads: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 8741,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    detector_weights: PathLike | None = None,
    backbone_weights: PathLike | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    announce: Callable[[str], None] = print,
) -> None:
    """Serve until SIGINT or SIGTERM. The arguments are the options of `featshard serve`."""
    live, tokens = LiveStore(store), Tokens.from_environment(with_uploads=uploads is not None)
    certificate, key = (None if path is None else str(user_path(path)) for path in (tls_cert, tls_key))
    _check_tls(certificate, key)
    with ExitStack() as stack:
        listener, captions, accepting = stack.enter_context(_listen(host, port)), None, None
        if run is not None:
            from featshard.pipelines.captioning.loaded import load_captioner

            captions = Captions(load_captioner(run, store=live.now(), device=device, precision=precision))
        if uploads is not None:
            root, moved = user_path(live.location), moved_weights(detector_weights, backbone_weights)
            accepting = stack.enter_context(open_uploads(root, user_path(uploads), moved, device, precision))
        config = uvicorn.Config(
            create_app(live, tokens, accepting, captions),
            ssl_certfile=certificate,
            ssl_keyfile=key,
            access_log=False,  # a client may put a token into a URL by mistake
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_keep_alive=STALL_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        server = _Server(config, listener)
        # uvicorn sends itself the signal again once it has stopped, which would skip the rest of this block.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        address, port = listener.getsockname()[:2]
        for line in tokens.made:
            announce(line)
        if not (certificate or ipaddress.ip_address(address).is_loopback):
            announce("Without --tls-cert, tokens and features cross the network unencrypted.")
        shown = f"[{host}]" if ":" in host else host
        announce(f"Serving {live.location} at {'https' if certificate else 'http'}://{shown}:{port}")
        server.run([])


class _Server(uvicorn.Server):
    """It accepts its connections itself, since uvicorn neither counts nor times out those that say nothing."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener, self._connections = listener, Connections()

    async def main_loop(self) -> None:
        settings = {"config": self.config, "server_state": self.server_state}
        accept = self._connections.accept(self._listener, self.config.ssl, self.lifespan.state, **settings)
        accepting, self._timing = asyncio.create_task(accept), asyncio.create_task(self._connections.time_out())
        await super().main_loop()
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cutting = asyncio.create_task(self._cut_idle_connections())
        await super().shutdown(sockets)
        cutting.cancel()

    async def _cut_idle_connections(self) -> None:
        """Closing a TLS connection waits for the client's answer, which an idle reader never gives."""
        while self.server_state.tasks:
            await asyncio.sleep(0.1)
        await asyncio.sleep(LAST_BYTES_SECONDS)
        self._connections.cut_all()


def _check_tls(certificate: str | None, key: str | None) -> None:
    if key and not certificate:
        raise FeatshardError("--tls-key needs --tls-cert.")
    if certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as error:
            files = " and ".join(filter(None, (certificate, key)))
            raise FeatshardError(f"{files}: not a PEM certificate with its unencrypted key: {error}") from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise FeatshardError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
