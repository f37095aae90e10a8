/* A tile that gathers packets while it naps, and two threads of a consumer that share one futex.
 * It follows tiled/tile/idling.py, tiled/ring/publishing.py and tiled/client/native/waiting.py.
 * The futex is changed only by atomic steps and under the kernel's lock, so it is no late word.
 * Each -DNO_... removes one step. */

#define PACKETS 3
#define THREADS 2
#define HEAD 0
#define WAKE_AT 1
#define WORDS 2
#define ALL_DRAINED(t) (is_drained(t, 0) && is_drained(t, 1))
#include "memory.pml"

byte arrived, head, announced, futex;
byte cursor, ticket, sleepers;
#define wanted_least (finished[0] -> (finished[1] -> PACKETS : 2) : 1)
bool finished[THREADS], locked, has_unwoken, asleep[THREADS];

proctype card() {
    do :: arrived < PACKETS -> arrived++ :: break od
}

inline announce() {
    if
    :: announced < head ->
        announced = head;
        release(HEAD, head);
#ifndef NO_TILE_FENCE
        fence();
#endif
        if
        :: futex > 0 && head >= visible[WAKE_AT] ->
#ifndef NO_TICKET_TAKEN
            futex = 0;
#endif
            atomic { if :: asleep[0] -> asleep[0] = false :: asleep[1] -> asleep[1] = false :: else fi }
        :: else
        fi
    :: else
    fi
}

proctype tile() {
    bool is_gathering;
    byte naps;
    do
    :: head < arrived -> head++; if :: !is_gathering -> announce() :: else fi
    :: else ->
#ifndef NO_ANNOUNCING_WHEN_IDLE
        announce();
#endif
        if
        :: naps < 2 -> naps++; is_gathering = true  /* it ends by itself */
        :: true -> is_gathering = false; end: head < arrived  /* armed */
        fi
    od
}

inline lock() { atomic { !locked -> locked = true } }

inline pass_on_wake_up() {
    found = futex;
#ifndef NO_PASSING_ON
    if
    :: has_unwoken && found != ticket -> d_step { has_unwoken = false; asleep[0] = false; asleep[1] = false }
    :: else
    fi
#endif
}

/* The first takes one packet, and the second two at once. */
proctype thread(byte me) {
    byte found, mine;
    lock();
    do
    :: visible[HEAD] - cursor > me -> cursor = cursor + me + 1; break
    :: else ->
        pass_on_wake_up();
#ifndef NO_SINGLE_LOOK
#else
        found = futex;
#endif
        if
        :: sleepers > 0 && found == ticket ->
#ifndef NO_LOWER_WISH
            if :: cursor + me + 1 < visible[WAKE_AT] -> store(WAKE_AT, cursor + me + 1) :: else fi;
#endif
            mine = ticket
        :: else ->
            store(WAKE_AT, cursor + me + 1);
            ticket++;
            has_unwoken = true;
            fence();
            atomic { if :: futex == found -> futex = ticket; mine = ticket :: else -> mine = 0 fi }
        fi;
        fence();
        if
#ifndef NO_SECOND_LOOK
        :: mine > 0 && visible[HEAD] - cursor <= me ->
#else
        :: mine > 0 ->
#endif
            sleepers++;
            locked = false;
            atomic { asleep[me] = (futex == mine) };
end:        !asleep[me];
            lock();
            sleepers--
        :: else
        fi;
        pass_on_wake_up();
        atomic { if :: !sleepers && futex == ticket -> futex = 0 :: else fi }
    od;
    finished[me] = true;
    locked = false
}

init {
    atomic { run drain(0); run drain(1); run card(); run tile(); run thread(0); run thread(1) }
    timeout;  /* nobody can move */
    assert(cursor + wanted_least > arrived)  /* so nobody sleeps who could go on */
}
