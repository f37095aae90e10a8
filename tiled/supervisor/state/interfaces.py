"""What was planned for each interface at the start. It holds until the daemon stops."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tiled.abi.layout import PAGE
from tiled.abi.mmsg import HEADROOM
from tiled.config import ChannelConfig, DaemonConfig, InterfaceConfig
from tiled.jit.layout import round_up
from tiled.providers.base import Advice, Link, Needs
from tiled.shm import rings
from tiled.worker.pool import Pool


class Tile(NamedTuple):
    interface: str
    number: int  # within its interface


@dataclass
class InterfacePlan:
    settings: InterfaceConfig
    link: Link | None
    provider: str
    needs: Needs
    passed_over: dict[str, str] = field(default_factory=dict)  # by `auto`, and why
    node: int | None = None
    ring_chunks: int = 0  # in each tile's pool

    @property
    def tiles(self) -> list[Tile]:
        return [Tile(self.settings.name, number) for number in range(self.settings.tiles)]

    @property
    def pool(self) -> Pool:
        return Pool.of(self.needs, self.settings.batch, self.ring_chunks)

    def swaps(self, channel: ChannelConfig) -> bool:
        return (channel.max_datagram or 0) <= self.needs.stride - HEADROOM

    @property
    def kernel_memory(self) -> int:
        fixed, per_chunk = self.needs.kernel_memory
        return fixed + per_chunk * (self.pool.chunks - self.needs.queue_chunks)

    def advice(self, daemon: DaemonConfig) -> list[Advice]:
        """On the plan's own choices. The provider has its own."""
        name = self.settings.name
        if self.provider == "socket" and self.passed_over:
            reasons = " ".join(f"Not {other}: {why}" for other, why in self.passed_over.items())
            return [Advice(f"{name} gets only kernel sockets. {reasons}")]
        if self.needs.keeps_pool_private and daemon.trusted:
            text = (
                f"trusted users read {name}'s channels from copy rings, since in zero copy its "
                "pools hold the host's other traffic too. To let them see that, set xdp_mode = "
                '"zero-copy".'
            )
            return [Advice(text)]
        return []


def serving(interfaces: Iterable[InterfacePlan], channel: ChannelConfig) -> list[InterfacePlan]:
    """The interfaces whose tiles have rings for the channel."""
    every = list(interfaces)
    named = [each for each in every if each.link and each.link.name in channel.interfaces]
    return named if named and len(named) == len(channel.interfaces) else every


def ring_size(channel: ChannelConfig, *, swaps: bool) -> int:
    """With room for its label."""
    stride = 0 if swaps else rings.copy_stride(channel.max_datagram or 0)
    return round_up(rings.ring_size(channel.depth or 0, stride) + PAGE // 8, PAGE)


def copy_lane_size(interfaces: Iterable[InterfacePlan], channel: ChannelConfig) -> int:
    tiles = sum(each.settings.tiles for each in serving(interfaces, channel))
    return tiles * ring_size(channel, swaps=False)
