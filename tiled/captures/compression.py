"""Compressed captures. Each library is imported only once a file needs it."""

import importlib
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from tiled.errors import ResourceError

WINDOW_LOG: Final = 27  # 128 MiB, which is also the most that `zstd -d` takes unasked
PIECE: Final = 1 << 16  # of output. What a library has decoded of one is lost if it finds damage.
MAGIC_BYTES: Final = 6
_ZSTD: Final = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


class Damaged(Exception):
    """A compressed stream cannot be read further. The text says why."""


class _Inflater:
    """zlib's decompressor, with the interface that the other libraries share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(16 + zlib.MAX_WBITS)

    def decompress(self, data: bytes, max_length: int) -> bytes:
        return self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._zlib, name)


@dataclass(frozen=True)
class Compression:
    name: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    module: str
    decompressor: Callable[[Any], Any]  # each takes the module
    compress: Callable[[Any, memoryview], bytes]  # into a whole stream, at a level that is quick

    def load(self) -> Any:
        try:
            return importlib.import_module(self.module)
        except ImportError as error:
            package = self.module.removesuffix(".frame")
            is_standard = package not in ("lz4", "backports.zstd")
            cure = "Use a Python that has it" if is_standard else f"Run `pip install {package}`"
            raise ResourceError(f"{self.name} needs the module {self.module}. {cure}.") from error


def _zstd_decompressor(zstd: Any) -> Any:
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: WINDOW_LOG})


def _zstd_compress(zstd: Any, data: memoryview) -> Any:
    keys = zstd.CompressionParameter
    return zstd.compress(data, options={keys.compression_level: 1, keys.checksum_flag: 1})


COMPRESSIONS: Final = (
    Compression(
        "zstd",
        (".zst", ".zstd"),
        (b"\x28\xb5\x2f\xfd", *(bytes([0x50 + n]) + b"\x2a\x4d\x18" for n in range(16))),
        _ZSTD,
        _zstd_decompressor,
        _zstd_compress,
    ),
    Compression(
        "lz4",
        (".lz4",),
        (b"\x04\x22\x4d\x18",),
        "lz4.frame",
        lambda lz4: lz4.LZ4FrameDecompressor(),
        lambda lz4, data: lz4.compress(data, content_checksum=True),
    ),
    Compression(
        "gzip",
        (".gz",),
        (b"\x1f\x8b",),
        "gzip",
        lambda _: _Inflater(),
        lambda gzip, data: gzip.compress(data, 1),
    ),
    Compression(
        "xz",
        (".xz",),
        (b"\xfd7zXZ\0",),
        "lzma",
        lambda lzma: lzma.LZMADecompressor(memlimit=(1 << WINDOW_LOG) + (1 << 20)),
        lambda lzma, data: lzma.compress(data, preset=0),
    ),
    Compression(
        "bzip2",
        (".bz2",),
        (b"BZh",),
        "bz2",
        lambda bz2: bz2.BZ2Decompressor(),
        lambda bz2, data: bz2.compress(data, 1),
    ),
)


def by_magic(start: bytes) -> Compression | None:
    return next((each for each in COMPRESSIONS if start.startswith(each.magic)), None)


def by_name(name: str) -> Compression | None:
    return next((each for each in COMPRESSIONS if name.lower().endswith(each.suffixes)), None)


class Decompressed:
    """Reads one compressed stream after another. `read` gives what has come, or nothing at the end.

    The libraries' own file classes take damage between two streams for the end.
    """

    def __init__(self, kind: Compression, read: Callable[[], bytes], start: bytes) -> None:
        self._kind, self._module, self._read, self._input = kind, kind.load(), read, start
        self._stream: Any = None
        self.wants_input = False
        self._damage: Damaged | None = None

    def _decode(self, limit: int) -> bytes:
        """Some output for the input at hand; none once that is used up."""
        while self._stream or (rest := self._input.lstrip(b"\0")):  # streams may be padded
            if not self._stream:
                self._stream, self._input = self._kind.decompressor(self._module), rest
            given, self._input = self._input, b""
            try:
                output: bytes = self._stream.decompress(given, min(limit, PIECE))
            except Exception as error:  # each library has its own, down to a plain RuntimeError
                raise self._explained(error) from error
            if self._stream.eof:
                self._stream, self._input = None, self._stream.unused_data or b""
            if output or self._stream:
                return output
        return b""

    def _explained(self, error: Exception) -> Damaged:
        name = self._kind.name
        if "memory" in str(error).lower():
            return Damaged(
                f"its {name} stream needs a window of more than {1 << WINDOW_LOG >> 20} MiB. "
                f"If you trust it, unpack it with {name} itself, into a pipe"
            )
        return Damaged(f"its {name} stream is damaged ({error})")

    def readinto(self, room: memoryview) -> int:
        """Asks for input only while it has nothing to give."""
        filled = 0
        while filled < len(room) and not self._damage:
            try:
                output = self._decode(len(room) - filled)
            except Damaged as damage:
                self._damage = damage
                break
            room[filled : filled + len(output)] = output
            filled += len(output)
            self.wants_input = not output
            if not output:
                if filled:
                    break
                self._input = self._read()
                if not self._input:
                    if self._stream:
                        self._damage = Damaged(f"its {self._kind.name} stream is cut short")
                    break
        if self._damage and not filled:
            raise self._damage
        return filled
