"""A private daemon, in a child process that ends with this one."""

import os
import subprocess
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, Self

import msgspec
from msgspec.structs import replace

from tiled.abi import protocol
from tiled.abi.protocol import Refused
from tiled.children import command_for
from tiled.client import control
from tiled.client.channel import Channel, attach, bind
from tiled.config import from_dict
from tiled.config.reader import read_toml
from tiled.config.schema import MetricsConfig
from tiled.errors import ResourceError
from tiled.handlers.compiling import name_for_compiler
from tiled.handlers.declaration import Handler

STOP_SECONDS: Final = 20.0
_SYSTEMDS: Final = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "LISTEN_FDS")  # meant for its parent

_live: "weakref.WeakSet[Embedded]" = weakref.WeakSet()


def _stop(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.communicate(timeout=STOP_SECONDS)  # closes its input, which is its signal
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _with_handlers_named(content: Any) -> Any:
    """A dict may have a function under `@tiled.handler` where a file has its name."""
    if isinstance(content, Handler):
        return name_for_compiler(content)
    if isinstance(content, list | tuple) and all(isinstance(each, Mapping) for each in content):
        return [_with_handlers_named(each) for each in content]
    if isinstance(content, Mapping):
        keys = content.keys() & {"channel", "handler"}
        return {**content, **{key: _with_handlers_named(content[key]) for key in keys}}
    return content


class Embedded:
    """What `embedded` returns."""

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any] | None) -> None:
        if isinstance(config, str | os.PathLike):
            content, origin = read_toml(config), os.fspath(config)
        else:
            content, origin = {} if config is None else config, "config"  # type: ignore[assignment]
        parsed = from_dict(_with_handlers_named(content), origin)
        if "metrics" not in content:
            parsed = replace(parsed, metrics=MetricsConfig(listen=False))
        given = parsed.daemon.run_dir
        self.run_dir = Path(os.path.abspath(given or tempfile.mkdtemp(prefix="tiled-")))
        parsed = replace(parsed, daemon=replace(parsed.daemon, run_dir=str(self.run_dir)))

        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._process = process = subprocess.Popen(
            command_for("tiled.supervisor.private"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={key: value for key, value in os.environ.items() if key not in _SYSTEMDS},
            start_new_session=True,  # Ctrl-C is for the program, which may still want to send
        )
        self._stop = weakref.finalize(self, _stop, process)
        _live.add(self)
        try:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(msgspec.json.encode((parsed, not given)) + b"\n")
                process.stdin.flush()
            if not (line := process.stdout.readline()):
                raise ResourceError(
                    f"the daemon ended as it started, with status {process.wait()}."
                )
            if isinstance(answer := protocol.decode(line, protocol.Reply), Refused):
                raise answer.exception()
        except BaseException:
            self._stop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        for channel in list(self._channels):
            channel.__exit__(kind, error, traceback)
        self._stop()

    def _keep(self, channel: Channel) -> Channel:
        self._channels.add(channel)
        channel._daemon = self  # so that it runs for as long as one of its channels is in use
        return channel

    def attach(self, channel: str, **options: Any) -> Channel:
        """As `tiled.attach`. Nobody restarts this daemon, so `reconnect` is 0 by default."""
        return self._keep(attach(channel, run_dir=self.run_dir, **{"reconnect": 0, **options}))

    def bind(self, port: Any = 0, **options: Any) -> Channel:
        """As `tiled.bind`."""
        return self._keep(bind(port, run_dir=self.run_dir, **{"reconnect": 0, **options}))

    def status(self) -> dict[str, Any]:
        """What `tiled status --json` prints."""
        return control.report(self.run_dir, protocol.Status())

    def close(self) -> None:
        """Close its channels, stop it, and remove its memory."""
        self.__exit__(None, None, None)


def _disown_all() -> None:
    """The child of a fork must neither stop the daemon nor keep it alive."""
    for daemon in _live:
        if daemon._stop.detach() and daemon._process.stdin:
            daemon._process.stdin.close()


os.register_at_fork(after_in_child=_disown_all)


def embedded(config: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> Embedded:
    """Start a private daemon, from a config file or a dict of the same shape."""
    return Embedded(config)
