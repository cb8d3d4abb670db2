"""Starting the HTTP server beside the engine, and ending both."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator

import uvicorn

from jaxmodel.support import progress
from torch_bridge.server.app import make_app
from torch_bridge.server.orders import Service
from torch_bridge.server.worker import Worker


class Server:
    """HTTP in a thread of its own, since the device belongs to the thread that loaded the model."""

    def __init__(
        self,
        service: Service,
        worker: Worker,
        listener: socket.socket,
        *,
        key: str | None,
        host: str,
    ) -> None:
        app = make_app(service, worker, key=key, host=host)
        # No access log, because a URL can hold a prompt or a key.
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="error", access_log=False, server_header=False
        )
        self._http, self._worker, self._listener = uvicorn.Server(config), worker, listener

    def run(self) -> None:
        """Serve until `stop`, and then until every request that was accepted is answered."""
        thread = threading.Thread(target=self._http.run, args=([self._listener],), daemon=True)
        thread.start()
        try:
            self._worker.lead(thread.is_alive)
        except BaseException:
            self._http.should_exit = True
            self._worker.give_up(thread.is_alive)
            raise

    def stop(self) -> None:
        """Accept no more requests. A second call gives up those that run."""
        if self._http.should_exit:
            raise KeyboardInterrupt
        self._http.should_exit = True
        progress.say("finishing the requests that were accepted; a second signal gives them up")


@contextlib.contextmanager
def on_signals(action: Callable[[], None]) -> Iterator[None]:
    """SIGTERM and Ctrl-C call this, and do not end the process."""
    numbers = signal.SIGTERM, signal.SIGINT
    before = [signal.signal(number, lambda *_: action()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
