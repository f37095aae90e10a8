"""What both ends of a send ring must agree on, for compiled code."""

from tiled.abi.layout import SEND_ALIGN, Send
from tiled.jit.compiled import inline


@inline
def record_size(length: int) -> int:
    """The bytes that a `Send` takes with its payload and padding."""
    return (Send.SIZE + SEND_ALIGN - 1 + length) & -SEND_ALIGN
