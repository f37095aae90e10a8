"""Log lines that users' text cannot forge, that a flood cannot multiply, and that never wait."""

import logging
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from tiled.words import counted

BURST: Final = 20  # messages of one wording in each window
WINDOW_SECONDS: Final = 10.0
MAX_WORDINGS: Final = 1024
STANDARD_ERROR: Final = 2

_PRIORITIES: Final = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4))
_INFO_PRIORITY, _DEBUG_PRIORITY = 6, 7


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@dataclass
class _Window:
    ends: float
    last: logging.LogRecord
    count: int = 0


class LineHandler(logging.Handler):
    """Messages count as repeats when their wording is the same, whatever their arguments."""

    def __init__(self, write: Callable[[str], object], *, journal: bool) -> None:
        super().__init__()
        self._send, self._journal = write, journal
        self._windows: dict[tuple[int, str], _Window] = {}  # oldest first
        time.localtime()  # reads the zone's file, which a worker's sandbox would refuse later

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._end_windows(before=record.created)
            fresh = _Window(record.created + WINDOW_SECONDS, record)
            window = self._windows.setdefault((record.levelno, str(record.msg)), fresh)
            window.count += 1
            window.last = record
            if window.count <= BURST or record.levelno == logging.DEBUG:
                self._write(record, record.getMessage(), self._details(record))
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._end_windows(before=float("inf"))
        super().close()

    def _end_windows(self, before: float) -> None:
        for key, window in list(self._windows.items()):
            stepped_back = window.ends - before > WINDOW_SECONDS + 1  # the clock was set
            if window.ends > before and not stepped_back and len(self._windows) < MAX_WORDINGS:
                break
            del self._windows[key]
            if window.count > BURST and window.last.levelno != logging.DEBUG:
                summary = f"left out {counted(window.count - BURST, 'repeat')}, the last of them: "
                self._write(window.last, summary + window.last.getMessage(), [])

    @staticmethod
    def _details(record: logging.LogRecord) -> list[str]:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        return [*trace.splitlines(), *(record.stack_info or "").splitlines()]

    def _write(self, record: logging.LogRecord, message: str, details: list[str]) -> None:
        if self._journal:  # it adds the time, and reads a syslog priority from each line
            usual = _INFO_PRIORITY if record.levelno >= logging.INFO else _DEBUG_PRIORITY
            priority = next((rank for at, rank in _PRIORITIES if record.levelno >= at), usual)
            first = rest = f"<{priority}>"
        else:
            clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
            first, rest = f"{clock}.{int(record.msecs):03} {record.levelname.lower()}: ", ""
        lines = [first + printable(message), *(f"{rest}  {printable(line)}" for line in details)]
        self._send("\n".join(lines) + "\n")


class _StandardError:
    """What finds no room is dropped and counted: a stuck reader must not stop the daemon."""

    def __init__(self) -> None:
        self._room, self._dropped = select.poll(), 0
        self._room.register(STANDARD_ERROR, select.POLLOUT)

    def write(self, text: str) -> None:
        """Up to PIPE_BUF bytes go in one piece, since processes share the stream."""
        dropped = counted(self._dropped, "message")
        note = f"the log had no room for {dropped}\n" if self._dropped else ""
        data = (note + text).encode(errors="backslashreplace")
        with suppress(OSError):
            while data and self._room.poll(0):
                data = data[os.write(STANDARD_ERROR, data[: select.PIPE_BUF]) :]
        self._dropped = self._dropped + 1 if data else 0


def _fill_standard_descriptors() -> None:
    """If one is closed, the next file that we open takes its number, and gets the log's lines."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= STANDARD_ERROR:
        os.set_inheritable(fd, True)
    os.close(fd)


def _logs_to_journal() -> bool:
    stream = os.fstat(STANDARD_ERROR)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def configure_logging(level: int | str) -> None:
    """Log to standard error: tiled at `level`, and libraries from warnings up."""
    _fill_standard_descriptors()
    handler = LineHandler(_StandardError().write, journal=_logs_to_journal())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tiled").setLevel(level.upper() if isinstance(level, str) else level)
