"""Numbered datagrams."""

from tests.support.daemon import PORT
from tests.support.waiting import wait_until

LOOPBACK = "127.0.0.1"


def numbered(number):
    return number.to_bytes(8, "little")


def send_numbers(daemon, host, numbers, to=LOOPBACK, port=PORT):
    """From a socket on `host`. Returns once a tile has dealt with them all."""

    def dealt_with():
        books = daemon.books()
        return books.published + books.handled + books.rx_dropped.total()

    wanted = dealt_with() + len(numbers)
    with host.socket() as sender:
        for number in numbers:
            sender.sendto(numbered(number), (to, port))
    wait_until(lambda: dealt_with() >= wanted, what=daemon.books)


def read_numbers(channel, count):
    return [int.from_bytes(channel.recvfrom(timeout=20)[0], "little") for _ in range(count)]


def read_all(channel):
    """What is there now."""
    return channel.recv_batch(1 << 20, timeout=0).records("<i8").tolist()
