"""Packets of the built-in feeds, written from their specifications."""

import struct
from contextlib import suppress


def mold(sequence, messages, session=1, count=None):
    header = struct.pack(">10sQH", b"SESSION%03d" % session, sequence, count or len(messages))
    return header + b"".join(struct.pack(">H", len(each)) + each for each in messages)


def iex(sequence, messages, session=1):
    body = b"".join(struct.pack("<H", len(each)) + each for each in messages)
    fields = 1, 0x8003, 1, session, len(body), len(messages), 0, sequence, 0
    return struct.pack("<BxHIIHHqqq", *fields) + body


def mdp3(sequence, messages, session=None):
    body = b"".join(struct.pack("<H", len(each) + 2) + each for each in messages)
    return struct.pack("<IQ", sequence % 2**32, 0) + body


def rtp(sequence, messages, session=1):
    return struct.pack(">BBHII", 0x80, 96, sequence % 2**16, 0, session) + messages[0]


def drain(feed):
    """Each message's run, number and bytes."""
    found = []
    with suppress(EOFError):
        while True:
            some = feed.recv_messages()
            pairs = zip(some.sequences.tolist(), some.payloads(), strict=True)
            found += [(some.run, *pair) for pair in pairs]
    return found
