/* A part of tiled.h: the descriptor of tiled_fd. It is an epoll set of the doorbells, a flag for
 * what is still unread, and a timer that stands in for the tiles where they say nothing. */

#define TILED_TICK_NS 5000000

static inline int tiled_watch(const struct tiled_state *state, int operation, int fd) {
    struct epoll_event event;
    memset(&event, 0, sizeof event);
    event.events = EPOLLIN;
    return epoll_ctl(state->poller, operation, fd, &event);
}

/* Those of a daemon that has gone would be readable for ever. */
static inline void tiled_watch_view(struct tiled_state *state, int is_wanted) {
    int index, failed, operation = is_wanted ? EPOLL_CTL_ADD : EPOLL_CTL_DEL;
    if (state->poller < 0 || state->is_watched == is_wanted) return;
    failed = tiled_watch(state, operation, state->view->link);
    for (index = 0; index < state->view->writer_count; index++)
        failed |=
            tiled_watch(state, operation, state->view->writers[index].doorbell) && errno != EEXIST;
    state->is_watched = is_wanted && !(failed && errno != EEXIST);
}

/* After each receive and each wait. */
static inline void tiled_update_readiness(struct tiled_state *state) {
    tiled_view *view = state->view;
    char rings[256];
    eventfd_t count;
    int index, is_ready, must_tick;
    if (state->poller < 0 || (state->is_raised && tiled_is_ready(state))) return;
    tiled_watch_view(state, state->state == TILED_IS_ATTACHED);
    for (index = 0; index < view->writer_count; index++)
        if (!recv(view->writers[index].doorbell, rings, sizeof rings, MSG_DONTWAIT))
            state->next_look = 0; /* the daemon is going */
    is_ready = !tiled_ask_to_be_woken(view) || tiled_is_ready(state) || state->ended;
    if (is_ready && !state->is_raised) eventfd_write(state->flag, 1);
    if (!is_ready && state->is_raised) eventfd_read(state->flag, &count);
    state->is_raised = is_ready;
    must_tick = !state->is_watched || state->scratch;
    if (must_tick || state->is_ticking) {
        struct itimerspec tick = {{0, 0}, {0, 0}};
        tick.it_value.tv_nsec = must_tick ? TILED_TICK_NS : 0;
        timerfd_settime(state->timer, 0, &tick, NULL);
        state->is_ticking = must_tick;
    }
}

static inline void tiled_close_poller(struct tiled_state *state) {
    if (state->poller >= 0) close(state->poller);
    if (state->flag >= 0) close(state->flag);
    if (state->timer >= 0) close(state->timer);
    state->poller = state->flag = state->timer = -1;
}

static inline int tiled_open_poller(tiled_channel *channel) {
    struct tiled_state *state = channel->state;
    int code;
    if ((state->poller = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
        (state->flag = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) >= 0 &&
        (state->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)) >= 0 &&
        !tiled_watch(state, EPOLL_CTL_ADD, state->flag) &&
        !tiled_watch(state, EPOLL_CTL_ADD, state->timer)) {
        tiled_update_readiness(state);
        return state->poller;
    }
    code = errno;
    tiled_close_poller(state);
    return tiled_fail(channel, code, "cannot make a descriptor to wait on: %s", strerror(code));
}
