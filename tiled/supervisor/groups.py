"""Watches the groups that channels have joined: who else listens, and whether they still hold."""

import logging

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
        self._failing: set[tuple[int, bytes]] = set()

    def look(self, host: Host) -> bool:
        """Returns whether `shared` has changed. The kernel announces no change of a count."""
        before, members = self.shared, self._sockets.members
        ours = {key: len(sockets) for key, sockets in members.items()}
        try:
            found = proc.read_memberships() if ours else proc.Memberships({}, {})
        except OSError as error:
            self.shared = dict.fromkeys(ours, f"its other listeners cannot be known ({error})")
        else:
            self.shared = shared_groups(host, found, ours)
            if ours and proc.forwards_multicast():
                self.shared = dict.fromkeys(ours, "this host routes multicast")
            self._restore(host, found.groups)
        return self.shared != before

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
