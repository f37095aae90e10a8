"""Answer every datagram with itself.

python examples/echo.py CHANNEL
"""

import sys
from contextlib import suppress

import tiled

with tiled.attach(sys.argv[1]) as channel, suppress(KeyboardInterrupt):
    print("echoing on port", channel.ports[0], flush=True)
    while True:
        data, address = channel.recvfrom()
        channel.sendto(data, address)
