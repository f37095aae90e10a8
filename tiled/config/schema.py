"""The config after reading: every value in one spelling, and every default filled in."""

from typing import Final, Literal, NamedTuple

from msgspec import Struct, field

MAX_FILE_BYTES: Final = 1 << 20
MAX_INTERFACES: Final = 16
MAX_TILES: Final = 64  # of all interfaces together
MAX_CHANNELS: Final = 2048
MAX_PORTS: Final = 4096  # of all channels together, counted once for each group
MAX_DEPTH: Final = 1 << 20
MAX_CONSUMERS: Final = 64
MAX_SHARDS: Final = 64
MAX_DATAGRAM: Final = 65507
MAX_SOURCES: Final = 8192  # of one channel
MAX_ENTRIES: Final = 2 * MAX_SOURCES  # of any list as it is written, repeats included

ProviderName = Literal["auto", "mlx5", "xdp", "socket"]
Wait = Literal["spin", "adaptive", "sleep"]
Tune = Literal["latency", "rate"]
FastPath = Literal["auto"] | bool  # where the firewall allows; in spite of it; never
XdpMode = Literal["auto", "zero-copy", "copy", "generic"]
MAX_DELAY: Final = 200_000  # the default


class DaemonConfig(Struct, frozen=True):
    run_dir: str | None = None
    user: str | None = None
    trusted: tuple[str, ...] = ()
    bind_allow: tuple[str, ...] = ()
    sandbox: bool = True
    user_channels: int = 64
    user_consumers: int = 256
    user_memory: int = 1 << 30


class MetricsConfig(Struct, frozen=True):
    listen: str | bool = "127.0.0.1:9750"  # or False


class InterfaceConfig(Struct, frozen=True):
    name: str
    provider: ProviderName = "auto"
    tiles: int = 1
    cpus: tuple[int, ...] = ()
    wait: Wait = "adaptive"
    spin_us: int = 100
    max_delay: int = MAX_DELAY  # nanoseconds
    xdp_mode: XdpMode = "auto"
    busy_poll: bool = True
    rx_depth: int = 2048
    tx_depth: int = 1024
    batch: int = 64
    huge_pages: bool = True
    gro: bool = False
    tune: Tune = "latency"
    striding: bool = False

    @property
    def wants_strides(self) -> bool:
        """Only on request, since the tile must copy a frame that lands in strides."""
        return self.tune == "rate" and self.striding


class Group(Struct, frozen=True):
    group: str
    source: str | None = None
    port: int | None = None  # each of the channel's
    interface: str | None = None  # likewise


class Subscription(NamedTuple):
    group: str
    source: str | None
    port: int
    interface: str | None


class PayloadField(Struct, frozen=True):
    offset: int
    bytes: int = 8
    order: Literal["big", "little"] = "big"
    shift: int = 0


class Rate(Struct, frozen=True):
    per_second: int
    unit: Literal["packets", "bits"] = "packets"


class ChannelConfig(Struct, frozen=True):
    name: str
    ports: tuple[int, ...] = ()
    address: str | None = None
    interface: str | tuple[str, ...] | None = None
    groups: tuple[Group, ...] = ()
    depth: int | None = None  # the daemon picks one that fits memory
    max_consumers: int = 4
    shards: int = 1
    shard_by: Literal["flow", "port"] | PayloadField = "flow"
    max_datagram: int | None = None  # the daemon takes it from the MTU
    allow: tuple[str, ...] | None = None  # the trusted users
    ttl: int | None = None  # as the kernel would choose
    dscp: int = 0
    send_rate: Rate | None = None
    sources: tuple[str, ...] | None = None  # any
    fast_path: FastPath = "auto"
    unicast: bool | None = None  # see `takes_unicast`
    send_burst: int = 1_000_000  # nanoseconds
    ring_memory: int | None = None  # a `depth` given in bytes, until the daemon has settled it
    multicast_ttl: int | None = None  # as `ttl`
    multicast_loop: bool = True
    handler: str | None = None  # a file's absolute path or a module, a colon, and a name

    @property
    def takes_unicast(self) -> bool:
        if self.unicast is None:
            return self.address is not None or not self.groups
        return self.unicast

    @property
    def interfaces(self) -> tuple[str, ...]:
        return (self.interface,) if isinstance(self.interface, str) else self.interface or ()

    @property
    def every_interface(self) -> tuple[str, ...]:
        """With those that only a group names."""
        own = (each.interface for each in self.groups if each.interface)
        return tuple(dict.fromkeys((*self.interfaces, *own)))

    @property
    def subscriptions(self) -> list[Subscription]:
        found = (
            Subscription(each.group, each.source, port, name)
            for each in self.groups
            for port in ([each.port] if each.port else self.ports)
            for name in ([each.interface] if each.interface else self.interfaces or [None])
        )
        return list(dict.fromkeys(found))

    @property
    def every_port(self) -> tuple[int, ...]:
        """That it has a socket on. The first is the usual source port."""
        uses_own = self.takes_unicast or any(not each.port for each in self.groups)
        others = [each.port for each in self.groups if each.port]
        return tuple(dict.fromkeys((*self.ports * uses_own, *others)))


class Config(Struct, frozen=True):
    daemon: DaemonConfig = field(default_factory=DaemonConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    interface: tuple[InterfaceConfig, ...] = ()
    channel: tuple[ChannelConfig, ...] = ()
