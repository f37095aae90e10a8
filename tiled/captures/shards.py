"""Attaches to every shard of the channels that are recorded, as reloads add and remove them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Final, Self

from tiled.errors import ChannelClosed, NoDaemon, TiledError, UnknownChannel
from tiled.port import Channel, port_of

LOOKS: Final = 100  # for a moment in which no packet comes


class Shards:
    """`attach` is `tiled.attach`, with the run directory given."""

    def __init__(self, names: Sequence[str], attach: Callable[..., Channel]) -> None:
        self._attach, self._stack = attach, ExitStack()
        self._attached: dict[str, dict[int, Channel]] = {name: {} for name in names}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.push(self)
            for name in self._attached:
                for shard in range(1, self._consume(name, 0).shards):
                    self._consume(name, shard)
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def channels(self) -> list[Channel]:
        return [channel for shards in self._attached.values() for channel in shards.values()]

    def _consume(self, name: str, shard: int) -> Channel:
        channel = self._stack.enter_context(self._attach(name, shard=shard, copy=True))
        self._attached[name][shard] = channel
        return channel

    def added(self) -> Iterator[tuple[Channel, int]]:
        """Attach to the shards that are new. Each comes with how many packets it had before."""
        for name, shards in self._attached.items():
            count = shards[0].shards
            for shard in {*range(count)} - {*shards} if count > len(shards) else ():
                with suppress(UnknownChannel, NoDaemon):  # another reload came, or a restart
                    with self._attach(name, shard=shard, observe=True) as observer:
                        channel = self._consume(name, shard)
                        missed = _head_start(observer, channel)
                    yield channel, missed

    def was_removed(self, channel: Channel, error: TiledError) -> bool:
        """Whether this error means only that a reload left fewer shards. Shard 0 always stays."""
        shards = self._attached[channel.name]
        shard = next(number for number, each in shards.items() if each is channel)
        if shard and isinstance(error, ChannelClosed):
            del shards[shard]
        return shard not in shards


def _head_start(observer: Channel, consumer: Channel) -> int:
    """How many of the shard's packets a consumer that has read none yet will never hear of."""
    for _ in range(LOOKS):
        before = port_of(observer).arrived
        missed = before - port_of(consumer).unread() - consumer.lost
        if port_of(observer).arrived == before:
            break
    return max(missed, 0)
