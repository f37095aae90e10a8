"""What the card's accesses to host memory would cost on PCIe, with a server's usual settings."""

from tests.card.layout import Card
from tiled.jit.compiled import routine

MAX_PAYLOAD, MAX_READ_REQUEST = 256, 512
REQUEST_OVERHEAD, COMPLETION_OVERHEAD = 24, 20  # the header, with the link's framing and CRC


@routine
def _pieces(length: int, size: int) -> int:
    return (length + size - 1) // size


@routine
def write(card: Card, length: int) -> None:
    """By the card to memory, or by the host to a register."""
    packets = _pieces(length, MAX_PAYLOAD)
    card.counters.bus_transactions += packets
    card.counters.bus_bytes += 4 * _pieces(length, 4) + packets * REQUEST_OVERHEAD


@routine
def read(card: Card, length: int) -> None:
    requests, completions = _pieces(length, MAX_READ_REQUEST), _pieces(length, MAX_PAYLOAD)
    card.counters.bus_transactions += requests + completions
    overhead = requests * REQUEST_OVERHEAD + completions * COMPLETION_OVERHEAD
    card.counters.bus_bytes += 4 * _pieces(length, 4) + overhead
