/* poll and select. Each served socket's poller is polled beside it, and the rings have the last
 * word. A sleep ends now and then, unseen by the program, for `tend_all`. */

#define FOR_EVER INT64_MAX
#define ON_THE_STACK 64

static int is_valid_time(const struct timespec *time) {
    return !time || (!is_wild(time) && time->tv_sec >= 0 && (uint64_t)time->tv_nsec < SECOND);
}

static int64_t nanoseconds_in(const struct timespec *time) {
    return time ? MIN(time->tv_sec, INT_MAX) * SECOND + time->tv_nsec : FOR_EVER;
}

static inline int64_t deadline_after(int64_t patience) {
    return patience == FOR_EVER || !patience ? patience : tiled_now() + patience;
}

static inline int64_t time_until(int64_t deadline) {
    int64_t left = deadline == FOR_EVER || !deadline ? deadline : deadline - tiled_now();
    return left < 0 ? 0 : left;
}

static int sleep_in_poll(struct pollfd *fds, nfds_t count, int64_t length, const sigset_t *mask) {
    struct timespec patience = {length / SECOND, length % SECOND};
    return (int)or_errno(REAL(ppoll)(fds, count, length == FOR_EVER ? NULL : &patience, mask));
}

/* A call of the program's with a UDP socket in it, or perhaps an epoll set that has one. */
static inline int concerns_us(const struct pollfd *fds, nfds_t count) {
    if (likely(!TILED_LOAD(listed_count, RELAXED)) || thread.is_inside || sandbox.forbids_rings ||
        is_wild(fds) || count > MAX_FDS)
        return 0;
    for (nfds_t index = 0; index < count; index++)
        if (unlikely((uintptr_t)entry_of(fds[index].fd) > (uintptr_t)HIDDEN)) return 1;
    return 0;
}

typedef struct {
    Socket *in_kernel; /* if it has no ring */
    int bell;          /* the index of its poller, or 0 */
} Polled;

/* Adds the news to `revents`, and returns its poller or -1. */
static int look_at(struct pollfd *polled, int has_rung) {
    Socket *socket = use(polled->fd);
    int poller = -1, news = 0;
    if (!socket) return -1;
    if (is_cut_off(socket)) {
        news = POLLERR;
    } else if (socket->is_served && polled->events & READABLE) {
        note_awaited(socket, polled->fd);
        news = news_before_sleep(socket, has_rung);
        poller = socket->poller;
    } else if (socket->is_served) {
        news = news_of(socket);
    }
    polled->revents |= (short)(news & (polled->events | POLLERR));
    done(socket);
    return poller;
}

/* One sleep. `all` has room for twice `count`. */
static int poll_once(struct pollfd *fds, nfds_t count, struct pollfd *all, Polled *notes,
                     int64_t length, const sigset_t *mask) {
    nfds_t total = count;
    int ready = 0, result;
    for (nfds_t index = 0; index < count; index++) {
        Socket *socket = socket_of(fds[index].fd);
        int poller;
        all[index] = fds[index];
        fds[index].revents = 0;
        notes[index] = (Polled){NULL, 0};
        if (!socket) continue;
        if (enter_kernel(socket, fds[index].fd)) {
            notes[index].in_kernel = socket;
        } else if ((poller = look_at(&fds[index], 0)) >= 0) {
            all[notes[index].bell = (int)total++] = (struct pollfd){poller, POLLIN, 0};
        }
        ready |= fds[index].revents;
    }
    if (TILED_LOAD(served_count, RELAXED)) {
        int64_t slice = tend_if_due();
        length = MIN(length, slice);
    }
    result = sleep_in_poll(all, total, ready ? 0 : length, ready ? NULL : mask);
    ready = 0;
    for (nfds_t index = 0; index < count; index++) {
        if (notes[index].in_kernel) leave_kernel(notes[index].in_kernel);
        if (result > 0) fds[index].revents |= all[index].revents;
        if (result > 0 && notes[index].bell && all[notes[index].bell].revents &&
            !(fds[index].revents & READABLE))
            look_at(&fds[index], 1);
        ready += fds[index].revents != 0;
    }
    return ready || result >= 0 ? ready : result;
}

static int poll_for(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask) {
    struct pollfd few[2 * ON_THE_STACK], *all = few;
    Polled few_notes[ON_THE_STACK], *notes = few_notes;
    unsigned signals = thread.signals;
    int result;
    if (count > ON_THE_STACK) {
        if (!(notes = malloc(count * (sizeof *notes + 2 * sizeof *all)))) return -ENOMEM;
        all = (struct pollfd *)(notes + count);
    }
    while (!(result = poll_once(fds, count, all, notes, time_until(deadline), mask)) &&
           time_until(deadline)) {
        if (thread.signals == signals) continue;
        result = -EINTR;
        break;
    }
    if (notes != few_notes) free(notes);
    return result;
}

/* By hand, since the macros refuse descriptors beyond FD_SETSIZE. */
#define WORD_BITS (8 * (int)sizeof(long))
#define WORD_OF(set, fd) ((unsigned long *)(void *)(set))[(fd) / WORD_BITS]
#define BIT_OF(fd) (1ul << (fd) % WORD_BITS)

static inline int select_concerns_us(int end, fd_set *readable) {
    if (likely(!TILED_LOAD(listed_count, RELAXED)) || thread.is_inside || sandbox.forbids_rings ||
        is_wild(readable))
        return 0;
    end = MIN(end, TILED_LOAD(table_end, RELAXED));
    for (int first = 0; first < end; first += WORD_BITS)
        for (unsigned long bits = WORD_OF(readable, first); bits; bits &= bits - 1)
            if (unlikely((uintptr_t)entry_of(first + __builtin_ctzl(bits)) > (uintptr_t)HIDDEN))
                return 1;
    return 0;
}

static int select_for(int end, fd_set *sets[3], int64_t deadline, const sigset_t *mask) {
    static const short ASKS[] = {READABLE | POLLRDBAND, POLLOUT | POLLWRNORM | POLLWRBAND, POLLPRI};
    static const short ALSO[] = {POLLHUP | POLLERR, POLLERR, 0};
    struct pollfd few[ON_THE_STACK], *fds = few;
    int count = 0, result = 0, ready = 0;
    end = MIN(end, MAX_FDS);
    for (int fd = 0; fd < end; fd++) {
        short events = 0;
        for (int set = 0; set < 3; set++)
            if (sets[set] && WORD_OF(sets[set], fd) & BIT_OF(fd)) events |= ASKS[set];
        if (events && count == ON_THE_STACK) {
            if (!(fds = malloc((size_t)end * sizeof *fds))) return -ENOMEM;
            memcpy(fds, few, sizeof few);
        }
        if (events) fds[count++] = (struct pollfd){fd, events, 0};
    }
    while (!ready && (result = poll_for(fds, (nfds_t)count, deadline, mask)) > 0) {
        for (struct pollfd *each = fds; each < fds + count; each++) {
            int before = ready;
            if (each->revents & POLLNVAL) result = -EBADF;
            for (int set = 0; set < 3; set++)
                ready += each->events & ASKS[set] && each->revents & (ASKS[set] | ALSO[set]);
            if (each->revents && ready == before) each->fd = ~each->fd; /* select ignores that */
        }
        if (result < 0) break;
    }
    for (struct pollfd *each = fds; result >= 0 && each < fds + count; each++) {
        int fd = each->fd < 0 ? ~each->fd : each->fd;
        for (int set = 0; set < 3; set++)
            if (sets[set] && !(each->revents & (ASKS[set] | ALSO[set])))
                WORD_OF(sets[set], fd) &= ~BIT_OF(fd);
    }
    if (fds != few) free(fds);
    return result < 0 ? result : ready;
}

static inline int64_t deadline_in_ms(int timeout) {
    return deadline_after(timeout < 0 ? FOR_EVER : timeout * TILED_MS);
}

REPLACE(int, poll, (struct pollfd * fds, nfds_t count, int timeout)) {
    if (likely(!concerns_us(fds, count))) return REAL(poll)(fds, count, timeout);
    return (int)with_errno(poll_for(fds, count, deadline_in_ms(timeout), NULL));
}

REPLACE(int, ppoll,
        (struct pollfd * fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask)) {
    if (likely(!concerns_us(fds, count)) || !is_valid_time(timeout))
        return REAL(ppoll)(fds, count, timeout, mask);
    return (int)with_errno(poll_for(fds, count, deadline_after(nanoseconds_in(timeout)), mask));
}

REPLACE(int, __poll_chk, (struct pollfd * fds, nfds_t count, int timeout, size_t size)) {
    if (size / sizeof *fds < count) __chk_fail();
    return our_poll(fds, count, timeout);
}

REPLACE(int, __ppoll_chk,
        (struct pollfd * fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask,
         size_t size)) {
    if (size / sizeof *fds < count) __chk_fail();
    return our_ppoll(fds, count, timeout, mask);
}

REPLACE(int, select,
        (int end, fd_set *readable, fd_set *writable, fd_set *unusual, struct timeval *timeout)) {
    int64_t deadline = FOR_EVER, left;
    int result;
    if (likely(!select_concerns_us(end, readable)) ||
        (timeout && (is_wild(timeout) || timeout->tv_sec < 0 || timeout->tv_usec < 0)))
        return REAL(select)(end, readable, writable, unusual, timeout);
    if (timeout)
        deadline = deadline_after(MIN(timeout->tv_sec, INT_MAX) * SECOND +
                                  MIN(timeout->tv_usec, INT_MAX) * 1000);
    result = select_for(end, (fd_set *[]){readable, writable, unusual}, deadline, NULL);
    left = time_until(deadline);
    if (timeout) *timeout = (struct timeval){left / SECOND, left % SECOND / 1000};
    return (int)with_errno(result);
}

REPLACE(int, pselect,
        (int end, fd_set *readable, fd_set *writable, fd_set *unusual,
         const struct timespec *timeout, const sigset_t *mask)) {
    if (likely(!select_concerns_us(end, readable)) || !is_valid_time(timeout))
        return REAL(pselect)(end, readable, writable, unusual, timeout, mask);
    return (int)with_errno(select_for(end, (fd_set *[]){readable, writable, unusual},
                                      deadline_after(nanoseconds_in(timeout)), mask));
}
