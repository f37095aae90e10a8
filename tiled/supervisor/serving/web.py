"""/metrics, /healthz and /readyz. Each request has a thread, so a slow one blocks nothing."""

import asyncio
import errno
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Final

from tiled.errors import InUse, ResourceError
from tiled.supervisor.resources.limits import most_scrapers
from tiled.supervisor.serving.metrics import Status, render

log = logging.getLogger("tiled")

TEXT: Final = "text/plain; version=0.0.4; charset=utf-8"


class _Handler(BaseHTTPRequestHandler):
    server: "Web"
    timeout = 10
    wbufsize = -1

    def do_GET(self) -> None:
        path, code = self.path.partition("?")[0], HTTPStatus.OK
        if path == "/metrics":
            body = render(self.server.read_status())
        elif path in ("/healthz", "/readyz"):
            fine = self.server.is_healthy() if path == "/healthz" else self.server.is_ready()
            code, body = (code, b"ok\n") if fine else (HTTPStatus.SERVICE_UNAVAILABLE, b"not now\n")
        else:
            code, body = HTTPStatus.NOT_FOUND, b"There are /metrics, /healthz and /readyz.\n"
        self.send_response(code)
        self.send_header("Content-Type", TEXT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Web(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 128

    def __init__(
        self,
        listen: str,
        status: Callable[[], Coroutine[None, None, Status]],
        is_healthy: Callable[[], bool],
        is_ready: Callable[[], bool],
    ) -> None:
        self._loop, self._status = asyncio.get_running_loop(), status
        self.is_healthy, self.is_ready = is_healthy, is_ready
        self._open: dict[socket.socket, None] = {}  # the oldest first
        self._lock = threading.Lock()
        host, _, port = listen.rpartition(":")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host.strip("[]"), int(port)), _Handler)
        except (OSError, UnicodeError, TypeError) as error:
            in_use = getattr(error, "errno", None) == errno.EADDRINUSE
            raise (InUse if in_use else ResourceError)(
                f"cannot serve metrics on {listen}: {getattr(error, 'strerror', error)}. "
                "Change listen in [metrics], or set it to false."
            ) from error
        self.socket.setblocking(False)
        self.listen = f"{host}:{self.server_address[1]}"

    def start(self) -> None:
        self._loop.add_reader(self.socket, self.handle_request)

    def read_status(self) -> Status:
        return asyncio.run_coroutine_threadsafe(self._status(), self._loop).result(_Handler.timeout)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """With too many open, the oldest goes: scrapers that hang must not keep out the rest."""
        with self._lock:
            self._open[request] = None
            if len(self._open) > most_scrapers():
                oldest = next(iter(self._open))
                del self._open[oldest]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        return True

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._open.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a scraper that went away is no news
            log.exception("a request for metrics failed")

    def close(self) -> None:
        self._loop.remove_reader(self.socket)
        self.server_close()
