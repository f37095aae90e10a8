/* Which descriptors are the program's UDP sockets, and which are ours and hidden from it. */

#define MAX_FDS (1 << 20)
#define HIDDEN ((Socket *)1)
#define EPOLL_SET ((Socket *)2) /* of the program's, with a UDP socket in it */
#define HIGHEST_FLOOR 3072      /* a fork copies the table of descriptors up to the highest */

static Socket *table[MAX_FDS];
static int table_end, hidden_count;

/* All that a call on any other descriptor costs. */
static inline Socket *entry_of(int fd) {
    return (unsigned)fd < MAX_FDS ? TILED_LOAD(table[fd], ACQUIRE) : NULL;
}

static inline int is_socket(const Socket *entry) { return (uintptr_t)entry > (uintptr_t)EPOLL_SET; }

static inline Socket *socket_of(int fd) {
    Socket *found = entry_of(fd);
    return likely(!is_socket(found)) || thread.is_inside ? NULL : found;
}

static void set_entry(int fd, Socket *entry) {
    int known = TILED_LOAD(table_end, RELAXED);
    while (fd >= known && !__atomic_compare_exchange_n(&table_end, &known, fd + 1, 0,
                                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
    add_to(&hidden_count, (entry == HIDDEN) - (entry_of(fd) == HIDDEN));
    TILED_STORE(table[fd], entry, RELEASE);
}

static rlim_t descriptor_limit(void) {
    struct rlimit limit = {0, 0};
    getrlimit(RLIMIT_NOFILE, &limit);
    return limit.rlim_cur;
}

/* Moves it out of the way of a program that counts on low numbers, and keeps `close` off it. */
static int hide(int fd) {
    int high;
    if (fd < 0) return fd;
    high = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, (int)MIN(descriptor_limit() / 4 * 3, HIGHEST_FLOOR));
    if (high >= 0) {
        REAL(close)(fd);
        fd = high;
    }
    if (fd < MAX_FDS) set_entry(fd, HIDDEN);
    return fd;
}

static void close_hidden(int *fd) {
    if (entry_of(*fd) == HIDDEN) set_entry(*fd, NULL);
    if (*fd >= 0) REAL(close)(*fd);
    *fd = -1;
}

/* The child of vfork has our memory but descriptors of its own, so it must change no table. */
static inline int is_our_process(void) { return getpid() == own_pid; }

static inline void enter_registry(void) {
    begin();
    pthread_mutex_lock(&registry);
}

static inline void leave_registry(void) {
    pthread_mutex_unlock(&registry);
    end();
}

/* A waiter that is woken as its process ends can take the wake-up with it, so none waits long. A
 * process that died with the lock has left nothing half done that matters to the others. */
static void lock_shared(pthread_mutex_t *mutex) {
    int result = pthread_mutex_trylock(mutex);
    while (result == EBUSY || result == ETIMEDOUT) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        if ((until.tv_nsec += 10 * TILED_MS) >= SECOND) until.tv_sec++, until.tv_nsec -= SECOND;
        result = pthread_mutex_timedlock(mutex, &until);
    }
    if (result == EOWNERDEAD) pthread_mutex_consistent(mutex);
}

/* Each call leaves its positions in the control block, where the next process finds them. */
static void load_positions(tiled_view *view) {
    for (tiled_reader *each = view->readers; each < view->readers + view->reader_count; each++)
        each->cursor = TILED_LOAD(*each->release, RELAXED);
    for (tiled_writer *each = view->writers; each < view->writers + view->writer_count; each++)
        each->head = TILED_LOAD(each->control->send_head, RELAXED);
}

static void lock_record(Socket *socket) {
    if (socket->shared == &socket->unshared) return;
    lock_shared(&socket->shared->lock);
    socket->holds_shared_lock = 1;
    for (Rings *each = socket->oldest; each; each = each->newer) load_positions(each->view);
}

static inline void unlock_record(Socket *socket) {
    if (unlikely(socket->holds_shared_lock)) pthread_mutex_unlock(&socket->shared->lock);
    socket->holds_shared_lock = 0;
}

static inline void lock(Socket *socket) {
    pthread_mutex_lock(&socket->lock);
    if (unlikely(socket->is_shared)) lock_record(socket);
}

static inline void unlock(Socket *socket) {
    unlock_record(socket);
    pthread_mutex_unlock(&socket->lock);
}

static inline void done(Socket *socket) {
    unlock(socket);
    end();
}
