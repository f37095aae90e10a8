/* A receive ring with its tile, its consumer and an observer, and the consumer's doorbell.
 * It follows tiled/ring/publishing.py and tiled/ring/reading.py.
 * Each -DNO_... removes one step. */

#define DEPTH 2
#define PACKETS 4
#define BUSY 100
#define HEAD 0
#define CURSOR 1
#define ASLEEP 2
#define SEQUENCE(n) (3 + (n) % DEPTH)
#define DATA(n) (5 + (n) % DEPTH)
#define WORDS 7
#define ALL_DRAINED(t) (is_drained(t, 0) && is_drained(t, 1) && is_drained(t, 2) && \
    is_drained(t, 3) && is_drained(t, 4) && is_drained(t, 5) && is_drained(t, 6))
#include "memory.pml"

byte head, cursor, dropped;
bool doorbell;

proctype tile() {
    byte limit = DEPTH, woken_for, ticket;
    do
    :: head + dropped == PACKETS -> break
    :: else ->
        if :: head == limit -> limit = visible[CURSOR] + DEPTH :: else fi;
        if
#ifndef NO_LIMIT
        :: head == limit -> dropped++
#endif
        :: else ->
#ifndef NO_BUSY_MARK
            store(SEQUENCE(head), BUSY);
#endif
#ifndef NO_MARK_FENCE
            fence();
#endif
            store(DATA(head), head + 1);
            release(SEQUENCE(head), head);
            head++;
            release(HEAD, head);
#ifndef NO_TILE_FENCE
            fence();
#endif
            ticket = visible[ASLEEP];
            if :: ticket != woken_for -> woken_for = ticket; doorbell = true :: else fi
        fi
    od
}

proctype consumer() {
    byte ticket;
    do
    :: cursor < visible[HEAD] ->
        assert(visible[DATA(cursor)] == cursor + 1);  /* whole, and not overwritten */
        cursor++;
        release(CURSOR, cursor)
    :: else ->
        ticket++;
        store(ASLEEP, ticket);
#ifndef NO_CONSUMER_FENCE
        fence();
#endif
        if
        :: cursor < visible[HEAD]
        :: else -> end: doorbell -> doorbell = false
        fi
    od
}

proctype observer() {
    byte wanted, seen;
    select (wanted : 0 .. 1);
end:
    wanted < visible[HEAD];
    seen = visible[DATA(wanted)];
    if :: visible[SEQUENCE(wanted)] == wanted -> assert(seen == wanted + 1) :: else fi
}

init {
    byte word;
    atomic {
        for (word : 0 .. WORDS - 1) { run drain(word) }
        run tile(); run consumer(); run observer()
    }
    timeout;  /* nobody can move */
    assert(cursor == head && head + dropped == PACKETS)  /* so no wake-up was lost */
}
