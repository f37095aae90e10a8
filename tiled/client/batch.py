"""Many packets at once, with no Python object for each."""

import functools
import operator
from typing import Any, Final, Literal, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tiled.abi import layout
from tiled.abi.session import AddressRecord, Packet
from tiled.client.address import Address
from tiled.client.calls import Builtins
from tiled.client.frames import Frames
from tiled.errors import ShortPacket, StaleBatch
from tiled.jit.layout import offset_of
from tiled.words import counted

HARDWARE_TIME: Final = layout.HARDWARE_TIME
KERNEL_PATH: Final = layout.KERNEL_PATH
AFTER_LOSS: Final = layout.AFTER_LOSS
PUBLIC_FLAGS: Final = HARDWARE_TIME | KERNEL_PATH | AFTER_LOSS

PACKET: Final = np.dtype(Packet)
_PACKET_SIZE: Final = Packet.SIZE
ADDRESS_RECORD: Final = np.dtype(
    {
        "names": ["ip", "ipv4", "scope", "port"],
        "formats": ["16u1", "u4", "u4", "u2"],
        "offsets": [offset_of(AddressRecord, field) for field in ("high", "ipv4", "scope", "port")],
        "itemsize": AddressRecord.SIZE,
    }
)


Short = Literal["raise", "zero"]


def stale_batch() -> StaleBatch:
    return StaleBatch(
        "this batch's packets were released by a later receive, or by close. "
        "Copy what you need first, with payloads() or records()."
    )


def _first_items(out: NDArray[Any], dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    if not isinstance(out, np.ndarray) or out.dtype != dtype.base or out.shape[1:] != dtype.shape:
        raise TypeError(f"out must be an array of {dtype}")
    flags = out.flags
    if not (out.ndim and len(out) >= count and flags.c_contiguous and flags.writeable):
        raise ValueError(
            f"out must be writable and contiguous, with at least {counted(count, 'item')}"
        )
    return out[:count]


def _check_offset(offset: int, short: Short) -> None:
    if short not in ("raise", "zero") or not 0 <= operator.index(offset) <= 0xFFFF:
        raise ValueError('short must be "raise" or "zero", and offset from 0 to 65535')


def _too_short(packets: bytes, index: int, end: int) -> ShortPacket:
    length = np.frombuffer(packets, PACKET)["length"][index]
    return ShortPacket(
        f"packet {index} has {counted(length, 'byte')}, and this record ends at byte {end}. "
        'Pass short="zero", and look at `lengths`.'
    )


def _plain_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    made = np.dtype(dtype)
    if made.hasobject or not made.itemsize:
        raise TypeError(f"{made} has no fixed layout in bytes. Use numbers or sized strings.")
    return made


_named_dtype = functools.lru_cache(64)(_plain_dtype)


def copy_records(
    calls: Builtins,
    packets: bytes,
    origin: int,
    dtype: DTypeLike,
    offset: int,
    out: NDArray[Any] | None,
    short: Short,
) -> NDArray[Any]:
    dtype = _named_dtype(dtype) if type(dtype) is str else _plain_dtype(dtype)
    if type(offset) is not int or offset or short != "raise":
        _check_offset(offset := operator.index(offset), short)
    count, size = len(packets) // _PACKET_SIZE, dtype.itemsize
    out = np.empty(count, dtype) if out is None else _first_items(out, dtype, count)
    if (first_short := calls.records(packets, origin, out, size, offset)) >= 0 and short == "raise":
        raise _too_short(packets, first_short, offset + size)
    return out


class Batch:
    """What one `recv_batch` found. Its packets are valid until the channel's next receive.

    Arrays and bytes that you get from it are yours to keep; `view`, `frame` and `pool` are not.
    """

    __slots__ = ("_calls", "_frames", "_generation", "_packets")

    def __init__(self, packets: bytes, frames: Frames, generation: int, calls: Builtins) -> None:
        self._packets, self._frames = packets, frames
        self._generation, self._calls = generation, calls

    def __len__(self) -> int:
        return len(self._packets) // _PACKET_SIZE

    def __getitem__(self, which: Any) -> "Batch":
        """Some of its packets, by a slice, a mask or an array of indexes."""
        some = np.frombuffer(self._packets, f"V{_PACKET_SIZE}")[which]
        if np.ndim(some) != 1:
            raise TypeError("give a slice, a mask or an array. For one packet, use view(index).")
        return Batch(some.tobytes(), self._frames, self._generation, self._calls)

    def __repr__(self) -> str:
        return f"<tiled.Batch of {counted(len(self), 'packet')}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a batch cannot be copied or pickled. Keep its payloads() or records().")

    def _place(self) -> tuple[bytes, int]:
        """The first arguments of a built-in that reads packets."""
        if self._generation != self._calls.session.generation and self._packets:
            raise stale_batch()
        return self._packets, self._frames.origin

    def _field(self, name: str) -> NDArray[Any]:
        return np.frombuffer(self._packets, PACKET)[name]

    def _index(self, index: int) -> int:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            packets = counted(len(self), "packet")
            raise IndexError(f"the batch has {packets}, and none with index {index}")
        return index % len(self)

    def _packet(self, index: int) -> Packet:
        return Packet.from_buffer_copy(self._place()[0], self._index(index) * Packet.SIZE)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Of the payloads."""
        return self._field("length").astype(np.int64)

    @property
    def timestamps(self) -> NDArray[np.int64]:
        """Nanoseconds since the epoch: the card's with HARDWARE_TIME, else the tile's."""
        return self._field("timestamp").copy()

    @property
    def flags(self) -> NDArray[np.uint8]:
        """HARDWARE_TIME, KERNEL_PATH and AFTER_LOSS, or-ed."""
        flags: NDArray[np.uint8] = self._field("flags") & np.uint8(PUBLIC_FLAGS)
        return flags

    @property
    def tos(self) -> NDArray[np.uint8]:
        """IPv4's TOS byte or IPv6's traffic class: the DSCP, above two bits of ECN."""
        return np.frombuffer(bytearray(self._calls.tos_bytes(*self._place())), np.uint8)

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Payload `i` starts at `pool[offsets[i]]`."""
        return self._field("offset").copy()

    @property
    def pool(self) -> NDArray[np.uint8]:
        """The read-only memory that the packets lie in."""
        self._place()
        pool: NDArray[np.uint8] = self._frames.pool
        return pool

    @property
    def sources(self) -> NDArray[np.void]:
        """The senders, as records of `ip` (16 bytes), `ipv4` (a number, or 0), `scope`, `port`."""
        return np.frombuffer(
            bytearray(self._calls.address_records(*self._place(), 0)), ADDRESS_RECORD
        )

    @property
    def destinations(self) -> NDArray[np.void]:
        """Where the packets came to, in the form of `sources`."""
        return np.frombuffer(
            bytearray(self._calls.address_records(*self._place(), 1)), ADDRESS_RECORD
        )

    def payloads(self) -> list[bytes]:
        found: list[bytes] = self._calls.payloads(*self._place())
        return found

    def view(self, index: int) -> memoryview:
        """One payload, not copied."""
        packet = self._packet(index)
        return self._frames.pool[packet.offset : packet.offset + packet.length].data

    def frame(self, index: int) -> memoryview:
        """One packet from its Ethernet header on, not copied."""
        packet = self._packet(index)
        return self._frames.pool[
            packet.offset - packet.frame_back : packet.offset + packet.length
        ].data

    def source(self, index: int) -> Address:
        found: Address = self._calls.address_of_packet(*self._place(), self._index(index))
        return found

    def records(
        self,
        dtype: DTypeLike,
        offset: int = 0,
        out: NDArray[Any] | None = None,
        short: Short = "raise",
    ) -> NDArray[Any]:
        """A copy of each payload's bytes from `offset` on, as one item of `dtype`.

        With `out`, they go to its first items. A packet that ends too soon raises ShortPacket,
        or with `short="zero"` is filled up with zeros.
        """
        packets, origin = self._place()
        return copy_records(self._calls, packets, origin, dtype, offset, out, short)

    def scatter(
        self, out: NDArray[Any], rows: Any, offset: int = 0, short: Short = "raise"
    ) -> None:
        """Copy payload `i`, from `offset` on, to `out[rows[i]]`. A negative row skips it.

        A row takes as many bytes as it has. `short` is as for `records`.
        """
        _check_offset(offset, short)
        if not isinstance(out, np.ndarray) or out.dtype.hasobject:
            raise TypeError("out must be an array of numbers or records")
        if not (out.ndim and out.flags.c_contiguous and out.flags.writeable):
            raise ValueError("out must be writable and contiguous")
        numbers = np.asarray(rows)
        if numbers.shape != (len(self),) or (len(self) and numbers.dtype.kind not in "iu"):
            raise ValueError(f"rows must have a whole number for each packet: {len(self)} in all")
        numbers = numbers.copy()  # which nobody changes after the check
        if len(self) and numbers.max() >= len(out):
            has = counted(len(out), "row")
            raise IndexError(f"out has {has}, and none with index {numbers.max()}")
        size, packed = out.nbytes // max(len(out), 1), numbers.astype(np.int64).tobytes()
        first_short = self._calls.scatter(*self._place(), out, size, int(offset), packed)
        if first_short >= 0 and short == "raise":
            raise _too_short(self._packets, first_short, offset + size)


def place_of(batch: Batch) -> tuple[bytes, int]:
    """For a library: the batch's `Packet`s, and the address that their offsets count from."""
    return batch._place()
