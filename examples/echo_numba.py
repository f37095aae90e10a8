"""An echo that stays in compiled code, and looks for the next packet for a while before it sleeps.

python examples/echo_numba.py CHANNEL [SPIN_SECONDS]
"""

import sys
from contextlib import suppress

from numba import float64, njit

import tiled


@njit(nogil=True)
def echo(channel, spin):
    while True:
        channel.reply(channel.recv_batch(spin=spin))


with tiled.attach(sys.argv[1]) as channel, suppress(KeyboardInterrupt):
    echo.compile((tiled.compiled.channel_type, float64))  # now, and not while packets wait
    print("echoing on port", channel.ports[0], flush=True)
    echo(channel, float(sys.argv[2]) if len(sys.argv) > 2 else 100e-6)
