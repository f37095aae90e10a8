/* Which descriptors are the program's UDP sockets, and which are ours and hidden from it. */

#define MAX_FDS (1 << 20)
#define HIDDEN ((Socket *)1)
#define HIGHEST_FLOOR 3072 /* a fork copies the table of descriptors up to the highest */

static Socket *table[MAX_FDS];
static int table_end;

/* All that a call on any other descriptor costs. */
static inline Socket *entry_of(int fd) {
    return (unsigned)fd < MAX_FDS ? TILED_LOAD(table[fd], ACQUIRE) : NULL;
}

static inline Socket *socket_of(int fd) {
    Socket *found = entry_of(fd);
    return likely(!found) || found == HIDDEN || thread.is_inside ? NULL : found;
}

static void set_entry(int fd, Socket *entry) {
    int known = TILED_LOAD(table_end, RELAXED);
    while (fd >= known && !__atomic_compare_exchange_n(&table_end, &known, fd + 1, 0,
                                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
    TILED_STORE(table[fd], entry, RELEASE);
}

/* Moves it out of the way of a program that counts on low numbers, and keeps `close` off it. */
static int hide(int fd) {
    struct rlimit limit;
    int high;
    if (fd < 0 || getrlimit(RLIMIT_NOFILE, &limit)) return fd;
    high = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, (int)MIN(limit.rlim_cur / 4 * 3, HIGHEST_FLOOR));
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

/* Enters the registry, if `fd` is a socket of the program's and still is then. */
static Socket *enter_socket(int fd) {
    Socket *found;
    if (!socket_of(fd)) return NULL;
    enter_registry();
    if ((found = entry_of(fd)) && found != HIDDEN) return found;
    leave_registry();
    return NULL;
}
