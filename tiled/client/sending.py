"""Turns the arguments of `send_batch` and `reply` into calls of the built-ins."""

import errno
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from tiled.abi.formats import V4_PREFIX
from tiled.abi.layout import SEND_HAS_TOS, SEND_TOS_SHIFT
from tiled.client.address import Headers
from tiled.client.batch import ADDRESS_RECORD, Batch, place_of
from tiled.client.calls import Builtins
from tiled.errors import BadAddress, PayloadTooLarge
from tiled.words import counted

_HEADER: Final = np.dtype(
    [("ip", "16u1"), ("source", "16u1"), ("port", "u2"), ("source_port", "u2"), ("scope", "u4")]
)


def too_large(message: str) -> PayloadTooLarge:
    error = PayloadTooLarge(message)
    error.errno = errno.EMSGSIZE  # set afterwards, or it would show in the message
    return error


Heads = tuple[int, int, int]  # what goes in front of each payload: address, width and step
NO_HEADS: Final = (0, 0, 0)


@dataclass
class Payloads:
    count: int
    longest: int
    send: Callable[..., int]  # takes headers, the first to send and `Heads`; returns the next


def _rows(calls: Builtins, array: np.ndarray[Any, Any], lengths: Any) -> Payloads:
    if array.dtype.hasobject:
        raise TypeError("an array of objects has no bytes to send. Pass a list of buffers.")
    rows = np.ascontiguousarray(array)
    count = len(rows)
    width = rows.nbytes // max(count, 1)
    longest, packed = width, b""
    if lengths is not None and count:
        sizes = np.asarray(lengths)
        if sizes.shape != (count,) or sizes.dtype.kind not in "iu":
            raise ValueError(f"lengths must have a whole number for each row: {count} in all")
        sizes = sizes.astype(np.int64)  # a copy, which nobody changes after the check
        longest, packed = int(sizes.max()), sizes.tobytes()
        if sizes.min() < 0 or longest > width:
            raise ValueError(f"lengths must be from 0 to {width}, the bytes in a row")

    def send(headers: bytes, first: int, heads: Heads) -> int:
        sent: int = calls.send_rows(headers, first, rows.ctypes.data, count, width, packed, *heads)
        return sent

    return Payloads(count, longest, send)


def packets_of(calls: Builtins, batch: Batch, longest: int) -> Payloads:
    return Payloads(
        len(batch),
        longest,
        lambda headers, first, heads: calls.send_packets(headers, first, *place_of(batch), *heads),
    )


def heads_of(heads: Any, count: int) -> tuple[Heads, object]:
    """Also returns what holds their bytes."""
    if isinstance(heads, bytes | bytearray | memoryview):
        one = np.frombuffer(bytes(heads), np.uint8)
        return (one.ctypes.data, len(one), 0), one
    rows = np.ascontiguousarray(heads) if isinstance(heads, np.ndarray) else None
    if rows is None or rows.dtype.hasobject:
        raise TypeError("headers must be an array with an item or a row for each payload, or bytes")
    if len(rows) != count:
        raise ValueError(f"got {counted(len(rows), 'header')} for {counted(count, 'payload')}")
    width = rows.nbytes // max(count, 1)
    return (rows.ctypes.data, width, width), rows


def payloads_of(calls: Builtins, payloads: Iterable[Any] | Batch, lengths: Any) -> Payloads:
    if isinstance(payloads, np.ndarray) and (payloads.ndim > 1 or payloads.dtype.kind == "V"):
        return _rows(calls, payloads, lengths)
    if isinstance(payloads, bytes | bytearray | memoryview | str | np.ndarray):
        raise TypeError("payloads must be a list of buffers, a 2-D array or an array of records")
    if lengths is not None:
        raise TypeError("lengths goes with an array. In a list, each buffer has its own length.")
    if isinstance(payloads, Batch):
        return packets_of(calls, payloads, int(payloads.lengths.max(initial=0)))
    items = tuple(payloads)
    return Payloads(
        len(items),
        calls.longest(items),
        lambda headers, first, heads: calls.send_items(headers, first, items, *heads),
    )


def with_tos(headers: bytes, tos: Any, count: int) -> bytes:
    """`tos` is one byte's value, or one for each of `count` datagrams; None for the channel's."""
    if tos is None:
        return headers
    if type(tos) is int and len(headers) == _HEADER.itemsize and 0 <= tos <= 0xFF:
        scope = int.from_bytes(headers[-4:], "little")
        if not scope >> SEND_TOS_SHIFT:
            return headers[:-4] + (SEND_HAS_TOS | tos << SEND_TOS_SHIFT | scope).to_bytes(
                4, "little"
            )
    values, made = np.asarray(tos), np.frombuffer(headers, _HEADER)
    is_whole = values.dtype.kind in "iu" or not values.size
    if values.shape not in ((), (count,)) or not is_whole or ((values < 0) | (values > 0xFF)).any():
        raise ValueError(f"tos must be a whole number from 0 to 255, or {count} of them")
    if (made["scope"] >> SEND_TOS_SHIFT).any():
        raise BadAddress(f"tos needs an interface whose index is below {1 << SEND_TOS_SHIFT}.")
    made = np.broadcast_to(made, np.broadcast_shapes(made.shape, values.shape)).copy()
    made["scope"] |= np.uint32(SEND_HAS_TOS) | values.astype(np.uint32) << np.uint32(SEND_TOS_SHIFT)
    return made.tobytes()


def _are_ipv4(addresses: np.ndarray[Any, Any]) -> Any:
    return (addresses["ip"][:, :12] == np.frombuffer(V4_PREFIX, np.uint8)).all(axis=1)


def are_complete(addresses: np.ndarray[Any, Any]) -> Any:
    """A mask of the address records that have both a host and a port."""
    ip = addresses["ip"]
    has_host = ip[:, 12:].any(axis=1) | (~_are_ipv4(addresses) & ip.any(axis=1))
    return has_host & (addresses["port"] != 0)


def headers_of(headers: Headers, address: Any, source: Any, count: int) -> bytes:
    """One header, or `count` of them."""
    if isinstance(address, np.ndarray) and address.dtype == ADDRESS_RECORD and address.ndim == 1:
        is_four = _are_ipv4(address)
        if not are_complete(address).all():
            raise BadAddress("an address in the array has no `ip`, or port 0")
        for one in (*address["ip"][is_four][:1], *address["ip"][~is_four][:1]):
            headers.get((socket.inet_ntop(socket.AF_INET6, one.tobytes()), 1), source)  # reachable?
        made, each = np.zeros(len(address), _HEADER), address
        for field in "ip", "port", "scope":
            made[field] = address[field]
        if source is not None:
            host, made["source_port"], _ = headers.parse_source(source)
            made["source"] = np.frombuffer(host, np.uint8)
        packed = made.tobytes()
    elif isinstance(address, list | tuple) and (
        not address or isinstance(address[0], list | tuple)
    ):
        packed, each = b"".join([headers.get(one, source) for one in address]), address  # type: ignore[assignment]
    else:
        return headers.get(address, source)
    if len(each) != count:
        raise BadAddress(
            f"got {counted(len(each), 'address', 'addresses')} for {counted(count, 'payload')}. "
            "Give one, or one each."
        )
    return packed
