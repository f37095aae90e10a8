"""Opens an interface: the program on each device, and the tiles' sockets on its queues."""

import errno
import logging
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Final, NamedTuple

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.providers.base import Card, CardFault, Link, Needs, Steering, TileMemory, TileQueues
from tiled.providers.xdp import bpf, program, sockets
from tiled.providers.xdp.device import KERNEL, Device, describe, devices_of, occupied, read_queues
from tiled.providers.xdp.probe import check_device
from tiled.providers.xdp.rules import RuleMaps, without_vlan_twins
from tiled.providers.xdp.tile import UNFINISHED_CHECKSUM_DRIVERS, TileSockets, once_released

log = logging.getLogger("tiled")

PROGRAMS_FOR_JUMBO_FRAMES: Final = (5, 18)  # the first kernel that has them
PARAVIRTUAL_DRIVERS: Final = ("vif", "hv_netvsc")
LINK_RELEASE_SECONDS: Final = 1.0
KERNEL_CHOOSES: Final = 0  # zero copy if the driver can, and else copy, pinning the pool once


class Mode(NamedTuple):
    native: bool
    bind_flags: int


MODES: Final = {
    "auto": (Mode(True, KERNEL_CHOOSES), Mode(True, sockets.COPY), Mode(False, sockets.COPY)),
    "zero-copy": (Mode(True, sockets.ZEROCOPY),),
    "copy": (Mode(True, sockets.COPY),),
    "generic": (Mode(False, sockets.COPY),),
}


def _passes_unfinished(device: Device, mode: Mode, settings: InterfaceConfig) -> bool:
    """Whether a datagram whose checksum may be unfinished is left to the kernel, which knows."""
    if device.driver not in UNFINISHED_CHECKSUM_DRIVERS:
        return device.is_virtual or device.driver in PARAVIRTUAL_DRIVERS
    # In generic mode a veth's peer goes on merging datagrams, and XDP cannot tell a train that
    # fits the MTU from one datagram. Only who asks for that mode takes the risk.
    return device.driver == "veth" and not mode.native and settings.xdp_mode != "generic"


class XdpCard:
    event_fds: Sequence[int] = ()

    def __init__(
        self,
        stack: ExitStack,
        link: Link,
        settings: InterfaceConfig,
        needs: Needs,
        memories: Sequence[TileMemory],
        devices: Sequence[Device],
        mode: Mode,
    ) -> None:
        self._link, self._devices = link, devices
        self._control = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._rules = RuleMaps(stack)
        self._socket_maps: dict[int, bpf.Map] = {}
        self._receiving: set[int] = set()  # the devices whose map holds their sockets
        self._advised_on_vlans = False
        # Closed after the programs are gone, so that the kernel takes over with no gap.
        socket_stack = stack.enter_context(ExitStack())
        # With its maps empty the program passes everything, and some drivers want it there first.
        for device in devices:
            pass_unfinished = _passes_unfinished(device, mode, settings)
            limits = program.Limits(needs.max_frame, link.mtu, pass_unfinished)
            self._attach(stack, device, limits, mode)
        self.tile_sockets = [
            TileSockets(socket_stack, number, devices, memory, needs, settings, mode.bind_flags)
            for number, memory in enumerate(memories)
        ]
        if settings.busy_poll and mode.native:
            for xsk in self._sockets():
                xsk.prefer_busy_polling(settings.batch)
        self.tiles: Sequence[TileQueues] = [tile.queues for tile in self.tile_sockets]
        zero_copy = all(tile.zero_copy for tile in self.tile_sockets)
        self.mode = "zero-copy" if zero_copy else "copy" if mode.native else "generic"

    def _attach(self, stack: ExitStack, device: Device, limits: program.Limits, mode: Mode) -> None:
        socket_map = bpf.Map(bpf.MAP_TYPE_XSKMAP, 4, device.queues.receive)
        self._socket_maps[device.index] = stack.enter_context(closing(socket_map))
        code = program.assemble(self._rules, socket_map.fd, limits)
        # At any MTU, or the driver would refuse to raise it later.
        flags = bpf.F_XDP_HAS_FRAGS if KERNEL >= PROGRAMS_FOR_JUMBO_FRAMES else 0
        loaded = bpf.load_program(code, flags)
        try:
            attached = once_released(
                lambda: bpf.attach(loaded, device.index, native=mode.native),
                errno.EBUSY,
                errno.EEXIST,
                seconds=LINK_RELEASE_SECONDS,
            )
        except OSError as error:
            if (now := describe(device.index)).program:
                raise occupied(now) from error
            raise
        finally:
            os.close(loaded)
        stack.callback(os.close, attached)

    def _sockets(self) -> Iterator[sockets.XdpSocket]:
        return (xsk for tile in self.tile_sockets for xsk in tile.sockets)

    def steer(self, steering: Steering) -> None:
        self._use(set(steering.active_members if self._link.members else self._socket_maps))
        rules = list(steering.rules)
        stripping = [device for device in self._devices if device.strips_vlan_tags]
        if stripping and any(rule.vlan >= 0 for rule in rules):
            rules = without_vlan_twins(rules)
            if not self._advised_on_vlans:
                self._advised_on_vlans = True
                log.warning(
                    "%s strips VLAN tags before XDP sees them, so tagged packets take the kernel "
                    "path. Run `ethtool -K %s rxvlan off`, then restart tiled.",
                    stripping[0].name,
                    stripping[0].quoted,
                )
        if left_out := self._rules.replace(rules):
            log.warning(
                "%d pairs of address and port on %s do not fit the XDP maps, and take the kernel "
                "path. Give channels an `address`, or fewer ports.",
                left_out,
                self._link.name,
            )

    def _use(self, active: set[int]) -> None:
        """A bond's idle member passes everything, and the kernel drops what it would have."""
        for tile in self.tile_sockets:
            tile.send_through(active)
            for (device, queue), xsk in zip(tile.places, tile.sockets, strict=True):
                socket_map, key = self._socket_maps[device.index], struct.pack("=I", queue)
                if device.index in active - self._receiving:
                    socket_map.put(key, xsk.record.fd)
                elif device.index in self._receiving - active:
                    socket_map.delete(key)
        self._receiving = active

    def check(self) -> None:
        for xsk in self._sockets():
            if xsk.lost_device():
                raise CardFault(self.explain(0))
            xsk.notice_driver_queue()
        for device in self._devices:
            queues = device.queues
            with suppress(OSError):  # renamed, or being reset: its sockets say if it is gone
                queues = read_queues(self._control, device.name)
            for kind in ("receive", "send"):
                before, now = getattr(device.queues, kind), getattr(queues, kind)
                if before != now:
                    raise CardFault(f"{device.name} went from {before} {kind} queues to {now}")

    def upstream(self) -> dict[str, int]:
        return {"xdp_ring_full": sum(xsk.dropped() for xsk in self._sockets())}

    def chunks_held(self, tile: int) -> list[int]:
        return self.tile_sockets[tile].chunks_held()

    def explain(self, tile: int) -> str:
        return f"{'a member of ' if self._link.members else ''}{self._link.name} was removed"


def _refusal(link: Link, settings: InterfaceConfig, needs: Needs, error: OSError) -> ResourceError:
    if error.errno == errno.EPERM:
        names = ",".join(f"+{name}" for name in needs.setup_capabilities)
        return ResourceError(
            f"AF_XDP on {link.name} is not permitted: it needs CAP_NET_RAW, CAP_NET_ADMIN and "
            "CAP_BPF, outside any user namespace. Run tiled as root or from its systemd unit, or "
            f"with `sudo setpriv --reuid=$USER --regid=$(id -g) --init-groups --inh-caps={names} "
            f"--ambient-caps={names} tiled run`."
        )
    if settings.xdp_mode in ("zero-copy", "copy"):
        return ResourceError(
            f"the driver of {link.name} refuses {settings.xdp_mode} mode at an MTU of {link.mtu}: "
            f'{error.strerror}. Set xdp_mode = "auto" to take the best mode that it has.'
        )
    return ResourceError(
        f"cannot use AF_XDP on {link.name}: {error.strerror}. "
        'Run `tiled doctor`, or set provider = "socket".'
    )


@contextmanager
def open_card(
    link: Link, settings: InterfaceConfig, needs: Needs, tiles: list[TileMemory]
) -> Iterator[Card]:
    devices = devices_of(link)
    for device in devices:
        check_device(device, len(tiles))
    for mode in MODES[settings.xdp_mode]:
        with ExitStack() as stack:
            try:
                card = XdpCard(stack, link, settings, needs, tiles, devices, mode)
            except ResourceError:
                raise  # no other mode would do better
            except OSError as error:
                refused = error
                continue
            if card.mode == "generic" and settings.xdp_mode == "auto":
                log.info("%s has no native XDP (%s): generic mode", link.name, refused.strerror)
            if settings.xdp_mode == "generic" and devices[0].driver == "veth":
                log.warning(
                    "in generic mode on %s, datagrams that a sender merges with UDP_SEGMENT arrive "
                    'as one if they fit the MTU. xdp_mode = "auto" keeps them apart.',
                    link.name,
                )
            yield card
            return
    raise _refusal(link, settings, needs, refused) from refused
