"""Segments that the daemon has let go of, and that a user's process keeps in /dev/shm.

They count against that user's quotas until the last mapping and descriptor are gone.
"""

from collections.abc import Iterable

from tiled.shm.segment import ShmSegment
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.model import State


def _still_in_use(segments: Iterable[ShmSegment]) -> list[ShmSegment]:
    """Closes the others."""
    kept = []
    for segment in segments:
        if segment.is_open_elsewhere():
            kept.append(segment)
        else:
            segment.close()
    return kept


class Lingering:
    def __init__(self, state: State) -> None:
        self._state = state
        self._kept: list[tuple[int, list[ShmSegment]]] = []  # a user's, of one attachment

    def _charge(self, uid: int, segments: list[ShmSegment], sign: int) -> None:
        self._state.charge(uid, sign, sign * sum(each.memory.size for each in segments))

    def _keep(self, uid: int, segments: Iterable[ShmSegment]) -> None:
        if kept := _still_in_use(segments):
            self._kept.append((uid, kept))
            self._charge(uid, kept, 1)

    def remove(self, user: Credentials | None, segments: list[ShmSegment]) -> None:
        """In place of each one's `remove`. `user` is who may still have them."""
        for segment in segments:
            segment.unlink()
        if user and not user.is_admin:
            self._keep(user.uid, segments)
        else:
            for segment in segments:
                segment.close()

    def sweep(self) -> None:
        before, self._kept = self._kept, []
        for uid, segments in before:
            self._charge(uid, segments, -1)
            self._keep(uid, segments)
