/* A part of tiled.h: coming back after an outage, by the table in states.h. No step waits long. */

#define TILED_RETRY_NS (20 * TILED_MS)
#define TILED_PROMPT_NS (50 * TILED_MS) /* for a daemon's answer */
#define TILED_SLOW_NS (1000 * TILED_MS) /* before a call fails, a daemon gets this long */

static inline int64_t tiled_after(int64_t start, int timeout_ms) {
    return timeout_ms < 0 ? INT64_MAX : start + timeout_ms * TILED_MS;
}

static inline int tiled_is_down(const struct tiled_state *state) {
    return state->state == TILED_IS_OUTAGE || state->state == TILED_IS_RESUMING;
}

/* Counts what is unread in rings that we leave, and tells the daemon that we have. */
static inline int64_t tiled_abandon_rings(struct tiled_state *state, tiled_view *view) {
    int64_t unread = 0;
    int index;
    for (index = 0; index < view->reader_count; index++) {
        tiled_reader *reader = &view->readers[index];
        unread += tiled_unread(reader, INT64_MAX);
        if (reader->release) TILED_STORE(*reader->release, reader->head, RELEASE);
    }
    state->lost += unread;
    return unread;
}

static inline void tiled_mark_loss(tiled_view *view) {
    int index;
    for (index = 0; index < view->reader_count; index++)
        view->readers[index].after_loss = TILED_AFTER_LOSS;
}

/* The last batch lies in the oldest view that it may. */
static inline void tiled_retire(struct tiled_state *state, tiled_view *view) {
    tiled_view_disconnect(view);
    if (state->retired)
        tiled_view_free(view);
    else
        state->retired = view;
}

/* What no tile took of the old send rings goes to the new ones. */
static inline void tiled_move_unsent(struct tiled_state *state, const tiled_view *old) {
    int index;
    for (index = 0; index < old->writer_count; index++) {
        const tiled_writer *writer = &old->writers[index];
        int64_t taken = TILED_LOAD(writer->status->send_taken, RELAXED), position = taken;
        while (position < writer->head) {
            const struct tiled_record *record = tiled_record_at(old, writer, position);
            tiled_address to;
            memset(&to, 0, sizeof to);
            memcpy(&to, record, offsetof(struct tiled_record, length));
            state->send_drops += record->length > state->view->status->max_datagram ||
                                 !tiled_put(state, record + 1, (size_t)record->length, &to);
            position += tiled_record_size(record->length);
        }
        TILED_STORE(writer->control->send_head, taken, RELAXED); /* so the daemon counts none */
    }
}

/* `action` is TILED_DO_RECONNECT, TILED_DO_TAKE_OVER or TILED_DO_START_AFRESH. */
static inline void tiled_move_to(struct tiled_state *state, tiled_view *view, int action) {
    tiled_view *old = state->view;
    int index;
    state->view = view;
    state->is_unheard = 0;
    if (action == TILED_DO_RECONNECT) {
        for (index = 0; index < view->reader_count; index++) {
            view->readers[index].cursor = view->readers[index].head = old->readers[index].cursor;
            view->readers[index].dropped_before = old->readers[index].dropped_before;
            view->readers[index].after_loss = old->readers[index].after_loss;
        }
        for (index = 0; index < view->writer_count; index++) {
            view->writers[index].head = old->writers[index].head;
            state->unannounced |= (uint64_t)1 << index;
        }
        tiled_retire(state, old);
    } else {
        state->lost += tiled_view_lost(old);
        state->upstream_lost += TILED_LOAD(old->status->upstream_lost, RELAXED);
        state->send_drops += tiled_view_send_drops(old);
        state->unreleased = state->unannounced = 0;
        tiled_move_unsent(state, old);
        if (state->backlog) {
            if (tiled_abandon_rings(state, state->backlog)) tiled_mark_loss(old);
            tiled_retire(state, state->backlog);
            state->backlog = NULL;
        }
        if (action == TILED_DO_TAKE_OVER && tiled_has_unread(old)) {
            tiled_view_hang_up(state->backlog = old);
        } else {
            if (tiled_abandon_rings(state, old)) tiled_mark_loss(view);
            tiled_retire(state, old);
        }
    }
    tiled_announce(state);
}

static inline void tiled_stop_asking(struct tiled_state *state) {
    if (!state->asking) return;
    if (state->asking->link >= 0) close(state->asking->link);
    tiled_message_free(&state->asking->reply);
    free(state->asking);
    state->asking = NULL;
    *state->request_end = 0;
}

static inline int tiled_ask_again(tiled_channel *channel) {
    struct tiled_state *state = channel->state;
    int link = tiled_connect(channel, state->run_dir);
    if (link < 0) return link;
    if (!(state->asking = (tiled_exchange *)malloc(sizeof *state->asking))) {
        close(link);
        return tiled_fail(channel, ENOMEM, "out of memory");
    }
    tiled_close_request(state->request_end = state->request + strlen(state->request), state->view);
    tiled_exchange_begin(state->asking, link, state->request, state->view->control_fd);
    return 0;
}

/* One step of the table. `view` is the daemon's answer, and `error` its refusal. Returns what the
 * action failed with. */
static inline int tiled_step(tiled_channel *channel, int event, tiled_view *view, int error) {
    struct tiled_state *state = channel->state;
    struct tiled_transition step = tiled_steps[state->state][event];
    char cause[256];
    state->state = step.state;
    if (step.state != TILED_IS_RESUMING) tiled_stop_asking(state);
    switch (step.action) {
    case TILED_DO_BEGIN_OUTAGE:
        state->down_since = state->next_try = tiled_now();
        state->is_unheard = 1;
        channel->outages++;
        tiled_update_readiness(state);
        return 0;
    case TILED_DO_ASK:
        return tiled_ask_again(channel);
    case TILED_DO_PAUSE:
        state->next_try = tiled_now() + TILED_RETRY_NS;
        return 0;
    case TILED_DO_FAIL_CALL:
        snprintf(cause, sizeof cause, "%.255s",
                 state->asking ? "it does not answer yet" : channel->error);
        return tiled_fail(channel, ECONNRESET,
                          "the daemon went away and was not back within %d ms: %s",
                          state->reconnect_ms, cause);
    case TILED_DO_RECONNECT:
    case TILED_DO_TAKE_OVER:
    case TILED_DO_START_AFRESH:
        tiled_move_to(state, view, step.action);
        return 0;
    case TILED_DO_GIVE_UP:
        if (state->backlog) tiled_abandon_rings(state, state->backlog);
        tiled_abandon_rings(state, state->view);
        state->send_drops += tiled_view_send_drops(state->view);
        tiled_view_disconnect(state->view);
        return state->ended = error;
    default:
        return 0;
    }
}

static inline int tiled_event_of(const tiled_view *answer) {
    if (answer->is_resumed) return TILED_ON_RESUMED;
    return answer->is_handed_over ? TILED_ON_HANDED_OVER : TILED_ON_ADMITTED;
}

static inline int tiled_take_refusal(tiled_channel *channel, int error) {
    if (error == -ENOENT) {
        char cause[256];
        snprintf(cause, sizeof cause, "%.255s", channel->error);
        error = tiled_fail(channel, EBADF, "the channel was removed: %s", cause);
    }
    if (error == -EAGAIN) error = -EBADF; /* the daemon's ChannelClosed */
    if (error == -EBADF || error == -EACCES || error == -EPROTO || error == -EINVAL)
        return tiled_step(channel, TILED_ON_REFUSED_FOR_GOOD, NULL, error);
    return tiled_step(channel, TILED_ON_REFUSED_FOR_NOW, NULL, error);
}

/* Notices an outage, and tries to come back. Fails once that has taken too long. */
static inline int tiled_reconnect(tiled_channel *channel) {
    struct tiled_state *state = channel->state;
    struct pollfd link = {state->view->link, POLLIN, 0};
    int64_t now, patience = 0;
    tiled_view *view = NULL;
    int result = 0, is_late;
    /* The daemon says nothing after its reply, so anything at all is the end. */
    if (state->state == TILED_IS_ATTACHED && poll(&link, 1, 0) > 0)
        tiled_step(channel, TILED_ON_CUT_OFF, NULL, 0);
    if (!tiled_is_down(state)) return state->ended;
    now = tiled_now();
    is_late = now >= tiled_after(state->down_since, state->reconnect_ms);
    if (state->state == TILED_IS_OUTAGE) {
        if (now < state->next_try && !is_late) return 0;
        result = tiled_step(channel, TILED_ON_RETRY_DUE, NULL, 0);
        patience = TILED_PROMPT_NS;
    }
    if (!result)
        result = tiled_exchange_wait(channel, state->asking, "attached",
                                     now + (is_late ? TILED_SLOW_NS : patience));
    if (!result) {
        result = tiled_view_make(channel, state->asking->link, &state->asking->reply, &view);
        state->asking->link = -1;
    }
    if (!result) return tiled_step(channel, tiled_event_of(view), view, 0);
    if (result != -EINPROGRESS && (result = tiled_take_refusal(channel, result))) return result;
    return is_late ? tiled_step(channel, TILED_ON_OVERDUE, NULL, 0) : 0;
}
