/* A send ring, and a tile that may park its sender whenever the ring is empty.
 * It follows tiled/tile/send.py and tiled/ring/writing.py. Each -DNO_... removes one step. */

#define PACKETS 4
#define HEAD 0
#define PARKED 1
#define WORDS 2
#define ALL_DRAINED(t) (is_drained(t, 0) && is_drained(t, 1))
#include "memory.pml"

byte tail;
bool doorbell;

proctype consumer() {
    byte head, rang_for, ticket;
    do
    :: head == PACKETS -> break
    :: else ->
        head++;
        release(HEAD, head);
#ifndef NO_CONSUMER_FENCE
        fence();
#endif
        ticket = visible[PARKED];
        if :: ticket != rang_for -> rang_for = ticket; doorbell = true :: else fi
    od
}

proctype tile() {
    byte ticket;
    do
    :: tail < visible[HEAD] -> tail++
    :: else ->
        ticket++;
        store(PARKED, ticket);
#ifndef NO_TILE_FENCE
        fence();
#endif
        if
#ifndef NO_SECOND_LOOK
        :: tail < visible[HEAD]
#endif
        :: else -> end: doorbell -> doorbell = false
        fi
    od
}

init {
    atomic { run drain(HEAD); run drain(PARKED); run tile(); run consumer() }
    timeout;
    assert(tail == PACKETS)
}
