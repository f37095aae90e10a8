"""Opens an interface: the program on each device, and the tiles' sockets on its queues."""

import logging
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Final

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.host.links import carrier_losses
from tiled.host.netlink import Netlink
from tiled.providers.base import (
    TALLY_STRIDE,
    Advice,
    Card,
    CardFault,
    Link,
    Needs,
    Steering,
    TileMemory,
    TileQueues,
)
from tiled.providers.clock import CardClock
from tiled.providers.xdp import bpf, btf, geometry, modes, program, sockets, timestamps
from tiled.providers.xdp.advice import NO_ROOM, advise, on_vlans
from tiled.providers.xdp.device import (
    KERNEL,
    Device,
    describe,
    devices_of,
    occupied,
    read_queues,
    read_tagging,
)
from tiled.providers.xdp.modes import Mode
from tiled.providers.xdp.permission import not_permitted
from tiled.providers.xdp.probe import check_device
from tiled.providers.xdp.rules import RuleMaps
from tiled.providers.xdp.tile import RETRY_SECONDS, Setup, TileSockets
from tiled.words import counted

log = logging.getLogger("tiled")

PROGRAMS_FOR_JUMBO_FRAMES: Final = (5, 18)  # the first kernel that has them
TALLY_BYTES: Final = program.TALLY_SLOTS * TALLY_STRIDE
LINK_RELEASE_SECONDS: Final = 1.0
OTHER_POOLS: Final = (
    "its pools were made for other settings (stop its consumers and tiled, run `tiled clean`, "
    "and start them again)"
)


def _passes_unfinished(device: Device, mode: Mode, settings: InterfaceConfig) -> bool:
    """Whether a datagram whose checksum may be unfinished is left to the kernel, which knows."""
    if not device.known.unfinished_checksums:
        return device.is_virtual or device.known.paravirtual
    # In generic mode a veth's peer goes on merging datagrams, and XDP cannot tell a train that
    # fits the MTU from one datagram. Only who asks for that mode takes the risk.
    return device.driver == "veth" and mode == "generic" and settings.xdp_mode != "generic"


class XdpCard:
    pins = None

    event_fds: Sequence[int] = ()

    def __init__(
        self,
        stack: ExitStack,
        link: Link,
        memories: Sequence[TileMemory],
        setup: Setup,
        refused: str,
    ) -> None:
        """`refused` says what went wrong with the next better mode, if that was tried."""
        self._link, self.mode = link, setup.mode
        self._control = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._rules = RuleMaps(stack)
        self._socket_maps: dict[int, bpf.Map] = {}
        size = len(setup.devices) * TALLY_BYTES
        tally = bpf.Map(bpf.MAP_TYPE_ARRAY, 4, 1, bpf.F_MMAPABLE, size)
        self.tally = stack.enter_context(closing(tally)).fd, size
        self._clocks: dict[int, CardClock] = {}
        self._receiving: set[int] = set()  # the devices whose map holds their sockets
        self._advice = list(
            advise(setup.devices, setup.settings, setup.mode, setup.framing, refused)
        )
        self._advice_on_rules: list[Advice] = []
        self._advice_on_vlans: list[Advice] = []
        self._sees_tags: set[int] = set()  # the devices whose program asks for stripped tags
        self._active: set[int] = set()
        # Closed after the programs are gone, so that the kernel takes over with no gap.
        socket_stack = stack.enter_context(ExitStack())
        # With its maps empty the program passes everything, and some drivers want it there first.
        self._devices = [self._attach(stack, device, setup) for device in setup.devices]
        setup = setup._replace(devices=self._devices)
        self._kernel = stack.enter_context(Netlink())
        self._resets = {
            device: carrier_losses(self._kernel, device.index)
            for device in self._devices
            if device.known.forgets_program and setup.mode != "generic"
        }
        self.tile_sockets = [
            TileSockets(socket_stack, number, memory, setup)
            for number, memory in enumerate(memories)
        ]
        if setup.settings.busy_poll and setup.mode != "generic":
            to_send = all(device.known.sends_when_polled for device in self._devices)
            for xsk in self._sockets():
                xsk.prefer_busy_polling(setup.settings.batch, to_send=to_send)
        self._update_clocks()
        self.tiles: Sequence[TileQueues] = [tile.queues for tile in self.tile_sockets]
        in_use = {
            "multi-buffer": setup.framing.multi_buffer,
            "send checksums": setup.framing.checksums,
            "receive timestamps": self._clocks,
        }
        self.offloads = [name for name, used in in_use.items() if used]

    @property
    def advice(self) -> list[Advice]:
        return list(dict.fromkeys(self._advice + self._advice_on_vlans + self._advice_on_rules))

    def _load(self, device: Device, limits: program.Limits) -> int:
        offset = list(self._socket_maps).index(device.index) * TALLY_BYTES
        tally = program.Tally(self.tally[0], offset, is_atomic=self.mode == "generic")
        code = program.assemble(self._rules, self._socket_maps[device.index].fd, tally, limits)
        # At any MTU, or the driver would refuse to raise it later.
        flags = bpf.F_XDP_HAS_FRAGS if KERNEL >= PROGRAMS_FOR_JUMBO_FRAMES else 0
        calls_driver = bool(limits.timestamp_function or limits.vlan_function)
        return bpf.load_program(code, flags, device=device.index * calls_driver)

    def _with_tags(self, device: Device, limits: program.Limits) -> program.Limits:
        """For a program that asks for stripped tags, if it must and can. A veth gets tags beside
        its frames whatever its own settings are."""
        if device.tells_of_tags(self.mode) and (device.tagging.strips or device.driver == "veth"):
            with suppress(OSError):
                asking = replace(limits, vlan_function=btf.function_id(btf.VLAN_TAG))
                os.close(self._load(device, asking))
                self._sees_tags.add(device.index)
                return asking
        return limits

    def _load_stamping(
        self, stack: ExitStack, device: Device, limits: program.Limits
    ) -> int | None:
        """The program that passes on the card's timestamps, if there are any to be had."""
        try:
            if (clock := timestamps.open_clock(stack, device)) is None:
                return None
            loaded = self._load(
                device, replace(limits, timestamp_function=btf.function_id(btf.TIMESTAMP))
            )
        except OSError as error:
            self._advice.append(timestamps.from_the_host(device, f"the kernel says: {error}"))
            return None
        self._clocks[device.index] = clock
        return loaded

    def _attach(self, stack: ExitStack, device: Device, setup: Setup) -> Device:
        """Returns the device as it is afterwards: a driver may add queues for a program."""
        is_native, queues = setup.mode != "generic", device.queues
        socket_map = bpf.Map(bpf.MAP_TYPE_XSKMAP, 4, max(queues.receive, queues.most))
        self._socket_maps[device.index] = stack.enter_context(closing(socket_map))
        limits = program.Limits(
            setup.framing.max_frame,
            self._link.mtu,
            _passes_unfinished(device, setup.mode, setup.settings),
            only_device=device.index if device.known.passes_program_on else 0,
        )
        if is_native and KERNEL >= geometry.MULTI_BUFFER:
            copies = bpf.Map(bpf.MAP_TYPE_PERCPU_ARRAY, 4, 1, value_size=program.HEADERS_COPY)
            limits = replace(limits, copies=stack.enter_context(closing(copies)).fd)
        limits = self._with_tags(device, limits)
        loaded = self._load_stamping(stack, device, limits) if is_native else None
        loaded = self._load(device, limits) if loaded is None else loaded
        try:
            attached = bpf.attach(loaded, device.index, native=is_native)
        except OSError as error:
            if (now := describe(device.index)).program:
                raise occupied(now) from error
            raise
        finally:
            os.close(loaded)
        stack.callback(os.close, attached)
        after = read_queues(self._control, device.name)
        return replace(device, queues=after, added_queues=max(0, after.receive - queues.receive))

    def _update_clocks(self) -> None:
        records = {index: clock.update() for index, clock in self._clocks.items()}
        for tile in self.tile_sockets:
            for (device, _), xsk in zip(tile.places, tile.sockets, strict=True):
                xsk.record.clock.store(records.get(device.index, 0))

    def _sockets(self) -> Iterator[sockets.XdpSocket]:
        return (xsk for tile in self.tile_sockets for xsk in tile.sockets)

    def steer(self, steering: Steering) -> None:
        self._active = set(steering.active_members if self._link.members else self._socket_maps)
        for tile in self.tile_sockets:
            tile.send_through(self._active)
        self._choose_receivers()
        self._advice_on_rules = []
        if left_out := self._rules.replace(steering.rules):
            text = (
                f"{counted(left_out, 'pair')} of address and port on {self._link.name} will not "
                "fit the XDP maps, and so will take the kernel path. "
                "Give channels an `address`, or fewer ports."
            )
            self._advice_on_rules.append(Advice(text))

    def _choose_receivers(self) -> None:
        """The others pass everything to the kernel: a bond's idle members, and a card on which
        another VLAN's frames would look untagged."""
        active, self._advice_on_vlans = set(self._active), []
        for device in self._devices:
            sees_tags = device.index in self._sees_tags
            with suppress(OSError):  # renamed, or being reset
                if not sees_tags:
                    names = device.name, device.index, self._link.index
                    device = replace(
                        device, tagging=read_tagging(self._control, self._kernel, *names)
                    )
            if device.admits_stripped_frames and not sees_tags:
                active.discard(device.index)
            self._advice_on_vlans += on_vlans(device, sees_tags=sees_tags)
        for tile in self.tile_sockets:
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
        with suppress(OSError):  # a card that is being reset
            self._update_clocks()
        self._choose_receivers()
        for device, resets in self._resets.items():
            try:
                was_reset = carrier_losses(self._kernel, device.index) != resets
            except OSError as error:
                raise CardFault(self.explain(0)) from error
            if was_reset:
                raise CardFault(f"{device.name} was reset, and {device.driver} forgets XDP then")
        for device in self._devices:
            queues = device.queues
            with suppress(OSError):  # renamed, or being reset: its sockets say if it is gone
                queues = read_queues(self._control, device.name)
            for kind in ("receive", "send"):
                before, now = getattr(device.queues, kind), getattr(queues, kind)
                if before != now:
                    had = counted(before, f"{kind} queue")
                    raise CardFault(f"{device.name} went from {had} to {now}")

    def upstream(self) -> dict[str, int]:
        return {"xdp_ring_full": sum(xsk.dropped() for xsk in self._sockets())}

    def chunks_held(self, tile: int) -> list[int]:
        return self.tile_sockets[tile].chunks_held()

    def explain(self, tile: int) -> str:
        return f"{'a member of ' if self._link.members else ''}{self._link.name} was removed"


def _pools_allow_zero_copy(setup: Setup) -> bool:
    """They outlive changes of the interface, and users may have mapped them."""
    devices, needs, settings, mode, _ = setup
    attached = [geometry.once_attached(device, mode) for device in devices]
    wanted = geometry.chunks_for(attached, mode, settings)
    return (
        (needs.keeps_pool_private or settings.xdp_mode == mode)
        and needs.stride >= geometry.stride_for(devices, mode)
        and needs.rx_chunks >= wanted.shared
        and needs.queue_chunks >= wanted.private
    )


def _once_free(link: Link) -> list[Device]:
    """A dead worker's program goes a moment after it. Only then do the queue counts hold."""
    deadline = time.monotonic() + LINK_RELEASE_SECONDS
    while True:
        devices = devices_of(link)
        if not (taken := [device for device in devices if device.program]):
            return devices
        if time.monotonic() > deadline:
            raise occupied(taken[0])
        time.sleep(RETRY_SECONDS)


@contextmanager
def open_card(
    link: Link, settings: InterfaceConfig, needs: Needs, tiles: list[TileMemory]
) -> Iterator[Card]:
    devices, refused = _once_free(link), ""
    for device in devices:
        check_device(device, len(tiles))
    for mode in modes.modes_to_try(devices, settings):
        framing = geometry.framing_for(devices, mode, needs.stride)
        setup = Setup(devices, needs, settings, mode, framing)
        if mode == "zero-copy" and not _pools_allow_zero_copy(setup):
            refused = NO_ROOM if needs.is_lean else OTHER_POOLS
            continue
        with ExitStack() as stack:
            try:
                card = XdpCard(stack, link, tiles, setup, refused)
            except ResourceError:
                raise  # no other mode would do better
            except OSError as error:
                if isinstance(error, PermissionError):
                    raise not_permitted(link.name, error) from error
                refused = f"{error.strerror or error} (`dmesg` may say more)"
                continue
            if settings.xdp_mode == "generic" and devices[0].driver == "veth":
                log.warning(
                    "in generic mode on %s, datagrams that a sender merges with UDP_SEGMENT arrive "
                    'as one if they fit the MTU. xdp_mode = "auto" keeps them apart.',
                    link.name,
                )
            yield card
            return
    if mode != "generic":
        raise modes.refusal(devices, mode, refused)
    raise ResourceError(
        f"cannot use AF_XDP on {link.name}: {refused}. "
        'Run `tiled doctor`, or set provider = "socket".'
    )
