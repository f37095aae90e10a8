/* epoll. The program's own entry for a socket stays as it is. The socket's poller gets a second
 * one, the *bell*, whose events are checked against the rings and then given the program's data. */

static int watches_used;

/* The caller holds `registry` and the socket's lock. */
static void note_control(Socket *socket, int set, int operation, int fd,
                         const struct epoll_event *event) {
    Watch **link = &socket->watches, *watch;
    while (*link && ((*link)->set != set || (*link)->fd != fd)) link = &(*link)->next;
    if (operation == EPOLL_CTL_DEL) {
        if (!*link) return;
        control_bell(*link, EPOLL_CTL_DEL);
        free_watch(link);
        for (watch = socket->watches; watch; watch = watch->next)
            if (watch->set == set) control_bell(watch, EPOLL_CTL_ADD); /* by another descriptor */
        return;
    }
    if (!(watch = *link)) {
        if (set >= MAX_FDS || (!free_watches && watches_used == (int)COUNT(watches))) {
            hand_back(socket, fd, "the program has too many sockets in epoll sets");
            return;
        }
        watch = *link = free_watches ? free_watches : &watches[watches_used++];
        if (watch == free_watches) free_watches = watch->next;
        watch->next = NULL;
        watch->set = set;
        watch->fd = fd;
        watch->serial++;
        TILED_STORE(watch->socket, socket, RELEASE);
        set_entry(set, EPOLL_SET);
        add_to(&watch_count, 1);
    }
    watch->event = *event;
    watch->is_spent = 0;
    watch->reported = UNSET;
    socket->shared->is_in_epoll = 1;
    if (event->events & EPOLLONESHOT && !socket->port && !*socket->shared->held_back) {
        strcpy(socket->shared->held_back, "the program waits for it with EPOLLONESHOT");
        show_again(socket, fd, TO_UPDATE);
    }
    if (!socket->is_served || is_cut_off(socket)) return;
    news_before_sleep(socket, 0);
    control_bell(watch, operation);
    if (event->events & READABLE) note_awaited(socket, fd);
}

REPLACE(int, epoll_ctl, (int set, int operation, int fd, struct epoll_event *event)) {
    Socket *socket = use(fd); /* which adopts it */
    int result;
    if (likely(!socket)) return REAL(epoll_ctl)(set, operation, fd, event);
    done(socket);
    enter_registry();
    lock(socket);
    result = (int)or_errno(REAL(epoll_ctl)(set, operation, fd, event));
    if (!result && entry_of(fd) == socket) note_control(socket, set, operation, fd, event);
    unlock(socket);
    leave_registry();
    return (int)with_errno(result);
}

/* What the program is to be told for a bell; no events if it rang for nothing. */
static struct epoll_event answer_bell(uint32_t number) {
    Watch *watch = &watches[number % COUNT(watches)];
    Socket *socket = TILED_LOAD(watch->socket, ACQUIRE);
    struct epoll_event answer = {0, {0}};
    if (!socket) return answer;
    begin();
    lock(socket);
    if (TILED_LOAD(watch->socket, RELAXED) == socket && socket->is_served &&
        (uint16_t)watch->serial == number >> WATCH_BITS) {
        int is_edge = watch->event.events & EPOLLET && !is_cut_off(socket);
        /* Each new packet is an edge, so the doorbell must ring again even while older ones wait.
         */
        int news = is_cut_off(socket) ? POLLERR
                   : is_edge          ? settle(socket)
                                      : news_before_sleep(socket, 1);
        int64_t before = watch->reported;
        if (is_edge && (watch->reported = count_published(socket)) == before && news == READABLE)
            news = 0;
        answer = watch->event;
        answer.events = (uint32_t)news & (watch->event.events | EPOLLERR);
        if (watch->event.events & EPOLLONESHOT && !(watch->is_spent = answer.events != 0))
            control_bell(watch, EPOLL_CTL_MOD);
    }
    done(socket);
    return answer;
}

static inline int is_bell(const struct epoll_event *event) {
    return event->data.u64 >> 32 == BELL_TAG;
}

/* Returns how many events are left. A socket that the kernel reports too has only one. */
static inline int answer_bells(struct epoll_event *events, int count) {
    for (int index = 0; index < count; index++) {
        struct epoll_event answer, *same = events;
        if (likely(!is_bell(&events[index]))) continue;
        answer = answer_bell((uint32_t)events[index].data.u64);
        while (same < events + count && same->data.u64 != answer.data.u64) same++;
        if (answer.events && same == events + count) {
            events[index] = answer;
            continue;
        }
        if (answer.events) same->events |= answer.events;
        memmove(events + index, events + index + 1, (size_t)(--count - index) * sizeof *events);
        index--;
    }
    return count;
}

/* In a full batch, one of a socket's two entries may have found no room. */
COLD static void complete_events(int set, struct epoll_event *events, int count) {
    enter_registry();
    for (Watch *each = watches; each < watches + watches_used; each++) {
        struct epoll_event *same = events;
        struct pollfd polled = {each->fd, (short)each->event.events, 0};
        if (!each->socket || each->set != set || each->event.events & (EPOLLET | EPOLLONESHOT) ||
            !(each->event.events & EPOLLOUT) || !TILED_LOAD(each->socket->is_served, RELAXED))
            continue;
        while (same < events + count && same->data.u64 != each->event.data.u64) same++;
        if (same == events + count) continue;
        lock(each->socket);
        if (entry_of(each->fd) == each->socket) sleep_in_poll(&polled, 1, 0, NULL);
        same->events |= (uint32_t)(polled.revents | news_of(each->socket)) & each->event.events;
        unlock(each->socket);
    }
    leave_registry();
}

/* `is_fine` is for a caller with a time-out in nanoseconds. */
static int wait_in_epoll(int set, struct epoll_event *events, int room, int64_t length,
                         const sigset_t *mask, int is_fine) {
    struct timespec patience = {length / SECOND, length % SECOND};
    int milliseconds = length == FOR_EVER ? -1 : (int)((length + TILED_MS - 1) / TILED_MS);
    if (is_fine)
        return (int)REAL(syscall)(SYS_epoll_pwait2, set, events, room,
                                  length == FOR_EVER ? NULL : &patience, mask, _NSIG / 8);
    return mask ? REAL(epoll_pwait)(set, events, room, milliseconds, mask)
                : REAL(epoll_wait)(set, events, room, milliseconds);
}

/* A bell may come in any call: another thread may add one while this one sleeps. */
static inline int epoll_for(int set, struct epoll_event *events, int room, int64_t patience,
                            const sigset_t *mask, int is_fine) {
    int64_t start = patience && patience != FOR_EVER ? coarse_now() : 0, deadline = UNSET;
    unsigned signals = thread.signals;
    for (;;) {
        int64_t length = patience;
        int count, is_full;
        if (unlikely(TILED_LOAD(served_count, RELAXED)) && entry_of(set) && !thread.is_inside) {
            int64_t slice = tend_if_due();
            if (deadline == UNSET) deadline = deadline_after(patience);
            length = MIN(patience, slice);
        }
        count = wait_in_epoll(set, events, room, length, mask, is_fine);
        if (count < 0 || (!count && length == patience)) return count;
        is_full = count == room && TILED_LOAD(served_count, RELAXED) && entry_of(set);
        count = answer_bells(events, count);
        if (unlikely(is_full) && !sandbox.forbids_rings) complete_events(set, events, count);
        if (likely(count)) return count;
        if (deadline == UNSET) deadline = start ? start + patience + COARSE_STEP : patience;
        if (!(patience = time_until(deadline)) && !length) return 0;
        if (thread.signals != signals) return (int)with_errno(-EINTR);
    }
}

REPLACE(int, epoll_pwait,
        (int set, struct epoll_event *events, int room, int timeout, const sigset_t *mask)) {
    return epoll_for(set, events, room, timeout < 0 ? FOR_EVER : timeout * TILED_MS, mask, 0);
}

REPLACE(int, epoll_wait, (int set, struct epoll_event *events, int room, int timeout)) {
    return our_epoll_pwait(set, events, room, timeout, NULL);
}

REPLACE(int, epoll_pwait2,
        (int set, struct epoll_event *events, int room, const struct timespec *timeout,
         const sigset_t *mask)) {
    if (!is_valid_time(timeout)) return (int)with_errno(is_wild(timeout) ? -EFAULT : -EINVAL);
    return epoll_for(set, events, room, nanoseconds_in(timeout), mask, 1);
}
