"""The kernel sockets of every channel. The supervisor holds them, so they outlive workers."""

import base64
import hashlib
import itertools
import socket
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Final

from tiled.abi.counters import GROUP_COUNTS
from tiled.errors import ResourceError
from tiled.host.proc import sysctl
from tiled.providers.socket import ports
from tiled.routing.host import packed
from tiled.shm.descriptor import Descriptor
from tiled.supervisor.resources.exclusion import Exclusion
from tiled.supervisor.resources.systemd import Manager
from tiled.supervisor.state.arrangement import SocketKey

NAME_LENGTH: Final = 6


def _stored_name(key: SocketKey) -> str:
    """Short, since systemd passes them all in one variable, of which Linux allows 128 KiB."""
    place, (interface, tile) = key
    whole = f"{place.address}_{place.port}_{place.device}_{place.source or ''}_{interface}_{tile}"
    digest = hashlib.sha256(whole.encode(errors="replace")).digest()
    return base64.urlsafe_b64encode(digest)[:NAME_LENGTH].decode()


@dataclass(eq=False)
class HeldSocket:
    number: int  # by which workers know it
    descriptor: Descriptor[socket.socket]
    port: tuple[int, int]  # with its family
    stored_as: str | None
    channels: int = 0
    place: ports.Place | None = None  # once a channel has taken it
    options: ports.Options | None = None
    count_index: int | None = None  # of a group's, in each tile's `Counters.groups`
    drops_seen: int = 0
    untold_drops: int = 0  # that its channel's consumers have yet to hear of

    @property
    def is_unicast(self) -> bool:
        return not ip_address(self.descriptor.file.getsockname()[0].partition("%")[0]).is_multicast


class Sockets:
    def __init__(self, manager: Manager) -> None:
        self.has_ipv6, self._manager = ports.has_ipv6(), manager
        self._numbers, self._exclusion = itertools.count(), Exclusion()
        self._open: dict[SocketKey, HeldSocket] = {}
        self._on_port: Counter[tuple[int, int]] = Counter()  # those that are closing too
        self.members: dict[tuple[int, bytes], set[HeldSocket]] = {}  # likewise; by link and group
        self._free_counts = list(reversed(range(GROUP_COUNTS)))
        self._discovers_mtu: bool | None = None
        self._drops: Counter[str] = Counter()  # by interface
        self._inherited = {  # until a channel takes them
            name: self._hold(socket.socket(fileno=fd), name)
            for name, fd in manager.stored_descriptors().items()
        }

    def __getitem__(self, key: SocketKey) -> HeldSocket:
        return self._open[key]

    def _hold(self, made: socket.socket, stored_as: str | None) -> HeldSocket:
        port = made.family, made.getsockname()[1]
        held = HeldSocket(next(self._numbers), Descriptor(made), port, stored_as)
        self._on_port[port] += 1
        return held

    def _inherit(self, key: SocketKey) -> HeldSocket | None:
        held = self._inherited.get(name := _stored_name(key))
        # Names can collide.
        if held and ports.same_address(held.descriptor.file, key.place.address, key.place.port):
            return self._inherited.pop(name)
        return None

    @contextmanager
    def binding(self) -> Iterator[None]:
        """Around the calls of `acquire`. Until it ends, our sockets share their ports."""
        for held in self._inherited.values():
            ports.set_sharing(held.descriptor.file, address=True, port=True)
        try:
            yield
        finally:
            self._exclusion.close_ranks()

    def acquire(self, key: SocketKey) -> bool:
        """Returns whether no channel had it before."""
        if key.place.is_group and not self._free_counts and key not in self._open:
            raise ResourceError("too many groups are still being left. Try again in a moment.")
        if (held := self._open.get(key) or self._inherit(key)) is None:
            if not (key.place.is_group or self._on_port[key.place.family, key.place.port]):
                ports.check_free(key.place)
            self._exclusion.make_way_for(key.place)
            held = self._hold(ports.open_socket(key.place), None)
        if key not in self._open:
            self._exclusion.add(key.place, held.descriptor.file)
        held.channels += 1
        self._open[key] = held
        if is_new := held.place is None:
            self._take(key, held)
        return is_new

    def _take(self, key: SocketKey, held: HeldSocket) -> None:
        held.place = place = key.place
        if place.is_group:
            held.count_index = self._free_counts.pop()
            self.members.setdefault((place.device, packed(place.address)), set()).add(held)
        if held.stored_as:
            ports.prepare(held.descriptor.file, place)
            self._discovers_mtu = None
            self.untold_drops([key])  # the earlier daemon may have told of them

    def set_options(self, key: SocketKey, options: ports.Options, undo: ExitStack) -> None:
        held = self._open[key]
        if options != (before := held.options):
            undo.callback(self._restore_options, held, before)
            held.options, made = options, held.descriptor.file
            was_merging = before is None and held.stored_as and ports.is_merging(made)
            ports.set_options(made, options)
            if was_merging and not options.merges:  # what it holds can no longer be cut apart
                self._drops[key.reader.interface] += (count := ports.discard_queued(made))
                held.untold_drops += count

    @staticmethod
    def _restore_options(held: HeldSocket, before: ports.Options | None) -> None:
        held.options = None
        if before:
            with suppress(OSError):
                ports.set_options(held.descriptor.file, before)

    def follow_sysctls(self) -> None:
        if (discovers := not sysctl("ipv4/ip_no_pmtu_disc", 0)) != self._discovers_mtu:
            self._discovers_mtu = discovers
            for held in self._open.values():
                ports.set_mtu_discovery(held.descriptor.file, discovers)

    def undo_acquire(self, key: SocketKey) -> None:
        """Nobody else has heard of a socket that was opened for this, so it closes at once."""
        for held in self._give_up([key]):
            if held.stored_as:
                self._inherited[held.stored_as] = held
            else:
                self.close([held])

    def store(self, key: SocketKey) -> None:
        held = self._open[key]
        if held.stored_as is None:
            held.stored_as = self._manager.store(_stored_name(key), held.descriptor)

    def _give_up(self, keys: Iterable[SocketKey]) -> list[HeldSocket]:
        unused = []
        for key in keys:
            self._open[key].channels -= 1
            if not self._open[key].channels:
                self._count_drops(key)
                unused.append(self._open.pop(key))
                self._exclusion.remove(key.place, unused[-1].descriptor.file)
        return unused

    def _retire(self, unused: list[HeldSocket]) -> list[HeldSocket]:
        for held in unused:
            self._manager.forget(held.stored_as)
            if held.is_unicast:
                ports.stop_receiving(held.descriptor.file)
        return unused

    def release(self, keys: Iterable[SocketKey]) -> list[HeldSocket]:
        """Returns those that no channel has any more, for `close`."""
        return self._retire(self._give_up(keys))

    def release_inherited(self) -> list[HeldSocket]:
        unused, self._inherited = list(self._inherited.values()), {}
        return self._retire(unused)

    def count_unread(self, held: HeldSocket, interface: str) -> int:
        """Drop and count what no tile has read of a socket that was released."""
        count = ports.discard_queued(held.descriptor.file) if held.is_unicast else 0
        self._drops[interface] += count
        return count

    def close(self, released: Iterable[HeldSocket]) -> None:
        """Once workers and systemd have closed their copies. Until then the ports count as ours."""
        for held in released:
            held.descriptor.close()
            self._on_port[held.port] -= 1
            if held.place and held.count_index is not None:
                self._free_counts.append(held.count_index)
                self.members[key := (held.place.device, packed(held.place.address))].remove(held)
                if not self.members[key]:
                    del self.members[key]

    def start_over(self) -> None:
        """Keep them all for the channels of another try at the start."""
        self._exclusion = Exclusion()
        while self._open:
            key, held = self._open.popitem()
            held.channels, self._inherited[_stored_name(key)] = 0, held

    def _count_drops(self, key: SocketKey) -> None:
        held = self._open[key]
        before, held.drops_seen = held.drops_seen, ports.drops_of(held.descriptor.file)
        self._drops[key.reader.interface] += (new := (held.drops_seen - before) % (1 << 32))
        held.untold_drops += new

    def untold_drops(self, keys: Iterable[SocketKey]) -> int:
        """Since the last call for these."""
        total = 0
        for key in keys:
            self._count_drops(key)
            total, self._open[key].untold_drops = total + self._open[key].untold_drops, 0
        return total

    def drops(self) -> Counter[str]:
        for key in self._open:
            self._count_drops(key)
        return self._drops
