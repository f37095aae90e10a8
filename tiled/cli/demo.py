"""tiled demo"""

import logging
import multiprocessing
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Annotated, Final

import numpy as np
from cyclopts import Parameter, validators

import tiled
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT
from tiled.providers.socket.ports import free_port

BURST: Final = 64  # datagrams in one system call
WINDOW: Final = 2048  # sent and not yet read, at most
QUOTE: Final = np.dtype([("number", "<u8"), ("rest", "V56")])


def _send(port: int, credits: Connection) -> None:
    """An ordinary UDP socket. It sends numbered datagrams up to each limit that it is told."""
    quotes, sent = np.zeros(BURST, QUOTE), 0
    with (
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender,
        suppress(KeyboardInterrupt, EOFError),
    ):
        sender.setsockopt(SOL_UDP, UDP_SEGMENT, QUOTE.itemsize)
        credits.send("ready")
        while limit := credits.recv():
            while sent < limit:
                quotes["number"] = np.arange(sent, sent + BURST)
                sender.sendto(quotes.tobytes(), ("127.0.0.1", port))
                sent += BURST


def _consume(channel: tiled.Channel, credits: Connection, seconds: float) -> tuple[int, int, int]:
    """Returns how many were sent, were read, and were not the number that was due."""
    allowed = read = misplaced = shown = due = 0
    began = last = time.monotonic()
    while (now := time.monotonic()) < began + seconds or read + channel.lost < allowed:
        if now < began + seconds and allowed - due <= WINDOW // 2:
            allowed += WINDOW // 2
            credits.send(allowed)
        if not len(batch := channel.recv_batch(timeout=2.0)):
            break
        numbers = batch.records("<i8")
        misplaced += int(np.count_nonzero(np.diff(numbers, prepend=due - 1) != 1))
        read, due = read + len(batch), int(numbers[-1]) + 1
        if now - last >= 0.5:
            print(
                f"  {(read - shown) / (now - last):12,.0f} packets/s  {read:12,} read", flush=True
            )
            last, shown = now, read
    return allowed, read, misplaced


def main(*, seconds: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 3.0) -> int:
    """Run a daemon, a sender and a consumer on loopback, and account for every packet.

    Parameters
    ----------
    seconds
        How long to send.
    """
    logging.basicConfig(format="%(message)s")
    port = free_port()
    config = {"channel": [{"name": "demo", "ports": [port], "address": "127.0.0.1"}]}
    print("Starting a private daemon on kernel sockets.", flush=True)
    with tiled.embedded(config) as daemon, daemon.attach("demo") as channel:
        context = multiprocessing.get_context("spawn")
        credits, theirs = context.Pipe()
        sender = context.Process(target=_send, args=(port, theirs), daemon=True)
        sender.start()
        theirs.close()
        credits.recv()
        print(f"A UDP socket sends {QUOTE.itemsize}-byte datagrams. This process reads the ring.")
        sent, read, misplaced = _consume(channel, credits, seconds)
        credits.close()
        sender.join()
        status = daemon.status()

    (tile,), (interface,) = status["tiles"], status["interfaces"]
    dropped = sum(tile["rx_dropped"].values())
    upstream = sum(interface["upstream_dropped"].values())
    print(f"sent {sent:,} = received {tile['received']:,} + lost before the tile {upstream:,}")
    print(f"received {tile['received']:,} = published {tile['published']:,} + dropped {dropped:,}")
    print(f"read by the consumer {read:,}, out of sequence {misplaced:,}")
    balanced = sent == tile["received"] + upstream and tile["received"] == read + dropped
    print("Every packet is accounted for." if balanced else "The counters do not balance.")
    return 0 if balanced else 1
