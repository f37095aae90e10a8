"""An echo in compiled code, and an error that comes back through it."""

import socket

from numba import njit

import tiled


@njit(nogil=True)
def echo(channel, count):
    while count:
        batch = channel.recv_batch()
        channel.reply(batch)
        count -= len(batch)


with tiled.bind(address="127.0.0.1") as channel, socket.socket(type=socket.SOCK_DGRAM) as peer:
    peer.settimeout(60)
    payloads = [b"%d" % number for number in range(50)]
    for payload in payloads:
        peer.sendto(payload, ("127.0.0.1", channel.ports[0]))
    echo(channel, len(payloads))
    assert [peer.recv(10) for _ in payloads] == payloads
try:
    echo(channel, 1)
except tiled.ChannelClosed:
    pass
else:
    raise AssertionError("a closed channel raised nothing")
