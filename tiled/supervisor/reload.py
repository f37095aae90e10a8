"""Applies a changed config: all of it, or none."""

from collections.abc import Iterator
from contextlib import ExitStack

from tiled.config import Config
from tiled.config.consistency import check_channels
from tiled.config.values import Invalid
from tiled.errors import ConfigError
from tiled.supervisor.consumers import Consumers
from tiled.supervisor.state.access import Access


def _needing_restart(old: Config, new: Config) -> Iterator[str]:
    for key in "run_dir", "user", "sandbox":
        if getattr(old.daemon, key) != getattr(new.daemon, key):
            yield f"daemon.{key}"
    if old.metrics != new.metrics:
        yield "metrics.listen"
    if [each.name for each in old.interface] != [each.name for each in new.interface]:
        yield "the list of interfaces"
        return
    for before, after in zip(old.interface, new.interface, strict=True):
        changed = (
            key for key in before.__struct_fields__ if getattr(before, key) != getattr(after, key)
        )
        yield from (f"interface.{before.name!r}.{key}" for key in changed)


def reload(consumers: Consumers, old: Config, new: Config) -> dict[str, list[str]]:
    """Returns the names of the channels that were added, changed, remade and removed."""
    if keys := list(_needing_restart(old, new)):
        raise ConfigError(
            f"a change of {', '.join(keys)} needs a restart, so nothing was reloaded. "
            "Restart the daemon, or undo that change."
        )
    channels, access = consumers.channels, Access(new.daemon)
    running = {name: each for name, each in channels.by_name.items() if each.owner is None}
    opened = [each.config for each in channels.by_name.values() if each.owner is not None]

    # A channel whose text is the same keeps its defaults, even if an MTU has changed since.
    same = set(old.channel) & set(new.channel)
    settled = channels.settle([each for each in new.channel if each not in same], float("inf"))
    kept = [running[each.name].config for each in new.channel if each in same]
    try:
        check_channels([*kept, *settled, *opened], len(new.interface))
    except Invalid as error:
        raise ConfigError(f"channel: {error}") from None
    with ExitStack() as undo:
        prepared = [channels.prepare(config, undo) for config in (*kept, *settled)]
        undo.pop_all()

    continuing = {each.config.name for each in prepared if channels.continues(each)}
    names = {each.name for each in settled}
    report = {
        "added": sorted(names - running.keys()),
        "changed": sorted(names & continuing),
        "remade": sorted((names & running.keys()) - continuing),
        "removed": sorted(running.keys() - {each.name for each in new.channel}),
    }
    removed = [channel for name, channel in running.items() if name not in continuing]
    for channel in removed:
        consumers.remove_all(channel)
    channels.commit(prepared, removed)
    channels.sweep_retired()

    consumers.access = access
    for channel, consumer in consumers:
        if consumer.state == "gone":
            continue
        if consumer.label.bound and not access.may_bind(consumer.label.peer):
            consumers.release(channel, consumer)
        elif not consumers.may_stay(channel, consumer):
            consumers.forget(channel, consumer)
    return report
