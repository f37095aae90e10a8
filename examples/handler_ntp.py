"""An NTP server that answers from inside the tile, with the host's own clock.

    [[channel]]
    name = "ntp"
    ports = 123
    handler = "/etc/tiled/handler_ntp.py:answer"

Run as a program, it prints how many requests it has answered. The fields are RFC 5905's.
"""

import numpy as np

import tiled

STRATUM = 3  # one more than that of the server which sets this host's clock
CLIENT, SERVER = 3, 4
HEADER_BYTES = 48
REFERENCE, ORIGIN, RECEIVE, TRANSMIT = 16, 24, 32, 40
SECONDS_BEFORE_1970 = 2_208_988_800


def write_time(packet, offset, nanoseconds):
    seconds, rest = divmod(nanoseconds, 1_000_000_000)
    packet.write_be(np.uint32, offset, seconds + SECONDS_BEFORE_1970)
    packet.write_be(np.uint32, offset + 4, (rest << 32) // 1_000_000_000)


@tiled.handler(state=np.dtype([("answered", "u8")]))
def answer(packet, state):
    if packet.length < HEADER_BYTES:
        return tiled.DROP
    version, mode = packet.payload[0] >> 3 & 7, packet.payload[0] & 7
    if mode != CLIENT or not 1 <= version <= 4:
        return tiled.DROP
    packet.resize(HEADER_BYTES)  # never longer than the request
    packet.write(np.uint8, 0, version << 3 | SERVER)
    packet.write(np.uint8, 1, STRATUM)
    packet.write(np.int8, 3, -20)  # the precision: a microsecond
    packet.write_be(np.uint32, 4, 0)  # the root delay
    packet.write_be(np.uint32, 8, 66)  # the root dispersion: a millisecond
    packet.write_be(np.uint32, 12, 0x7F7F0101)  # the reference: a local clock
    packet.write(np.uint64, ORIGIN, packet.read(np.uint64, TRANSMIT))
    for offset in REFERENCE, RECEIVE, TRANSMIT:
        write_time(packet, offset, packet.timestamp)
    state.answered += 1
    return tiled.REPLY


if __name__ == "__main__":
    with tiled.attach("ntp", observe=True) as channel:
        print("answered", channel.state.answered.sum())
