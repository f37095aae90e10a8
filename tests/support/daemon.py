"""A real `tiled run`, and its books."""

import json
import os
import signal
import socket
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tiled
from tests.support.waiting import SLOWNESS, wait_until
from tiled.abi.protocol import Status
from tiled.client import control
from tiled.client.channel import RECONNECT
from tiled.shm.segment import Store
from tiled.supervisor.resources.run_dir import clean

PORT = 9000
TILED = (sys.executable, "-m", "tiled")
PATIENT = {"reconnect": RECONNECT * SLOWNESS}


def _toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def to_toml(config):
    return "".join(f"{key} = {_toml(value)}\n" for key, value in config.items())


@dataclass
class Books:
    """Summed over the tiles. Counters leave out what is zero."""

    received: int
    published: int
    handled: int
    accepted: int
    sent: int
    rx_packets: Counter
    tx_packets: Counter
    rx_dropped: Counter
    tx_dropped: Counter
    kernel_path_reasons: Counter
    upstream_dropped: Counter

    @classmethod
    def of(cls, status):
        def total(rows, key):
            return sum((Counter(row[key]) for row in rows), Counter())

        tiles = status["tiles"]
        numbers = "received", "published", "handled", "accepted", "sent"
        counters = "rx_packets", "tx_packets", "rx_dropped", "tx_dropped", "kernel_path_reasons"
        return cls(
            *(sum(tile[key] for tile in tiles) for key in numbers),
            *(total(tiles, key) for key in counters),
            total(status["interfaces"], "upstream_dropped"),
        )


def imbalance(tile):
    """What is wrong with one tile's books; nothing if they balance."""
    chunks = tile["chunks"]
    sums = {
        "received": tile["received"]
        - tile["published"]
        - tile["handled"]
        - sum(tile["rx_dropped"].values()),
        "accepted": tile["accepted"] - tile["sent"] - sum(tile["tx_dropped"].values()),
        "chunks": chunks["total"] - chunks["card"] - chunks["slots"] - chunks["free"],
        "misplaced": chunks["misplaced"],
    }
    return {name: difference for name, difference in sums.items() if difference}


class Daemon:
    """`config` is a dict. Change it, and `write_config`, before a reload or a restart."""

    def __init__(self, folder, host, config, environment=None):
        self.host, self.config = host, config
        self.run_dir, self.file, self.log_file = (
            folder / "run",
            folder / "tiled.toml",
            folder / "log",
        )
        self.environment = {**os.environ, **(environment or {}), "TILED_RUN_DIR": str(self.run_dir)}
        self.process = None
        self.write_config()

    def write_config(self):
        self.file.write_text(to_toml(self.config))

    @property
    def log(self):
        return self.log_file.read_text()

    def launch(self):
        with open(self.log_file, "a") as log:
            self._log_start = log.tell()
            command = *TILED, "run", "-c", self.file
            self.process = self.host.popen(*command, env=self.environment, stderr=log)

    def start(self):
        self.launch()

        def is_ready():
            assert self.process.poll() is None, self.log
            return b"ready:" in self.log_file.read_bytes()[self._log_start :]

        wait_until(is_ready, timeout=240, what=lambda: self.log)  # it may have to compile
        return self

    def stop(self, how=signal.SIGTERM):
        """Returns its exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def command(self, *arguments, check=True, **options):
        """Run `tiled ARGUMENTS...` against this daemon."""
        return self.host.run(*TILED, *arguments, env=self.environment, check=check, **options)

    def attach(self, channel="test", **options):
        return tiled.attach(channel, run_dir=self.run_dir, **PATIENT | options)

    def bind(self, port=0, **keys):
        return tiled.bind(port, run_dir=self.run_dir, **PATIENT | keys)

    def status(self, audit=False):
        return control.report(self.run_dir, Status(audit))

    def worker_pid(self, interface=0):
        return self.status()["interfaces"][interface]["worker_pid"]

    def consumers(self, channel=0):
        return self.status()["channels"][channel]["consumers"]

    def segments(self):
        return Store(self.run_dir).paths()

    def books(self):
        return Books.of(self.status())

    def settled_books(self):
        """The sums hold between batches, so this waits for them, and fails if they never do."""
        seen = []

        def balance():
            seen[:] = [self.status(audit=True)]
            return not any(map(imbalance, seen[0]["tiles"]))

        wait_until(balance, what=lambda: [imbalance(tile) for tile in seen[0]["tiles"]])
        return Books.of(seen[0])

    def scrape(self, path="/metrics"):
        """The HTTP status and the body. The config needs a `metrics.listen`."""
        port = int(self.status()["metrics"].rpartition(":")[2])
        with self.host.socket(kind=socket.SOCK_STREAM) as web:
            web.connect(("127.0.0.1", port))
            web.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = web.makefile("rb").read().decode().partition("\r\n\r\n")
        return int(head.split()[1]), body


@contextmanager
def prepared(where, channels=None, *, daemon=None, metrics=False, interfaces=None, **channel):
    """A daemon that has not been started, on a rig or on a bare `Namespace`.

    With no `channels`, it has one named "test" on PORT, with the keys in `channel`.
    """
    on_rig = hasattr(where, "host")
    if interfaces is None:
        interfaces = [{"name": where.interface, **where.settings}] if on_rig else []
    config = {
        "daemon": daemon or {},
        "metrics": {"listen": "127.0.0.1:0" if metrics else False},
        "interface": interfaces,
        "channel": [{"name": "test", "ports": [PORT], **channel}] if channels is None else channels,
    }
    with tempfile.TemporaryDirectory(prefix="tiled-test-") as folder:
        os.chmod(folder, 0o755)  # for consumers of other users
        host, environment = (where.host, where.environment) if on_rig else (where, {})
        made = Daemon(Path(folder), host, config, environment)
        try:
            yield made
        except BaseException:
            print(made.log if made.log_file.exists() else "", file=sys.stderr)
            raise
        finally:
            if made.process and made.process.poll() is None:
                made.stop()
            clean(made.run_dir)


@contextmanager
def running(where, channels=None, **options):
    """A started daemon. At the end, its books must balance and it must stop cleanly."""
    with prepared(where, channels, **options) as daemon:
        yield daemon.start()
        if daemon.process.poll() is None:
            daemon.settled_books()
            assert daemon.stop() == 0
        assert "Traceback" not in daemon.log
