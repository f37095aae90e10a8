"""Memory keys: from a key and an address in a request to the host's memory."""

from tests.card import layout
from tests.card.layout import Card, Region
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine
from tiled.jit.layout import address_of

FROM_HOST, TO_HOST = 0, 1
MOST_LEVELS = 4  # of keys that list keys

# struct mlx5_wqe_umr_ctrl_seg
HAS_OFFSET, MUST_BE_FREE, MUST_BE_IN_USE, LIST_IS_INLINE = 0x10, 0x20, 0x40, 0x80
SETS_LENGTH, SETS_PAGE_SIZE, SETS_START, SETS_DOMAIN, SETS_KEY = 1, 2, 1 << 6, 1 << 7, 1 << 13
SETS_LOCAL_WRITE, SETS_REMOTE_READ, SETS_FREE = 1 << 18, 1 << 19, 1 << 29


@routine
def find(card: Card, domain: int, key: int, address: int, length: int) -> int:
    """The address of the key's Region, if it is the domain's and covers these bytes. Else 0."""
    region = card.regions[(key >> 8) % layout.MAX_REGIONS]
    if not key or region.key != key or region.is_free or region.domain != domain:
        return 0
    is_inside = length <= region.length and raw.below(
        address - region.start, region.length - length + 1
    )
    return address_of(region) if is_inside or region.length == -1 else 0


@routine
def in_memory(card: Card, address: int, length: int) -> tuple[int, int]:
    for index in range(layout.MAX_WINDOWS):
        window = card.windows[index]
        if window.start <= address < window.end:
            return card.physical + address, min(length, window.end - address)
    return 0, 0


@routine
def in_pages(card: Card, region: Region, address: int, length: int) -> tuple[int, int]:
    size = 1 << region.page_shift
    page, within = (address - (region.start & -size)) >> region.page_shift, address & size - 1
    if not raw.below(8 * page, region.list_size):
        return 0, 0
    start = raw.load_be64(region.local + 8 * page) & ~7
    return in_memory(card, start + within, min(length, size - within)) if start else (0, 0)


@routine
def in_keys(region: Region, offset: int) -> tuple[int, int, int]:
    """The listed key that has this offset, the address in it, and how many bytes follow there."""
    entry, end = region.local, region.local + region.list_size
    while entry < end:
        size = raw.load_be32(entry) if region.mode == layout.KEY_LIST else 1 << region.page_shift
        if offset < size:
            return raw.load_be32(entry + 4), raw.load_be64(entry + 8) + offset, size - offset
        entry, offset = entry + 16, offset - size
    return 0, 0, 0


@routine
def locate(
    card: Card, domain: int, key: int, address: int, length: int, way: int
) -> tuple[int, int]:
    """Where the first of the bytes are in the model, and how many. None if they are off limits."""
    for _ in range(MOST_LEVELS):
        found = find(card, domain, key, address, length)
        if not found or (way == TO_HOST and not Region.at(found).writable):
            break
        region = Region.at(found)
        if region.mode == layout.CONTIGUOUS:
            return region.local + address - region.start, length
        if region.mode == layout.PHYSICAL:
            return in_memory(card, address, length)
        if region.mode == layout.PAGE_LIST:
            return in_pages(card, region, address, length)
        key, address, left = in_keys(region, address - region.start)
        length = min(length, left)
    return 0, 0


@routine
def copy(card: Card, domain: int, key: int, address: int, own: int, length: int, way: int) -> bool:
    """Between the host's memory and the card's `own`."""
    while length:
        there, count = locate(card, domain, key, address, length, way)
        if not count:
            return False
        raw.copy(there if way == TO_HOST else own, own if way == TO_HOST else there, count)
        address, own, length = address + count, own + count, length - count
    return True


@routine
def _set_context(region: Region, mask: int, wanted: int) -> None:
    """`wanted` is a struct mlx5_mkey_seg."""
    if mask & SETS_LENGTH:
        region.length = raw.load_be64(wanted + 24)
    if mask & SETS_PAGE_SIZE:
        region.page_shift = raw.load8(wanted + 59) & 0x3F
    if mask & SETS_START:
        region.start = raw.load_be64(wanted + 16)
    if mask & SETS_DOMAIN:
        region.domain = raw.load_be32(wanted + 12) & 0xFFFFFF
    if mask & SETS_KEY:
        region.key = region.key & ~0xFF | raw.load8(wanted + 7)
    if mask & SETS_LOCAL_WRITE:
        region.writable = raw.load8(wanted + 2) >> 3 & 1
    if mask & SETS_REMOTE_READ:
        region.remote_rights = raw.load8(wanted + 2) >> 4 & 7
    if mask & SETS_FREE:
        region.is_free = raw.load8(wanted) >> 6 & 1


@routine
def register(card: Card, domain: int, request: int, size: int) -> int:
    """Carry out a UMR request, which changes a key. Return a syndrome, or 0."""
    key, flags = raw.load_be32(request + 12), raw.load8(request + 16)
    region = card.regions[(key >> 8) % layout.MAX_REGIONS]
    if size < 128 or region.key >> 8 != key >> 8 or not region.may_change:
        return layout.PROTECTION_ERROR
    if flags & (MUST_BE_IN_USE if region.is_free else MUST_BE_FREE):
        return layout.PROTECTION_ERROR
    _set_context(region, raw.load_be64(request + 24), request + 64)
    card.counters.registrations += 1
    count, offset = 16 * raw.load_be16(request + 20), 0
    if flags & HAS_OFFSET:
        offset = 16 * (raw.load_be32(request + 32) << 16 | raw.load_be16(request + 22))
    if offset + count > region.list_size or (flags & LIST_IS_INLINE and 128 + count > size):
        return layout.LENGTH_ERROR
    target = region.local + offset
    if flags & LIST_IS_INLINE:
        raw.copy(target, request + 128, count)
    elif count:
        source, address = raw.load_be32(request + 132), raw.load_be64(request + 136)
        count = min(count, raw.load_be32(request + 128))
        if not copy(card, domain, source, address, target, count, FROM_HOST):
            return layout.PROTECTION_ERROR
    return 0
