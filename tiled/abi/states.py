"""A consumer's states, and every step from one to another. Nothing here does any I/O.

The Python client runs this table, and `tiled.h` has a copy that is written from it.
"""

from enum import IntEnum
from typing import Final


class State(IntEnum):
    ATTACHED = 0
    OUTAGE = 1  # the daemon has hung up. The consumer reads on, and its sends wait.
    RESUMING = 2  # a daemon has its request to come back
    ENDED = 3


class Event(IntEnum):
    CUT_OFF = 0  # the control connection has ended
    RETRY_DUE = 1
    OVERDUE = 2  # the outage has outlasted `reconnect`
    RESUMED = 3  # the daemon has the same rings and blocks
    HANDED_OVER = 4  # the channel was remade, and the new rings go on where the old ones end
    ADMITTED = 5  # the daemon kept no place, and has given a new one
    REFUSED_FOR_NOW = 6  # or no daemon was there, or it hung up too
    REFUSED_FOR_GOOD = 7
    CLOSED = 8
    FORKED = 9  # and this is the child


class Action(IntEnum):
    NOTHING = 0
    BEGIN_OUTAGE = 1  # count it, and stop listening to the doorbells
    ASK = 2  # connect, and send the request
    FAIL_CALL = 3  # with DaemonGone. A later call tries again.
    RECONNECT = 4  # use the new descriptors, and ring each doorbell
    TAKE_OVER = 5  # move the unsent datagrams, and read the old rings to their end first
    START_AFRESH = 6  # move the unsent datagrams, and count the unread packets as lost
    PAUSE = 7  # before the next try
    GIVE_UP = 8  # count the unread packets as lost, and detach
    DETACH = 9
    DISOWN = 10  # drop the descriptors and the memory, and leave the place to the parent


_ENDINGS: Final = {
    Event.CLOSED: (State.ENDED, Action.DETACH),
    Event.FORKED: (State.ENDED, Action.DISOWN),
}
_STEPS: Final = {
    State.ATTACHED: {Event.CUT_OFF: (State.OUTAGE, Action.BEGIN_OUTAGE), **_ENDINGS},
    State.OUTAGE: {
        Event.RETRY_DUE: (State.RESUMING, Action.ASK),
        Event.OVERDUE: (State.OUTAGE, Action.FAIL_CALL),
        **_ENDINGS,
    },
    State.RESUMING: {
        Event.RESUMED: (State.ATTACHED, Action.RECONNECT),
        Event.HANDED_OVER: (State.ATTACHED, Action.TAKE_OVER),
        Event.ADMITTED: (State.ATTACHED, Action.START_AFRESH),
        Event.REFUSED_FOR_NOW: (State.OUTAGE, Action.PAUSE),
        Event.REFUSED_FOR_GOOD: (State.ENDED, Action.GIVE_UP),
        Event.OVERDUE: (State.RESUMING, Action.FAIL_CALL),
        **_ENDINGS,
    },
    State.ENDED: {},
}

# The errors that may pass, by their names in `tiled.errors`. Any other refusal is for good.
PASSING: Final = ("NoDaemon", "Timeout", "InUse", "ResourceError")


def step(state: State, event: Event) -> tuple[State, Action]:
    """An event that the table lacks changes nothing: another thread has dealt with it."""
    return _STEPS[state].get(event, (state, Action.NOTHING))
