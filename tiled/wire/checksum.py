"""The Internet checksum. Sums are of native words: the byte order cancels out (RFC 1071)."""

from tiled.abi import formats as f
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine

_INVERSE = pow(0xFFFF, -1, 1 << 64) - (1 << 64)
_MULTIPLES = (1 << 64) // 0xFFFF + 1
_sum_64, _sum_32 = raw.summer(64), raw.summer(32)


@inline
def fold(total: int) -> int:
    """A sum below 2**48, as 16 bits."""
    total = (total & 0xFFFFFF) + (total >> 24 << 8)  # 2**24 is 2**8, modulo 0xFFFF
    total = (total & 0xFFFF) + (total >> 16)
    total = (total & 0xFFFF) + (total >> 16)
    return (total & 0xFFFF) + (total >> 16)


@inline
def is_intact(total: int) -> bool:
    """Whether a sum above 0 folds to 0xFFFF: whether 0xFFFF divides it, found with no division."""
    return raw.below(total * _INVERSE, _MULTIPLES)


@inline
def _sum_words(start: int, words: int) -> int:
    total = 0
    for word in range(words):  # LLVM makes vector code of this
        total += raw.load32(start + 4 * word)
    return total


@routine
def _sum_blocks(start: int, blocks: int) -> int:
    return _sum_words(start, 32 * blocks)


@inline
def sum_bytes(start: int, length: int) -> int:
    """Reads up to eight bytes past the end."""
    total = _sum_blocks(start, length >> 7) if length >= 128 else 0
    start += length & ~127
    if length & 64:
        total += _sum_64(start)
        start += 64
    if length & 32:
        total += _sum_32(start)
        start += 32
    if length & 16:
        total += _sum_words(start, 4)
        start += 16
    if length & 8:
        total += _sum_words(start, 2)
        start += 8
    rest = raw.load64(start) & ((1 << 8 * (length & 7)) - 1)
    return total + (rest & 0xFFFFFFFF) + (rest >> 32)


@inline
def sum_plain_ipv4(ip: int) -> int:
    first = raw.load32(ip) + raw.load32(ip + 4) + raw.load32(ip + 8)
    return first + raw.load32(ip + 12) + raw.load32(ip + 16)


@inline
def sum_addresses(ip: int, six: bool) -> int:
    """The pseudo-header's sum, without the length."""
    total = f.PROTOCOL_UDP << 8
    if six:
        for word in range(8):
            total += raw.load32(ip + f.IPV6_SOURCE + 4 * word)
        return total
    return total + raw.load32(ip + f.IPV4_SOURCE) + raw.load32(ip + f.IPV4_DESTINATION)


@inline
def udp_checksum(total: int) -> int:
    """What goes in the header, where 0 would mean that there is none."""
    checksum = fold(total) ^ 0xFFFF
    return checksum if checksum else 0xFFFF
