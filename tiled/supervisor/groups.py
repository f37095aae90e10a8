"""Watches the groups that channels have joined: who else listens, and whether they still hold."""

import logging
from collections import Counter

from tiled.host import proc
from tiled.providers.socket.ports import rejoin
from tiled.routing.host import Host
from tiled.supervisor.resources.sockets import Sockets
from tiled.supervisor.state.sharing import Shared, shared_groups

log = logging.getLogger("tiled")


class Groups:
    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self.shared: Shared = {}
        self.program_joins: Counter[tuple[int, bytes]] = Counter()  # of sockets under `tiled exec`
        self._failing: set[tuple[int, bytes]] = set()

    def look(self, host: Host, only: frozenset[bytes] | None = None) -> bool:
        """Returns whether `shared` has changed. The kernel announces no change of a count."""
        before, members = self.shared, self._sockets.members
        endings = only and {group[-2:] for group in only}  # groups of one MAC address end alike
        ours = {
            key: len(held) for key, held in members.items() if not endings or key[1][-2:] in endings
        }
        for key, count in self.program_joins.items():
            if not endings or key[1][-2:] in endings:
                ours[key] = ours.get(key, 0) + count
        try:
            found = proc.read_memberships(endings) if ours else proc.Memberships({}, {})
        except OSError as error:
            shared = dict.fromkeys(ours, f"its other listeners cannot be known ({error})")
        else:
            shared = shared_groups(host, found, ours)
            if ours and proc.forwards_multicast():
                shared = dict.fromkeys(ours, "this host routes multicast")
            if not only:
                self._restore(host, found.groups)
        if only:  # the next full look sees to the others
            shared = {key: why for key, why in before.items() if key[1] not in only} | {
                key: why for key, why in shared.items() if key[1] in only
            }
        self.shared = shared
        return shared != before

    def _restore(self, host: Host, joined: proc.Joined) -> None:
        """A link loses its groups when it visits another namespace, or loses an IP version."""
        anywhere = {group for _, group in joined}
        for (link, group), sockets in self._sockets.members.items():
            in_use = [held for held in sockets if held.channels]
            if not link:  # the kernel chose it by its routes
                is_lost = group not in anywhere
            else:
                is_lost = link in host.links and joined.get((link, group), 0) < len(in_use)
            if is_lost and in_use:
                try:
                    rejoin([(held.descriptor.file, held.place) for held in in_use if held.place])
                except OSError as error:
                    if (link, group) not in self._failing:
                        self._failing.add((link, group))
                        log.warning("cannot join %s again yet: %s", in_use[0].place, error.strerror)
                else:
                    self._failing.discard((link, group))
                    log.info("joined the group of %s again", in_use[0].place)
