/* A part of tiled.h: receiving, sending and waiting. */

#define TILED_STALLED_NS (10000 * TILED_MS)
#define TILED_SHORTEST_POLL_NS 20000 /* for what no tile tells us of */
#define TILED_LONGEST_POLL_NS (5 * TILED_MS)
#define TILED_LONGEST_WAIT_MS 250 /* a daemon that is killed wakes nobody */

static inline int tiled_interrupted(tiled_channel *channel) {
    return tiled_fail(channel, EINTR, "a signal ended the wait");
}

/* The longer it has waited, the longer it sleeps. */
static inline int64_t tiled_poll_interval(int64_t waited) {
    int64_t length = TILED_SHORTEST_POLL_NS + waited / 8;
    return length < TILED_LONGEST_POLL_NS ? length : TILED_LONGEST_POLL_NS;
}

static inline int tiled_pause(tiled_channel *channel, int64_t since, int64_t deadline) {
    int64_t now = tiled_now(), length = tiled_poll_interval(now - since);
    struct timespec pause = {0, 0};
    pause.tv_nsec = (long)(length < deadline - now ? length : deadline - now);
    return pause.tv_nsec > 0 && nanosleep(&pause, NULL) ? tiled_interrupted(channel) : 0;
}

static inline int tiled_check_open(tiled_channel *channel) {
    if (!channel->state) return tiled_fail(channel, EBADF, "the channel is closed. Attach again.");
    if (channel->state->ended == -ECHILD)
        return tiled_fail(channel, EBADF,
                          "the channel belongs to the parent process. Attach after the fork.");
    return channel->state->ended; /* `error` still says why */
}

static inline int tiled_check_can_receive(tiled_channel *channel) {
    int result = tiled_check_open(channel);
    if (result || channel->state->view->reader_count) return result;
    return tiled_fail(channel, EACCES, "a sender cannot receive. Attach as a consumer.");
}

/* `fds` has room for the doorbells and the link of each channel. */
static inline int tiled_sleep(tiled_channel *const *channels, int count, struct pollfd *fds,
                              int64_t since, int64_t deadline) {
    int64_t now = tiled_now(), length = TILED_LONGEST_WAIT_MS * TILED_MS;
    struct pollfd *next = fds;
    struct timespec patience;
    char rings[256];
    int which, index, is_closing = 0;
    /* No tile wakes an observer. */
    int uses_futex =
        count == 1 && !channels[0]->state->scratch && !tiled_is_down(channels[0]->state);
    for (which = 0; which < count && !uses_futex; which++) {
        struct tiled_state *state = channels[which]->state;
        tiled_view *view = state->view;
        if (tiled_is_down(state) || state->scratch)
            length = tiled_poll_interval(now - since);
        else if (!tiled_ask_to_be_woken(view))
            return 0;
        for (index = 0; index <= view->writer_count; index++, next++) {
            next->fd = index < view->writer_count ? view->writers[index].doorbell : view->link;
            next->events = POLLIN;
            if (tiled_is_down(state)) next->fd = -1;
        }
    }
    if (length > deadline - now) length = deadline - now;
    if (length <= 0) return 0;
    patience.tv_sec = (time_t)(length / 1000000000);
    patience.tv_nsec = (long)(length % 1000000000);
    if (uses_futex) {
        channels[0]->state->next_look = 0;
        return tiled_sleep_on_futex(channels[0]->state, &patience) ? tiled_interrupted(channels[0])
                                                                   : 0;
    }
    if (ppoll(fds, (nfds_t)(next - fds), &patience, NULL) < 0)
        return tiled_interrupted(channels[0]);
    for (next = fds, which = 0; which < count; which++, next++) {
        struct tiled_state *state = channels[which]->state;
        for (index = 0; index < state->view->writer_count; index++, next++)
            is_closing |= next->revents && recv(next->fd, rings, sizeof rings, MSG_DONTWAIT) <= 0;
        if (next->revents) state->next_look = 0;
    }
    /* The daemon closes doorbells before the link, and that must not make us spin. */
    return is_closing ? tiled_pause(channels[0], 0, deadline) : 0;
}

/* Returns how many have packets. */
static inline int tiled_look(tiled_channel *const *channels, int count, uint8_t *ready,
                             int64_t now) {
    int which, result, found = 0;
    for (which = 0; which < count; which++) {
        struct tiled_state *state = channels[which]->state;
        if (!tiled_is_ready(state) && (tiled_is_down(state) || now >= state->next_look)) {
            state->next_look = now + TILED_RETRY_NS;
            if ((result = tiled_reconnect(channels[which]))) {
                memset(ready, 0, (size_t)count);
                ready[which] = 1;
                return result;
            }
        }
        found += ready[which] = (uint8_t)tiled_is_ready(state);
    }
    return found;
}

TILED_API int tiled_wait_any(tiled_channel *const *channels, int count, uint8_t *ready,
                             int timeout_ms) {
    struct pollfd few[1 + TILED_MAX_TILES], *fds = few;
    int64_t since = tiled_now(), now = since, deadline = tiled_after(since, timeout_ms);
    int which, result;
    if (count < 1) return -EINVAL;
    memset(ready, 0, (size_t)count);
    for (which = 0; which < count; which++) {
        if ((result = tiled_check_can_receive(channels[which]))) {
            ready[which] = 1;
            return result;
        }
        tiled_announce(channels[which]->state);
    }
    for (; !(result = tiled_look(channels, count, ready, now)) && now < deadline;
         now = tiled_now()) {
        if (count > 1 && fds == few) fds = (struct pollfd *)malloc((size_t)count * sizeof few);
        result = fds ? tiled_sleep(channels, count, fds, since, deadline)
                     : tiled_fail(channels[0], ENOMEM, "out of memory");
        if ((ready[0] = result != 0)) break;
    }
    if (fds != few) free(fds);
    for (which = 0; which < count; which++) tiled_update_readiness(channels[which]->state);
    return result;
}

TILED_API int tiled_wait(tiled_channel *channel, int timeout_ms) {
    uint8_t ready;
    return tiled_wait_any(&channel, 1, &ready, timeout_ms);
}

TILED_API int tiled_fd(tiled_channel *channel) {
    int result = tiled_check_can_receive(channel);
    if (result) return result;
    return channel->state->poller >= 0 ? channel->state->poller : tiled_open_poller(channel);
}

TILED_API int tiled_recv_batch(tiled_channel *channel, tiled_packet *packets, int limit,
                               int timeout_ms) {
    int result = tiled_check_open(channel);
    if (result) return result;
    if (limit < 1) return tiled_fail(channel, EINVAL, "limit must be at least 1, not %d", limit);
    tiled_announce(channel->state);
    do {
        tiled_release(channel);
        if ((result = tiled_take(channel->state, packets, limit))) {
            tiled_update_readiness(channel->state);
            break;
        }
    } while ((result = tiled_wait(channel, timeout_ms)) > 0);
    return result;
}

static inline int tiled_wait_for_room(tiled_channel *channel, int64_t since, int64_t deadline) {
    int result;
    tiled_announce(channel->state);
    if ((result = tiled_reconnect(channel))) return result;
    if (tiled_now() >= deadline)
        return tiled_fail(channel, ETIMEDOUT, "the tiles did not take what was sent in time");
    return tiled_pause(channel, since, deadline);
}

TILED_API int tiled_send(tiled_channel *channel, const void *payload, size_t length,
                         const tiled_address *to, int flags, int timeout_ms) {
    struct tiled_state *state = channel->state;
    int64_t since = 0;
    int result = tiled_check_open(channel);
    if (result || (state->is_unheard && (result = tiled_reconnect(channel)))) return result;
    if (!state->view->writer_count)
        return tiled_fail(channel, EACCES, "an observer cannot send. Attach as a consumer.");
    if (length > (size_t)channel->max_datagram)
        return tiled_fail(channel, EMSGSIZE,
                          "a payload of %zu bytes is above the channel's max_datagram of %d.",
                          length, (int)channel->max_datagram);
    if (!to->port) return tiled_fail(channel, EINVAL, "port 0 cannot be sent to");
    while (!tiled_put(state, payload, length, to)) {
        if (!since) since = tiled_now();
        result = tiled_wait_for_room(channel, since, tiled_after(since, timeout_ms));
        if (result) return result;
    }
    if (!(flags & TILED_MORE) || ++state->held_back == TILED_ANNOUNCE_EVERY) {
        tiled_announce(state);
        if (state->is_unheard) tiled_reconnect(channel); /* the next call has the failure */
    }
    return 0;
}

TILED_API int tiled_reply(tiled_channel *channel, const tiled_packet *packet, const void *payload,
                          size_t length, int flags, int timeout_ms) {
    tiled_address to = tiled_source(packet);
    return tiled_send(channel, payload, length, &to, flags, timeout_ms);
}

/* Gives up at `deadline`, or when a running daemon has taken nothing for `stalled`. */
static inline int tiled_drain(tiled_channel *channel, int64_t deadline, int64_t stalled) {
    int64_t since = 0, before = 0, unsent;
    int result = tiled_check_open(channel);
    while (!result && (unsent = tiled_view_unsent(channel->state->view))) {
        if (unsent != before || tiled_is_down(channel->state)) since = tiled_now();
        before = unsent;
        result = tiled_wait_for_room(channel, since, stalled ? since + stalled : deadline);
    }
    return result;
}

TILED_API int tiled_flush(tiled_channel *channel, int timeout_ms) {
    return tiled_drain(channel, tiled_after(tiled_now(), timeout_ms), 0);
}

TILED_API int64_t tiled_lost(const tiled_channel *channel) {
    const struct tiled_state *state = channel->state;
    return state ? state->lost + tiled_view_lost(state->view) : 0;
}

TILED_API int64_t tiled_upstream_lost(const tiled_channel *channel) {
    const struct tiled_state *state = channel->state;
    if (!state) return 0;
    return state->upstream_lost + TILED_LOAD(state->view->status->upstream_lost, RELAXED);
}

TILED_API int64_t tiled_send_drops(const tiled_channel *channel) {
    const struct tiled_state *state = channel->state;
    return state ? state->send_drops + tiled_view_send_drops(state->view) : 0;
}
