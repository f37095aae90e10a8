"""Packets of the built-in feeds. One with no messages is a heartbeat, given the next number."""

import struct
from contextlib import suppress


def _blocks(messages, length, includes_itself=False):
    extra = struct.calcsize(length) * includes_itself
    return b"".join(struct.pack(length, len(each) + extra) + each for each in messages)


def mold(sequence, messages, session=1, count=None, **_):
    header = struct.pack(">10sQH", b"SESSION%03d" % session, sequence, count or len(messages))
    return header + _blocks(messages, ">H")


def iex(sequence, messages, session=1, **_):
    body = _blocks(messages, "<H")
    fields = 1, 0x8003, 1, session, len(body), len(messages), 0, sequence, 0
    return struct.pack("<BxHIIHHqqq", *fields) + body


def mdp3(sequence, messages, session=None, clock=0, **_):
    return struct.pack("<IQ", sequence % 2**32, clock) + _blocks(messages, "<H", True)


def rtp(sequence, messages, session=None, stream=1, clock=0):
    return struct.pack(">BBHII", 0x80, 96, sequence % 2**16, clock % 2**32, stream) + messages[0]


def pitch(sequence, messages, session=None, stream=1, **_):
    body = _blocks(messages, "<B", True)
    return struct.pack("<HBBI", 8 + len(body), len(messages), stream, sequence % 2**32) + body


def pillar(sequence, messages, session=None, flag=None, **_):
    body, flag = _blocks(messages, "<H", True), flag or (11 if messages else 1)
    return struct.pack("<HBBI8x", 16 + len(body), flag, len(messages), sequence % 2**32) + body


def eobi(sequence, messages, session=None, clock=0, **_):
    header = struct.pack(
        "<HHIIiBBB5xQ", 32, 13005, 2**32 - 1, sequence % 2**32, 589, 1, 1, 0, clock
    )
    return header + _blocks(messages, "<H", True)


def memx(sequence, messages, session=1, **_):
    if not messages:
        return struct.pack(">BBQQ", 0, 18, session, sequence - 1)
    return struct.pack(">BBQQH", 2, 18, session, sequence, len(messages)) + _blocks(messages, ">H")


def miax(sequence, messages, session=1, kind=0, **_):
    if not messages:
        return struct.pack("<QHBB", sequence - 1, 12, kind, session)
    return b"".join(
        struct.pack("<QHBB", sequence + n, 12 + len(each), 3, session) + each
        for n, each in enumerate(messages)
    )


def receives(feed):
    """Each receive's messages, until the captures end."""
    with suppress(EOFError):
        while True:
            yield feed.recv_messages()


def drain(feed):
    """Each message's run, number and bytes."""
    found = []
    for some in receives(feed):
        pairs = zip(some.sequences.tolist(), some.payloads(), strict=True)
        found += [(some.run, *pair) for pair in pairs]
    return found
