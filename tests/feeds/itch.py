"""ITCH messages, whose layouts are those of the `itchfeed` package and not ours."""

import struct

from itch.messages import messages as CLASSES

# About the mix of a trading day.
MIX = {b"A": 40, b"D": 38, b"U": 9, b"E": 4, b"X": 2, b"F": 1, b"I": 2, b"P": 1, b"C": 1, b"L": 1}


def length_of(kind):
    return 1 + struct.calcsize(CLASSES[kind].message_format)


def random_message(chance, kind):
    """It has no zero byte, which NumPy would take off the end of a string."""
    return kind + chance.randbytes(length_of(kind) - 1).replace(b"\0", b"\1")


def message(kind, locate, *values):
    """One with the given values after its head, and zeros for the rest."""
    codes = CLASSES[kind].message_format
    zeros = struct.unpack(codes, bytes(struct.calcsize(codes)))
    return kind + struct.pack(codes, locate, 0, 0, 0, *values, *zeros[4 + len(values) :])


def by_itchfeed(payload):
    """The values of a message's fields, in order, as that package parses them."""
    parsed = vars(CLASSES[payload[:1]](payload))
    rest = [value for name, value in parsed.items() if name not in HEAD]
    return (*(parsed[name] for name in HEAD), *rest)


HEAD = "stock_locate", "tracking_number", "timestamp"
