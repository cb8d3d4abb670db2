"""Starting the HTTP server beside the engine, and ending both."""

import contextlib
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

import uvicorn

from jaxmodel.support import progress
from torch_bridge.server.app import make_app
from torch_bridge.server.orders import Service
from torch_bridge.server.worker import Worker

_LAST_SECONDS = 2  # For the errors to reach the clients. One that stalls is not waited for.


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
        # It logs nothing, because a URL or a malformed request can hold a prompt or a key.
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="critical",
            access_log=False,
            server_header=False,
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
            end = time.monotonic() + _LAST_SECONDS
            self._worker.give_up(lambda: thread.is_alive() and time.monotonic() < end)
            raise

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Accept no more requests. A second Ctrl-C gives up those that run.

        A second SIGTERM does not, since systemd signals every rank and torchrun then does so again.
        """
        if not self._http.should_exit:
            self._http.should_exit = True
            progress.say("finishing the requests that were accepted; Ctrl-C gives them up")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


@contextlib.contextmanager
def on_signals(action: Callable[[int], None]) -> Iterator[None]:
    """SIGTERM and Ctrl-C call this, and do not end the process."""
    numbers = signal.SIGTERM, signal.SIGINT
    before = [signal.signal(number, lambda got, _: action(got)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
