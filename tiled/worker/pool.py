"""The one owner of chunk arithmetic: where a pool's chunks lie, and how many are whose.

    a page | the provider's own | to receive into | staged for sockets | for rings | a page

The first page is the header, and the loop may read into the last. The provider's own chunks stay
where they are. All others change hands as soon as packets flow, and only their counts hold.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct, structs

from tiled.abi.layout import PAGE
from tiled.providers.base import Needs
from tiled.shm import rings


class Pool(Struct, frozen=True):
    stride: int
    fixed: int  # the provider's own
    receiving: int
    staged: int
    for_rings: int = 0

    @classmethod
    def of(cls, needs: Needs, batch: int, for_rings: int = 0) -> "Pool":
        return cls(needs.stride, needs.tx_chunks, needs.rx_chunks, batch, for_rings)

    def with_chunks(self, chunks: int) -> "Pool":
        return structs.replace(self, for_rings=chunks - self.own_chunks)

    @property
    def own_chunks(self) -> int:
        """Those that no ring has."""
        return self.fixed + self.receiving + self.staged

    @property
    def chunks(self) -> int:
        return self.own_chunks + self.for_rings

    @property
    def size(self) -> int:
        return rings.pool_size(self.chunks, self.stride)

    def offset(self, number: int) -> int:
        return PAGE + number * self.stride

    def number_at(self, offset: int) -> int | None:
        number, rest = divmod(offset - PAGE, self.stride)
        return number if not rest and 0 <= number < self.chunks else None

    def spare_for_rings(self, in_slots: Collection[int] = ()) -> Sequence[int]:
        """What new rings may have, while old ones have `in_slots`. Both as slots name chunks."""
        every = rings.chunk_ids(self.offset(self.fixed), self.stride, self.chunks - self.fixed)
        free = [chunk for chunk in every if chunk not in in_slots] if in_slots else every
        return free[self.receiving + self.staged :]

    def owners(self, in_slots: int, *, has_card: bool) -> dict[str, int]:
        card = self.fixed + has_card * self.receiving
        free = self.chunks - card - in_slots
        return {"total": self.chunks, "card": card, "slots": in_slots, "free": free}
