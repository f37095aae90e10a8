"""The Internet checksum. Sums are of native words: the byte order cancels out (RFC 1071)."""

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.wire import formats as f


@inline
def fold(total: int) -> int:
    """A sum below 2**48, as 16 bits. A correct checksum makes that 0xFFFF."""
    total = (total & 0xFFFFFF) + (total >> 24 << 8)  # 2**24 is 2**8, modulo 0xFFFF
    total = (total & 0xFFFF) + (total >> 16)
    total = (total & 0xFFFF) + (total >> 16)
    return (total & 0xFFFF) + (total >> 16)


@routine
def _sum_blocks(start: int, blocks: int) -> int:
    total = 0
    for word in range(16 * blocks):  # LLVM makes vector code of this
        total += raw.load32(start + 4 * word)
    return total


@inline
def sum_bytes(start: int, length: int) -> int:
    """Reads up to seven bytes past the end."""
    total = 0
    if length >= 128:
        total = _sum_blocks(start, length >> 6)
        start += length & ~63
        length &= 63
    while length >= 8:
        word = raw.load64_unmerged(start)
        total += (word & 0xFFFFFFFF) + raw.shift_right(word, 32)
        start += 8
        length -= 8
    word = raw.load64(start) & ((1 << 8 * length) - 1)
    return total + (word & 0xFFFFFFFF) + (word >> 32)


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
