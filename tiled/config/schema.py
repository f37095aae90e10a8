"""The config after reading: every value in one spelling, and every default filled in."""

from typing import Final, Literal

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

ProviderName = Literal["auto", "mlx5", "xdp", "socket"]
Wait = Literal["spin", "adaptive", "sleep"]
XdpMode = Literal["auto", "zero-copy", "copy", "generic"]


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
    xdp_mode: XdpMode = "auto"
    busy_poll: bool = True
    rx_depth: int = 2048
    tx_depth: int = 1024
    batch: int = 64
    huge_pages: bool = True
    gro: bool = True


class Group(Struct, frozen=True):
    group: str
    source: str | None = None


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
    ports: tuple[int, ...]
    address: str | None = None
    interface: str | None = None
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
    fast_path: bool = True

    @property
    def takes_unicast(self) -> bool:
        return self.address is not None or not self.groups


class Config(Struct, frozen=True):
    daemon: DaemonConfig = field(default_factory=DaemonConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    interface: tuple[InterfaceConfig, ...] = ()
    channel: tuple[ChannelConfig, ...] = ()
