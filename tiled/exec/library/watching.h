/* The library's one thread. It turns the tiles' doorbells into bells, and sees outages through. */

#define LOOK_AGAIN_NS (2 * TILED_MS)

static void drop_memberships(Attachment *attachment, const Slot *slot) {
    Shared *shared = attachment->shared;
    int kept = 0;
    for (int index = 0; index < shared->membership_count; index++)
        if (shared->memberships[index].slot != index_of(attachment, slot))
            shared->memberships[kept++] = shared->memberships[index];
    shared->must_amend |= attachment->is_own && kept != shared->membership_count;
    shared->membership_count = kept;
}

static void free_slot(Attachment *attachment, Slot *slot) {
    Shared *shared = attachment->shared;
    sort(attachment);
    drop_memberships(attachment, slot);
    slot->is_used = 0;
    shared->used_count--;
    while (shared->slot_count && !shared->slots[shared->slot_count - 1].is_used)
        shared->slot_count--;
    tend(attachment);
}

/* After a fork, a socket has gone once no process has it, and then its bell's port is free. */
static void sweep(Attachment *attachment) {
    if (!attachment->is_forked) return;
    EACH_SLOT(slot, attachment) {
        Place place = {ringer_place.host, 0, slot->bell_port};
        int probe = REAL(socket)(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (probe < 0) return;
        if (!bind_to(probe, AF_INET, &place)) free_slot(attachment, slot);
        REAL(close)(probe);
    }
}

static int64_t published(const Attachment *attachment) {
    const tiled_view *view = view_of(attachment);
    int64_t heads = 0;
    for (int index = 0; index < view->reader_count; index++)
        heads += TILED_LOAD(view->readers[index].ring->head, ACQUIRE);
    return heads;
}

/* An edge-triggered poll expects an edge for new packets even while older ones wait. So a sole
 * socket's bell rings again, but seldom. Returns whether to look again soon. */
static int ring_for_news(Attachment *attachment) {
    int64_t before = attachment->rung_for, now = attachment->rung_for = published(attachment);
    Slot *sole = &attachment->shared->slots[attachment->shared->slot_count - 1];
    int was_up = is_sole(attachment) && sole->is_up;
    note_errors(attachment);
    tend(attachment);
    if (!is_sole(attachment) || !sole->is_up) return 0;
    if (now != before) {
        if (was_up && has_news(attachment, sole)) ring_bell(sole);
        return 1;
    }
    tiled_ask_to_be_woken(view_of(attachment));
    return published(attachment) != now;
}

/* `what` is a tile's number, LINK_EVENT, or UNSET. Returns how long until it is due again. */
static int64_t serve(Attachment *attachment, int what, int must_sweep) {
    int64_t rest = SECOND, retry = 0;
    int needs_daemon = 0;
    lock(attachment);
    if (attachment->sockets) {
        const tiled_view *view = view_of(attachment);
        struct pollfd link = {view->link, POLLIN, 0};
        char rings[256];
        /* Should this process end once it has emptied the doorbell, the others have been told. */
        if (attachment->is_forked && attachment->shared->slot_count) tend(attachment);
        if (what >= 0 && what < view->writer_count)
            REAL(recv)(view->writers[what].doorbell, rings, sizeof rings, MSG_DONTWAIT);
        /* The daemon says nothing after its reply, so anything at all is the end. */
        if ((what == LINK_EVENT || must_sweep) && poll(&link, 1, 0) > 0) attachment->is_down = 1;
        if (must_sweep && !is_sole(attachment)) sweep(attachment);
        if (attachment->shared->slot_count && ring_for_news(attachment)) rest = LOOK_AGAIN_NS;
        needs_daemon = attachment->is_down || attachment->shared->must_amend;
    }
    unlock(attachment);
    if (needs_daemon && pthread_mutex_trylock(&registry)) {
        retry = TILED_RETRY_NS;
    } else if (needs_daemon) {
        if (attachment->sockets) retry = come_back(attachment);
        pthread_mutex_unlock(&registry);
    }
    return retry ? MIN(retry, rest) : rest;
}

static void *watch(void *unused) {
    static int64_t due[MAX_ATTACHMENTS];
    int64_t next_sweep = 0;
    int wait_ms = 0;
    thread.is_inside = 1;
    pthread_setname_np(pthread_self(), "tiled exec");
    for (;;) {
        struct epoll_event events[64];
        int count = epoll_wait(poller, events, COUNT(events), wait_ms);
        int64_t now = tiled_now(), soonest = now + SECOND;
        int known = TILED_LOAD(attachment_count, ACQUIRE), must_sweep = now >= next_sweep;
        if (count < 0 && errno != EINTR) {
            say("the program has closed a descriptor of tiled's, so its sockets get no wake-ups");
            return unused;
        }
        for (struct epoll_event *event = events; event < events + count; event++) {
            uint64_t index = event->data.u64 >> 8;
            due[index] = now + serve(attachments[index], event->data.u64 & 0xff, 0);
        }
        if (must_sweep) next_sweep = now + SECOND;
        for (int index = 0; index < known; index++) {
            if (must_sweep || due[index] <= now)
                due[index] = now + serve(attachments[index], UNSET, must_sweep);
            soonest = MIN(soonest, due[index]);
        }
        wait_ms = (int)((soonest - now + TILED_MS - 1) / TILED_MS);
    }
}

/* It takes none of the program's signals. */
static int start_watcher(void) {
    sigset_t all, before;
    pthread_t watcher;
    int result;
    if ((poller = hide(epoll_create1(EPOLL_CLOEXEC))) < 0) return -errno;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    result = pthread_create(&watcher, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result)
        close_hidden(&poller);
    else
        pthread_detach(watcher);
    return -result;
}
