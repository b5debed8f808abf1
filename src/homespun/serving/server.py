"""A running server. uvicorn has a thread of its own, so it works beside a notebook's event loop or a training run."""

import atexit
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import uvicorn

from homespun.errors import HomespunError
from homespun.serving import limits
from homespun.serving.address import listen, read_key, url_of
from homespun.serving.app import create_app
from homespun.serving.catalog import Catalog
from homespun.serving.pool import ModelPool, Placement


class Server:
    """What `homespun.serve` returns. It serves until it is closed, its `with` block ends, or the program does.

    The page is at `url`, and `base_url` is for an OpenAI client.
    """

    def __init__(self, listener: socket.socket, pool: ModelPool, api_key: str | None) -> None:
        self.url = url_of(listener)
        self.base_url = f"{self.url}/v1"
        self._pool = pool
        config = uvicorn.Config(
            create_app(pool.catalog, pool, api_key),
            loop="asyncio",
            http=limits.Connection,
            ws="none",
            lifespan="off",
            log_config=None,  # the program's logging is its own
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=round(limits.IDLE_SECONDS),
        )
        self._uvicorn = uvicorn.Server(config)
        self._closed = False
        self._ended = threading.Event()  # Python 3.11 takes a thread for dead once Ctrl-C has interrupted its `join`
        # The socket listens already, so a client that comes before the thread has started just waits.
        threading.Thread(target=self._serve, args=(listener,), name="homespun-server", daemon=True).start()
        atexit.register(self.close)

    @property
    def models(self) -> list[str]:
        """The names that a request can ask for at the moment."""
        return list(self._pool.catalog.models())

    def wait(self) -> None:
        """Block until another thread closes the server. Ctrl-C closes it too, and is then raised."""
        try:
            while not self._ended.wait(timeout=0.5):  # on Windows, Ctrl-C cannot interrupt an endless wait
                pass
            if not self._closed:
                raise HomespunError("The server stopped unexpectedly.")
        finally:
            self.close()

    def close(self) -> None:
        """End the open requests with an error, unload the models and free the port. Closing again does nothing."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            self._pool.close()  # first, so that its errors still reach the clients
        finally:
            self._uvicorn.should_exit = True
        self._ended.wait()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Homespun server at {self.url}{', closed' if self._closed else ''}>"

    def _serve(self, listener: socket.socket) -> None:
        try:
            with listener:
                self._uvicorn.run([listener])
        finally:
            self._ended.set()


def start_server(runs: Sequence[str | Path], host: str, port: int, api_key: str | None, placement: Placement) -> Server:
    """The address is checked first, since loading a model may take minutes."""
    api_key = read_key(api_key)
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(listen(host, port, has_key=api_key is not None))
        catalog = Catalog(runs, placement.trusted)
        pool = ModelPool(catalog, placement)
        on_failure.callback(pool.close)
        if catalog.named and not _awaits_first_checkpoint(catalog, catalog.named[0]):
            pool.load(catalog.named[0])
        server = Server(listener, pool, api_key)
        on_failure.pop_all()
    return server


def _awaits_first_checkpoint(catalog: Catalog, name: str) -> bool:
    """A run that has just started has no model yet, but there is already something to watch."""
    run = catalog.runs().get(name)
    return run is not None and run.is_being_trained() and name not in catalog.models()
