/* A part of tiled.h: closing a process's channels in the child of its fork.
 *
 * A child that kept their descriptors or the status block would keep a dead parent's name and
 * ports.
 */

struct tiled_open_channels {
    struct tiled_state *first;
    char is_locked, is_registered;
};

static inline struct tiled_open_channels *tiled_channels(void) {
    static struct tiled_open_channels channels;
    return &channels;
}

static inline void tiled_lock_list(struct tiled_open_channels *channels) {
    while (__atomic_test_and_set(&channels->is_locked, __ATOMIC_ACQUIRE)) sched_yield();
}

static inline void tiled_lock_channels(void) { tiled_lock_list(tiled_channels()); }

static inline void tiled_unlock_channels(void) {
    __atomic_clear(&tiled_channels()->is_locked, __ATOMIC_RELEASE);
}

/* The rings stay, since the child may still read the last batch. */
static inline void tiled_disown_view(tiled_view *view) {
    int index;
    if (!view) return;
    if (view->status_fd >= 0) close(view->status_fd);
    view->status_fd = -1;
    tiled_view_hang_up(view);
    for (index = 0; index < 2; index++)
        mmap(view->segments[index]->range, view->segments[index]->size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

static inline void tiled_disown_channels(void) {
    struct tiled_state *state;
    for (state = tiled_channels()->first; state; state = state->next) {
        state->state = tiled_steps[state->state][TILED_ON_FORKED].state;
        state->ended = -ECHILD;
        tiled_stop_asking(state);
        tiled_close_poller(state);
        tiled_disown_view(state->view);
        tiled_disown_view(state->backlog);
        tiled_disown_view(state->retired);
    }
    tiled_unlock_channels();
}

static inline void tiled_note_open(struct tiled_state *state) {
    struct tiled_open_channels *channels = tiled_channels();
    if (!__atomic_test_and_set(&channels->is_registered, __ATOMIC_RELAXED))
        pthread_atfork(tiled_lock_channels, tiled_unlock_channels, tiled_disown_channels);
    tiled_lock_channels();
    state->next = channels->first;
    channels->first = state;
    state->listed_in = channels;
    tiled_unlock_channels();
}

/* Each file that includes tiled.h has a list of its own, and any may close a channel. */
static inline void tiled_note_closed(struct tiled_state *state) {
    struct tiled_open_channels *channels = state->listed_in;
    struct tiled_state **link;
    if (!channels) return;
    tiled_lock_list(channels);
    for (link = &channels->first; *link != state;) link = &(*link)->next;
    *link = state->next;
    __atomic_clear(&channels->is_locked, __ATOMIC_RELEASE);
}
