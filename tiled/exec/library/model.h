/* What the library knows. All that a fork must go on sharing is in `Shared`. */

#define MAX_ATTACHMENTS 2048
#define MAX_SLOTS 1024
#define MAX_MEMBERSHIPS 4096
#define QUEUE_SIZE (4 << 20)
#define ROUTES 256
#define NAME_ROOM 1024
#define SECOND INT64_C(1000000000)
#define UNSET (-1)

/* What a channel, and so each socket on it, gives to the datagrams that it sends. */
typedef struct {
    int ttl, multicast_ttl, multicast_loop; /* each may be UNSET */
} Marks;

typedef struct {
    int family, v6only, reuse_address, reuse_port, device, broadcast, segment, cannot_send;
    int tos, tclass, discovers4, discovers6, dont_fragment;
    int multicast_device4, multicast_device6, multicast_all4, multicast_all6;
    int wants_info4, wants_ttl, wants_tos, wants_destination4;
    int wants_info6, wants_hops, wants_tclass, wants_destination6;
    int wants_time, wants_time_ns, timestamping, wants_drops;
    struct in_addr multicast_source;
    Marks marks;
} Options;

typedef struct {
    Host group, source; /* NO_HOST for any source */
    int device, slot;
} Membership;

typedef struct {
    const uint8_t *payload;
    int64_t timestamp;
    Host source, destination;
    uint32_t interface;
    uint16_t length, source_port, destination_port;
    uint8_t tos, ttl, flags;
} Datagram;

/* A socket that was taken. */
typedef struct {
    int is_used, is_up, is_fresh; /* its bell is in it; packets were queued since the last ring */
    int sleepers, nudges;         /* blocked calls; and bells for them since one last woke */
    int error, last_sent_to_peer, has_sources;
    uint16_t bell_port;
    uint32_t dropped;
    int64_t head, tail; /* of its queue, which holds packets only while they have to be sorted */
    int64_t made, version, last_timestamp;
    Host bound, source; /* as given to bind; and where it sends from, or NO_HOST */
    Place local, peer;  /* it is connected if the peer has a port */
    Options options;
} Slot;

typedef struct {
    pthread_mutex_t lock, returning; /* the second is held by the process that asks the daemon */
    int64_t generation;              /* of the reply that is in the locker */
    int64_t versions, refused, too_big, queues_size;
    int slot_count, used_count, membership_count, must_amend;
    Marks marks;
    Slot slots[MAX_SLOTS];
    Membership memberships[MAX_MEMBERSHIPS];
} Shared;

/* What the kernel says of sending from one socket to one host. */
typedef struct {
    Host to, from;
    int64_t version, expires;
    uint32_t device;
    int error, mtu;
    Host source;
} Route;

/* One consumer of one channel, and the sockets that read it. Never freed, so always safe to lock.
 */
typedef struct {
    pthread_mutex_t lock;
    Shared *shared; /* NULL while this is unused */
    int is_forked, has_next, next_reader;
    Datagram next; /* the oldest in the rings, if it is known to be for the sole socket */
    tiled_channel channel;
    struct tiled_state state;
    int index, sockets, is_own, is_down, has_complained, v6only, shards, shares;
    int home_device, queues_fd, locker[2];
    int64_t generation, rung_for;
    Place place;
    char name[NAME_ROOM];
    uint8_t *queues[MAX_SLOTS];
    Route routes[ROUTES];
} Attachment;

/* A UDP socket of the program's that is taken, or may yet be. Never freed either. */
typedef struct Socket {
    Attachment *attachment;
    Slot *slot;
    int descriptors, was_forked, join_count;
    char obstacle[96]; /* why it cannot be taken */
    Options options;   /* these two only until it is */
    Membership *joins;
    struct Socket *next_free;
} Socket;

static struct {
    int is_verbose, is_configured_only, depth, max_datagram;
    int64_t spin_ns;
    char run_dir[TILED_MAX_PATH], program[65];
} settings;

static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;
static Attachment *attachments[MAX_ATTACHMENTS];
static int attachment_count, ringer = -1, poller = -1;
static Place ringer_place;
static pid_t own_pid;

#define EACH_SLOT(slot, attachment)                                                                \
    for (Slot *slot = (attachment)->shared->slots;                                                 \
         slot < (attachment)->shared->slots + (attachment)->shared->slot_count; slot++)            \
        if (slot->is_used)

static inline int index_of(const Attachment *attachment, const Slot *slot) {
    return (int)(slot - attachment->shared->slots);
}

static inline tiled_view *view_of(const Attachment *attachment) { return attachment->state.view; }

__attribute__((format(printf, 1, 2))) COLD static void say(const char *format, ...) {
    char line[1024] = "tiled exec: ";
    size_t length = strlen(line);
    va_list arguments;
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
