"""What one interface lost before its tiles, since the daemon started. Sockets count their own."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from tiled.abi.counters import BY_FAST, Counters
from tiled.providers.base import Link
from tiled.supervisor.plan import probe_of
from tiled.supervisor.workers.process import WorkerProcess


class UpstreamLosses:
    def __init__(
        self, provider: str, link: Callable[[], Link | None], counters: Sequence[Counters]
    ) -> None:
        self._provider, self._link, self._counters = provider, link, counters
        self._settled: Counter[str] = Counter()
        self._card = self._read_card()
        self._worker: WorkerProcess | None = None
        self._received_before = self._flagged = 0

    def _received(self) -> int:
        return sum(each.rx_packets[BY_FAST] for each in self._counters)

    def _read_card(self) -> dict[str, int]:
        link = self._link()
        if link and self._provider != "socket":
            with suppress(OSError):
                losses: dict[str, int] = probe_of(self._provider).upstream(link)
                return losses
        return {}

    def ask_card(self) -> None:
        """A card's own counters start again when it is reset."""
        for reason, count in self._read_card().items():
            before = self._card.get(reason, 0)
            self._settled[reason] += count - before if count >= before else count
            self._card[reason] = count

    def worker_begins(self, worker: WorkerProcess) -> None:
        self._worker, self._received_before = worker, self._received()

    def worker_ended(self) -> None:
        """Its queues went with it, and so did the counts that it had not reported yet."""
        if worker := self._worker:
            reached = self._received() - self._received_before + sum(worker.losses.values())
            self._settled.update(worker.losses, restart=max(0, worker.steered() - reached))
        self._worker = None

    def by_reason(self) -> Counter[str]:
        return self._settled + Counter(self._worker.losses if self._worker else {})

    def have_grown(self) -> bool:
        """Since the last call."""
        before, self._flagged = self._flagged, self.by_reason().total()
        return self._flagged > before
