/* A part of tiled.h: attaching, waiting, and coming back after an outage. */

#define TILED_MS INT64_C(1000000)
#define TILED_RETRY_NS (20 * TILED_MS)
#define TILED_STALLED_NS (10000 * TILED_MS)
#define TILED_SHORTEST_POLL_NS 20000 /* for what no tile tells us of */
#define TILED_LONGEST_POLL_NS (5 * TILED_MS)
#define TILED_LONGEST_WAIT_MS 1000 /* a backstop only: every event has its wake-up */
#define TILED_REQUEST_ROOM 640     /* for the keys, the numbers and an account to resume */

static inline int64_t tiled_now(void) { return tiled_clock(CLOCK_MONOTONIC); }

static inline int64_t tiled_after(int64_t start, int timeout_ms) {
    return timeout_ms < 0 ? INT64_MAX : start + timeout_ms * TILED_MS;
}

static inline int tiled_interrupted(tiled_channel *channel) {
    return tiled_fail(channel, EINTR, "a signal ended the wait");
}

/* The longer it has waited, the longer it sleeps. */
static inline int tiled_pause(tiled_channel *channel, int64_t since, int64_t deadline) {
    int64_t now = tiled_now(), length = TILED_SHORTEST_POLL_NS + (now - since) / 8;
    struct timespec pause = {0, 0};
    if (length > TILED_LONGEST_POLL_NS) length = TILED_LONGEST_POLL_NS;
    pause.tv_nsec = (long)(length < deadline - now ? length : deadline - now);
    return pause.tv_nsec > 0 && nanosleep(&pause, NULL) ? tiled_interrupted(channel) : 0;
}

static inline int tiled_check_open(tiled_channel *channel) {
    if (!channel->state) return tiled_fail(channel, EBADF, "the channel is closed. Attach again.");
    return channel->state->ended; /* `error` still says why */
}

/* The new daemon did not take over our account. What no tile took goes to it all the same. */
static inline void tiled_start_afresh(tiled_channel *channel, tiled_view *old) {
    struct tiled_state *state = channel->state;
    int index;
    state->lost += tiled_view_lost(old);
    state->upstream_lost += TILED_LOAD(old->account->upstream_lost, RELAXED);
    if (tiled_has_unread(old))
        for (index = 0; index < state->view->reader_count; index++)
            state->view->readers[index].after_loss = TILED_AFTER_LOSS;
    state->send_drops += tiled_view_send_drops(old);
    for (index = 0; index < old->reader_count; index++)
        state->lost += tiled_unread(&old->readers[index], INT64_MAX);
    for (index = 0; index < old->writer_count; index++) {
        const tiled_writer *writer = &old->writers[index];
        int64_t position = TILED_LOAD(writer->account->send_taken, RELAXED);
        while (position < writer->head) {
            const struct tiled_record *record = tiled_record_at(old, writer, position);
            tiled_address to;
            memset(&to, 0, sizeof to);
            memcpy(&to, record, offsetof(struct tiled_record, length));
            state->send_drops += !tiled_put(state, record + 1, (size_t)record->length, &to);
            position += tiled_record_size(record->length);
        }
    }
}

static inline void tiled_move_to(tiled_channel *channel, tiled_view *view) {
    struct tiled_state *state = channel->state;
    tiled_view *old = state->view;
    int index;
    state->view = view;
    state->down_since = state->next_reader = state->is_unheard = 0;
    if (view->is_resumed) { /* the same rings and the same desk */
        for (index = 0; index < view->reader_count; index++) {
            view->readers[index].cursor = view->readers[index].head = old->readers[index].cursor;
            view->readers[index].dropped_before = old->readers[index].dropped_before;
            view->readers[index].after_loss = old->readers[index].after_loss;
        }
        for (index = 0; index < view->writer_count; index++) {
            view->writers[index].head = old->writers[index].head;
            state->unannounced |= (uint64_t)1 << index;
        }
    } else {
        state->unreleased = state->unannounced = 0;
        tiled_start_afresh(channel, old);
    }
    tiled_announce(state);
    tiled_view_disconnect(old);
    if (state->retired)
        tiled_view_free(old);
    else
        state->retired = old;
}

/* Notices an outage, and tries to come back. Fails once that has taken too long. */
static inline int tiled_mind_the_daemon(tiled_channel *channel) {
    struct tiled_state *state = channel->state;
    struct pollfd link = {state->view->link, POLLIN, 0};
    int64_t now = tiled_now();
    tiled_view *view = NULL;
    int result, is_late;
    if (!state->down_since) {
        /* The daemon says nothing after its reply, so anything at all is the end. */
        if (poll(&link, 1, 0) <= 0) return 0;
        state->down_since = state->next_try = now;
        state->is_unheard = 1;
        channel->outages++;
    }
    is_late = now >= tiled_after(state->down_since, state->reconnect_ms);
    if (now < state->next_try && !is_late) return 0;
    result = tiled_view_open(channel, state->run_dir, state->request, state->view, &view);
    if (!result) {
        tiled_move_to(channel, view);
        return 0;
    }
    if (result == -ENOENT)
        result = tiled_fail(channel, EBADF, "the channel was removed from the daemon's config.");
    if (result == -EBADF || result == -EACCES || result == -EPROTO || result == -EINVAL)
        return state->ended = result;
    state->next_try = tiled_now() + TILED_RETRY_NS;
    if (!is_late) return 0;
    return tiled_fail(channel, ECONNRESET, "the daemon went away and was not back within %d ms: %s",
                      state->reconnect_ms, strerror(-result));
}

static inline int tiled_sleep(tiled_channel *channel, int64_t deadline) {
    tiled_view *view = channel->state->view;
    struct pollfd fds[1 + TILED_MAX_TILES];
    int64_t left = (deadline - tiled_now() - 1) / TILED_MS + 1;
    char rings[256];
    int index;
    TILED_STORE(view->desk->asleep, TILED_LOAD(view->desk->asleep, RELAXED) + 1, RELAXED);
    /* Pairs with the fence between the tile's head and its look at `asleep`. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (left <= 0 || tiled_has_unread(view)) return 0;
    for (index = 0; index <= view->writer_count; index++) {
        fds[index].fd = index < view->writer_count ? view->writers[index].doorbell : view->link;
        fds[index].events = POLLIN;
    }
    if (left > TILED_LONGEST_WAIT_MS) left = TILED_LONGEST_WAIT_MS;
    if (poll(fds, (nfds_t)index, (int)left) < 0) return tiled_interrupted(channel);
    for (index = 0; index < view->writer_count; index++) {
        /* The daemon closes doorbells before the link, and that must not make us spin. */
        if (fds[index].revents && recv(fds[index].fd, rings, sizeof rings, MSG_DONTWAIT) <= 0)
            return tiled_pause(channel, 0, deadline);
    }
    if (fds[index].revents) channel->state->next_look = 0;
    return 0;
}

TILED_API int tiled_wait(tiled_channel *channel, int timeout_ms) {
    struct tiled_state *state = channel->state;
    int64_t since = tiled_now(), now = since, deadline = tiled_after(since, timeout_ms);
    int result = tiled_check_open(channel);
    if (result) return result;
    if (!state->view->reader_count)
        return tiled_fail(channel, EACCES, "a sender cannot receive. Attach as a consumer.");
    tiled_announce(state);
    for (; !tiled_has_unread(state->view); now = tiled_now()) {
        if (state->down_since || now >= state->next_look) {
            state->next_look = now + TILED_RETRY_NS;
            if ((result = tiled_mind_the_daemon(channel))) return result;
        }
        if (now >= deadline) return tiled_has_unread(state->view);
        if (state->down_since || state->scratch) /* no tile wakes an observer */
            result = tiled_pause(channel, since, deadline);
        else
            result = tiled_sleep(channel, deadline);
        if (result) return result;
    }
    return 1;
}

TILED_API int tiled_recv_batch(tiled_channel *channel, tiled_packet *packets, int limit,
                               int timeout_ms) {
    int result = tiled_check_open(channel);
    if (result) return result;
    if (limit < 1) return tiled_fail(channel, EINVAL, "limit must be at least 1, not %d", limit);
    tiled_announce(channel->state);
    do {
        tiled_release(channel);
        if ((result = tiled_take(channel->state, packets, limit))) break;
    } while ((result = tiled_wait(channel, timeout_ms)) > 0);
    return result;
}

static inline int tiled_wait_for_room(tiled_channel *channel, int64_t since, int64_t deadline) {
    int result;
    tiled_announce(channel->state);
    if ((result = tiled_mind_the_daemon(channel))) return result;
    if (tiled_now() >= deadline)
        return tiled_fail(channel, ETIMEDOUT, "the tiles did not take what was sent in time");
    return tiled_pause(channel, since, deadline);
}

TILED_API int tiled_send(tiled_channel *channel, const void *payload, size_t length,
                         const tiled_address *to, int flags, int timeout_ms) {
    struct tiled_state *state = channel->state;
    int64_t since = 0;
    int result = tiled_check_open(channel);
    if (result || (state->is_unheard && (result = tiled_mind_the_daemon(channel)))) return result;
    if (!state->view->writer_count)
        return tiled_fail(channel, EACCES, "an observer cannot send. Attach as a consumer.");
    if (length > (size_t)channel->max_datagram)
        return tiled_fail(channel, EMSGSIZE,
                          "a payload of %zu bytes is above the channel's max_datagram of %d.",
                          length, (int)channel->max_datagram);
    if (!to->port) return tiled_fail(channel, EINVAL, "port 0 cannot be sent to");
    if (to->scope & TILED_SEND_HAS_TOS && !(state->view->account->features & TILED_TAKES_TOS))
        return tiled_fail(channel, EPROTO, "this daemon is too old to set a TOS. Upgrade it.");
    while (!tiled_put(state, payload, length, to)) {
        if (!since) since = tiled_now();
        result = tiled_wait_for_room(channel, since, tiled_after(since, timeout_ms));
        if (result) return result;
    }
    if (!(flags & TILED_MORE) || ++state->held_back == TILED_ANNOUNCE_EVERY) {
        tiled_announce(state);
        if (state->is_unheard) tiled_mind_the_daemon(channel); /* the next call has the failure */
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
        if (unsent != before || channel->state->down_since) since = tiled_now();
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
    return state->upstream_lost + TILED_LOAD(state->view->account->upstream_lost, RELAXED);
}

TILED_API int64_t tiled_send_drops(const tiled_channel *channel) {
    const struct tiled_state *state = channel->state;
    return state ? state->send_drops + tiled_view_send_drops(state->view) : 0;
}

static inline void tiled_state_free(tiled_channel *channel) {
    struct tiled_state *state = channel->state;
    tiled_view_free(state->view);
    free(state->scratch);
    free(state->request);
    free(state);
    channel->state = NULL;
}

TILED_API void tiled_close(tiled_channel *channel) {
    struct pollfd link = {-1, POLLIN, 0};
    if (!channel->state) return;
    tiled_drain(channel, INT64_MAX, TILED_STALLED_NS);
    tiled_release(channel);
    link.fd = channel->state->view->link;
    shutdown(link.fd, SHUT_WR);
    poll(&link, 1, 2000); /* once it hangs up too, the name is free */
    tiled_state_free(channel);
}

TILED_API tiled_options tiled_defaults(void) {
    tiled_options options = {NULL, NULL, TILED_NO_SHARD, TILED_CONSUMER, 0, 30000};
    return options;
}

static inline char *tiled_request(const char *name, const tiled_options *options) {
    static const char *const roles[] = {"consumer", "observer", "sender"};
    size_t text = strlen(name) + (options->name ? strlen(options->name) : 0);
    char *request = (char *)malloc(6 * text + TILED_REQUEST_ROOM), *end = request;
    if (!request) return NULL;
    end += sprintf(end, "{\"type\":\"attach\",\"version\":%d,\"role\":\"%s\",\"channel\":",
                   TILED_PROTOCOL_VERSION, roles[options->role]);
    end = tiled_json_quote(end, name);
    end = tiled_json_quote(end + sprintf(end, ",\"name\":"), options->name);
    if (options->shard != TILED_NO_SHARD) sprintf(end, ",\"shard\":%d", options->shard);
    return request;
}

TILED_API int tiled_attach(tiled_channel *channel, const char *name, const tiled_options *options) {
    tiled_options given = options ? *options : tiled_defaults();
    const char *folder = given.run_dir ? given.run_dir : getenv("TILED_RUN_DIR");
    int64_t deadline = tiled_after(tiled_now(), given.timeout_ms), overtaken = 0;
    struct tiled_state *state;
    char here[TILED_MAX_PATH];
    int result = 0;
    memset(channel, 0, sizeof *channel);
    if (!name || (unsigned)given.role > TILED_SENDER)
        return tiled_fail(channel, EINVAL, "give a channel's name, and a role that exists");
    if (!(channel->state = state = (struct tiled_state *)calloc(1, sizeof *state)))
        return tiled_fail(channel, ENOMEM, "out of memory");
    state->reconnect_ms = given.reconnect_ms;
    if (folder && *folder) { /* made absolute: the program may have moved before an outage */
        int is_relative = *folder != '/' && getcwd(here, sizeof here);
        if (snprintf(state->run_dir, TILED_MAX_PATH, "%s%s%s", is_relative ? here : "",
                     is_relative ? "/" : "", folder) >= TILED_MAX_PATH)
            result = tiled_fail(channel, ENAMETOOLONG, "the run directory's path is too long");
    }
    if (given.role == TILED_OBSERVER) state->scratch = (uint8_t *)malloc(TILED_OBSERVER_ROOM);
    state->request = tiled_request(name, &given);
    if (!state->request || (given.role == TILED_OBSERVER && !state->scratch))
        result = tiled_fail(channel, ENOMEM, "out of memory");
    while (!result) {
        result = tiled_view_open(channel, state->run_dir, state->request, NULL, &state->view);
        if (result == -EAGAIN) { /* a reload changed the channel while the daemon was answering */
            if (!overtaken) overtaken = tiled_now();
            if (tiled_now() >= deadline &&
                tiled_now() >= tiled_after(overtaken, 1000 * TILED_ANSWER_SECONDS))
                break;
        } else if ((result != -ECONNREFUSED && result != -ETIMEDOUT) || tiled_now() >= deadline) {
            break;
        }
        result = tiled_pause(channel, 0, deadline);
    }
    if (result) tiled_state_free(channel);
    return result;
}
