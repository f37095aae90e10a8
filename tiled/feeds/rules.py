"""The rules for resets, as data: what to do with a packet, and when to believe a restart.

A *run* of a stream lasts from one reset or new session to the next. A packet that does not fit the
run opens a *doubt*. Its packets are held, and the run goes on, until the evidence of all lines
decides. In both tables the first row that fits applies. Compiled code and the tests' reference
model each work out the facts, and look them up here.
"""

from typing import Final, NamedTuple

QUIET_NS: Final = 2_000_000_000  # longer than heartbeats are apart, or than a line lags
BRIEF_NS: Final = 100_000_000
PRINTS: Final = 1024  # a run's first numbers, whose messages are remembered by a hash
# A line that has moved to a new run is back in the old one only with a number that is BIAS times
# nearer to that, and SLACK more. A short run's end is otherwise crossed by reordered packets.
BIAS, SLACK = 4, 32
BURST: Final = 4  # a retransmission is more than this many times as fast as its run was


class Rule(NamedTuple):
    when: int  # all of these facts
    unless: int  # and none of these
    then: int


# Facts about a packet. "Far" is by more than the format's `reorder`.
UNSTARTED: Final = 1 << 0  # it is the stream's first
OTHER_SESSION: Final = 1 << 1
HEARTBEAT: Final = 1 << 2
WANTED: Final = 1 << 3  # it has numbers that were neither delivered nor given up
FAR_AHEAD: Final = 1 << 4  # of every line
STEPS_BACK: Final = 1 << 5  # on its own line; or that line was silent, and now all others are
FAR_BACK: Final = 1 << 6
NEAR_FIRST: Final = 1 << 7  # near the number that a sender starts with
AT_FIRST: Final = 1 << 8  # that very number or a leap to near it, and not merely out of order
PAUSE: Final = 1 << 9  # the run has not moved for QUIET_NS
COPY: Final = 1 << 10  # the run had the same message under this number
DIFFERS: Final = 1 << 11  # the run had another
LEADER: Final = 1 << 12  # its line was at the front of the run
REPLAYED: Final = 1 << 13  # it continues what turned out to be a retransmission
GIVEN_UP: Final = 1 << 14  # it lies in the last long gap
OLD_RUN: Final = 1 << 15  # it belongs to the run before
BEYOND_OLD: Final = 1 << 16  # and continues that run, which was closed
FITS_DOUBT: Final = 1 << 17  # better than it fits the run
LAPS_DOUBT: Final = 1 << 18  # it starts the doubt's numbers again
STRONG_DOUBT: Final = 1 << 19  # the open doubt is PROVEN or LIKELY
FULL_DOUBT: Final = 1 << 20  # the open doubt has repeated the whole run
LEFT_RUN: Final = 1 << 21  # the run has stopped for a strong doubt, and it is not the run's
LAPPED: Final = 1 << 22  # it has just outrun a doubt, which was believed for that

BEGIN, TAKE, TAKE_OLD, IGNORE, JOIN, LAP, RESTART, JUMP, RESUME, RETURN = range(10)
PACKET_RULES: Final = (
    Rule(UNSTARTED, 0, BEGIN),
    # A line has outrun the open doubt, as in a short loop. Believe that, and look at it again.
    Rule(LAPS_DOUBT | STRONG_DOUBT, 0, LAP),
    Rule(LAPS_DOUBT | FULL_DOUBT, 0, LAP),
    Rule(LEFT_RUN, FITS_DOUBT | OLD_RUN, LAP),
    # A weak doubt takes nothing that the run can use.
    Rule(FITS_DOUBT | WANTED, STRONG_DOUBT | OTHER_SESSION | FAR_AHEAD | DIFFERS, TAKE),
    Rule(FITS_DOUBT, 0, JOIN),
    # The run before goes on, so its end may have been a wrong belief.
    Rule(OLD_RUN | BEYOND_OLD, 0, RESUME),
    Rule(OLD_RUN, 0, TAKE_OLD),
    Rule(OTHER_SESSION, 0, RESTART),
    # From the upper half of a counter, its first number looks like a jump ahead.
    Rule(FAR_AHEAD | NEAR_FIRST, 0, RESTART),
    Rule(FAR_AHEAD, 0, JUMP),
    Rule(DIFFERS, 0, RESTART),
    Rule(STEPS_BACK | LAPPED, 0, RESTART),
    Rule(STEPS_BACK | AT_FIRST | COPY, REPLAYED | FAR_BACK, RESTART),
    Rule(WANTED, 0, TAKE),
    Rule(REPLAYED, HEARTBEAT, IGNORE),
    Rule(STEPS_BACK | AT_FIRST, 0, RESTART),
    Rule(STEPS_BACK | NEAR_FIRST | PAUSE, 0, RESTART),
    # The numbers go on inside a long gap, so the jump over it may have been a wrong belief.
    Rule(GIVEN_UP, 0, RETURN),
    Rule(STEPS_BACK | FAR_BACK, 0, RESTART),
    Rule(0, 0, TAKE),  # a duplicate, a line that lags, or a retransmission
)

# Facts about a doubt.
CONTRADICTED: Final = 1 << 0  # the run moved on, more than `hold` after the doubt began
ABANDONED: Final = 1 << 1  # its lines have all gone back to the run
AGREED: Final = 1 << 2  # it has two packets, so it is not one wild one
IS_JUMP: Final = 1 << 3
PROVEN: Final = 1 << 4  # by a new session, or by other messages under the run's numbers
LIKELY: Final = 1 << 5  # no copies, and from the first number or after a pause; or a heartbeat
FROM_FIRST: Final = 1 << 6
ALL_LINES: Final = 1 << 7  # every live line has joined it
SEVERAL_LINES: Final = 1 << 8
BRIEFLY_QUIET: Final = 1 << 9  # the run has not moved for BRIEF_NS
QUIET: Final = 1 << 10  # nor for QUIET_NS; or we cannot wait
AFTER_PAUSE: Final = 1 << 11  # a leading line began it after a pause
CAUGHT_UP: Final = 1 << 12  # with the run's numbers
LONG: Final = 1 << 13  # it grew for QUIET_NS; with copies, steadily and on a leading line
FORCED: Final = 1 << 14  # memory is full, or the captures have ended
BIG: Final = 1 << 15  # a leading line took it beyond `reorder` numbers
COPIES: Final = 1 << 16  # it has messages that the run had
PACED: Final = 1 << 17  # its numbers came at most BURST times as fast as the run's; or FORCED
MAY_FILL: Final = 1 << 18  # it may have only numbers that the run lost, at its start or later

WAIT, BELIEVE, DROP = range(3)
DOUBT_RULES: Final = (
    Rule(CONTRADICTED, 0, DROP),
    Rule(ABANDONED | QUIET, 0, DROP),
    Rule(ABANDONED, 0, WAIT),
    Rule(IS_JUMP | AGREED, 0, BELIEVE),
    Rule(IS_JUMP | FORCED, 0, BELIEVE),
    Rule(PROVEN | AGREED | ALL_LINES, 0, BELIEVE),
    Rule(PROVEN | AGREED | QUIET, 0, BELIEVE),
    Rule(PROVEN | FROM_FIRST | QUIET, 0, BELIEVE),
    Rule(LIKELY | AGREED | ALL_LINES | SEVERAL_LINES, MAY_FILL, BELIEVE),
    Rule(LIKELY | AGREED | ALL_LINES | BRIEFLY_QUIET, MAY_FILL, BELIEVE),
    Rule(LIKELY | AGREED | QUIET, MAY_FILL, BELIEVE),
    Rule(LIKELY | AGREED | QUIET | PACED, 0, BELIEVE),
    # The rest may be a retransmission. These are too much for one: a capture played again, say.
    Rule(AGREED | CAUGHT_UP | FROM_FIRST | AFTER_PAUSE | PACED, 0, BELIEVE),
    Rule(AGREED | LONG | QUIET, CAUGHT_UP, BELIEVE),
    Rule(AGREED | BIG | QUIET | PACED, CAUGHT_UP | COPIES, BELIEVE),
    Rule(AGREED | BIG | AFTER_PAUSE | FORCED, CAUGHT_UP, BELIEVE),
    Rule(FORCED, 0, DROP),
    Rule(0, 0, WAIT),
)
