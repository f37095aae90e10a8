/* What the library knows. All that the processes with one socket must agree on is in `Shared`. */

#define ROUTES 256
#define REASON_ROOM 128
#define SECOND INT64_C(1000000000)
#define COARSE_STEP (10 * TILED_MS) /* the most that `coarse_now` is behind */
#define UNSET (-1)
#define NOT_OURS (-4096) /* the real call must do it */

/* What a channel gives to the datagrams that it sends, or a socket asks for. Each may be UNSET. */
typedef struct {
    int ttl, multicast_ttl, multicast_loop;
} Marks;

typedef struct {
    int family, v6only, device, broadcast, segment, has_timeout;
    int tos, tclass, discovers4, discovers6, dont_fragment, fragment_size;
    int multicast_device4, multicast_device6;
    int wants_info4, wants_ttl, wants_tos, wants_destination4, wants_errors4;
    int wants_info6, wants_hops, wants_tclass, wants_destination6, wants_errors6;
    int wants_time, wants_time_ns, timestamping, wants_drops;
    struct in_addr multicast_source;
    Marks marks4, marks6;
} Options;

typedef struct {
    const uint8_t *payload;
    int64_t timestamp;
    Host source, destination;
    uint32_t interface;
    uint16_t length, source_port, destination_port;
    uint8_t tos, ttl, flags;
} Datagram;

/* The *record*. A served socket's is in a memfd, which the daemon passes to each process. */
typedef struct {
    pthread_mutex_t lock;
    size_t size; /* of this type, which another build of the library may differ in */
    char held_back[REASON_ROOM]; /* why it is with the kernel for good */
    int strangers;               /* processes that got it, and have yet to use it through us */
    int is_awaited;              /* the program has waited for it in a way that sees the ring */
    int is_in_epoll, is_raised, is_settled, has_joined;
    int64_t kernel_is_later; /* so many of the ring's packets are older than the kernel's */
    int64_t last_timestamp;  /* 0 if the last datagram was the kernel's */
    int64_t bound_at;        /* to its address; among equals, the kernel prefers the latest */
    Options options;
    /* The rest is a stand-in's. */
    int error, last_sent_to_peer, cannot_send, cannot_receive;
    int64_t refused, too_big, version;
    Place local, peer; /* it is connected if the peer has a port */
    Host source;       /* where it sends from, or NO_HOST */
} Shared;

/* What the kernel says of sending from one socket to one host. */
typedef struct {
    Host to, from;
    int64_t version, expires;
    uint32_t device;
    int error, mtu;
    Host source;
} Route;

/* The rings of one attachment. Only the newest of a socket's still gets packets. */
typedef struct Rings {
    tiled_view *view;
    struct Rings *newer;
} Rings;

/* A socket's place in one of the program's epoll sets. */
typedef struct Watch {
    struct Socket *socket; /* NULL while this is unused */
    struct Watch *next;    /* of the socket's, or of the unused ones */
    struct epoll_event event;
    int set, fd, is_spent;
    uint32_t serial;
    int64_t reported; /* the rings' heads at its last edge */
} Watch;

/* A UDP socket of the program's. Never freed, so always safe to lock. */
typedef struct Socket {
    pthread_mutex_t lock;
    struct Socket *next, *next_free;
    /* These six are read with no lock. */
    int is_served;   /* its calls must look at rings */
    int is_stranger; /* it came from another process, and the daemon has yet to be asked */
    int in_kernel;   /* threads in a real call that would not see a ring */
    uint32_t calls;
    uint16_t port; /* the configured one that it stands in for */
    int64_t next_try;
    Shared *shared; /* `unshared` until it has a record */
    Shared unshared;
    ino_t inode;
    int descriptors, fd; /* one of them, as far as is known */
    int is_shared;       /* another process may have it */
    int is_shown, is_refused, is_down, empty_looks, has_complained, holds_shared_lock, home_device;
    int link, record, flag, poller;
    int64_t down_since;
    char obstacle[REASON_ROOM]; /* why it cannot be a stand-in */
    char channel_name[96];
    Marks channel_marks;
    tiled_channel channel;
    struct tiled_state *state; /* its `view` is the newest */
    Rings *oldest;
    Route *routes;
    Watch *watches;
} Socket;

static struct {
    int is_verbose, is_configured_only, depth, max_datagram;
    int64_t spin_ns;
    char run_dir[TILED_MAX_PATH], abstract_name[64], program[65];
    uint8_t configured[65536 / 8]; /* a bit for each port that was in the config at the start */
} settings;

static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;
static Socket *sockets;
static int listed_count, served_count, watch_count;
static pid_t own_pid;

#define EACH_SOCKET(each) for (Socket *each = TILED_LOAD(sockets, ACQUIRE); each; each = each->next)

static inline tiled_view *view_of(const Socket *socket) {
    return socket->state ? socket->state->view : NULL;
}

static inline int64_t coarse_now(void) { return tiled_clock(CLOCK_MONOTONIC_COARSE); }

static inline void add_to(int *count, int change) {
    __atomic_fetch_add(count, change, __ATOMIC_SEQ_CST);
}

__attribute__((format(printf, 1, 2))) COLD static void say(const char *format, ...) {
    char line[1024] = "tiled exec: ";
    size_t length = strlen(line);
    va_list arguments;
    if (sandbox.forbids_writing) return;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    va_end(arguments);
    length = strlen(line);
    line[length] = '\n';
    REAL(write)(STDERR_FILENO, line, length + 1);
}

/* Gives the errno, and says why the first time that this place in the code does. */
#define REFUSE(code, ...)                                                                          \
    __extension__({                                                                                \
        static int has_said;                                                                       \
        if (!__atomic_exchange_n(&has_said, 1, __ATOMIC_RELAXED)) say(__VA_ARGS__);                \
        -(code);                                                                                   \
    })
