"""What both ends of a send ring must agree on, for compiled code."""

from tiled.abi.layout import SEND_ALIGN, SEND_HAS_TOS, SEND_TOS_SHIFT, Send
from tiled.jit.compiled import inline


@inline
def record_size(length: int) -> int:
    """The bytes that a `Send` takes with its payload and padding."""
    return (Send.SIZE + SEND_ALIGN - 1 + length) & -SEND_ALIGN


@inline
def scope_of(header: Send) -> int:
    word = header.interface
    return word & (1 << SEND_TOS_SHIFT) - 1 if word & SEND_HAS_TOS else word


@inline
def own_tos(header: Send, otherwise: int) -> int:
    word = header.interface
    return word >> SEND_TOS_SHIFT & 0xFF if word & SEND_HAS_TOS else otherwise
