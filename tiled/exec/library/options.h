/* Socket options. The program's socket has them all, so the kernel checks and reports them. Any
 * that is not listed here hands a socket back. The caller holds the socket's lock. */

#ifndef IPV6_MULTICAST_ALL
#define IPV6_MULTICAST_ALL 29
#endif
#ifndef SO_PREFER_BUSY_POLL
#define SO_PREFER_BUSY_POLL 69
#define SO_BUSY_POLL_BUDGET 70
#endif
#define TX_TIMESTAMPING                                                                            \
    (SOF_TIMESTAMPING_TX_HARDWARE | SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_TX_SCHED)

enum {
    NOTED = 1,   /* its value is read back into a field, and the library gives it its effect */
    SHOWN = 2,   /* the daemon gives it its effect */
    JOINS = 4,   /* `field` is the option that undoes it */
    SENDING = 8, /* it is about sending alone, and only the kernel can do it: not for a stand-in */
};

typedef struct {
    int level, name, treatment;
    size_t field;
} Option;

#define NOTE(level, name, field) {level, name, NOTED, offsetof(Options, field)}

static const Option OPTIONS[] = {
    /* These mean nothing for UDP, act only in `bind`, or allow what need not happen. */
    {SOL_SOCKET, SO_RCVLOWAT, 0, 0},
    {SOL_SOCKET, SO_KEEPALIVE, 0, 0},
    {SOL_SOCKET, SO_LINGER, 0, 0},
    {SOL_SOCKET, SO_OOBINLINE, 0, 0},
    {SOL_SOCKET, SO_DEBUG, 0, 0},
    {SOL_SOCKET, SO_BSDCOMPAT, 0, 0},
    {SOL_SOCKET, SO_BUSY_POLL, 0, 0},
    {SOL_SOCKET, SO_PREFER_BUSY_POLL, 0, 0},
    {SOL_SOCKET, SO_BUSY_POLL_BUDGET, 0, 0},
    {SOL_SOCKET, SO_INCOMING_CPU, 0, 0},
    {SOL_SOCKET, SO_SELECT_ERR_QUEUE, 0, 0},
    {IPPROTO_IP, IP_FREEBIND, 0, 0},
    {IPPROTO_IPV6, IPV6_FREEBIND, 0, 0},
    {IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 0, 0},
    {IPPROTO_UDP, UDP_GRO, 0, 0},
    /* A stand-in's send ring is its buffer, and a send that waits reads the time-out. */
    {SOL_SOCKET, SO_SNDBUF, 0, 0},
    {SOL_SOCKET, SO_SNDBUFFORCE, 0, 0},
    {SOL_SOCKET, SO_SNDTIMEO, 0, 0},

    {SOL_SOCKET, SO_RCVBUF, SHOWN, 0},
    {SOL_SOCKET, SO_RCVBUFFORCE, SHOWN, 0},
    {SOL_SOCKET, SO_REUSEADDR, SHOWN, 0},
    {SOL_SOCKET, SO_REUSEPORT, SHOWN, 0},
    {SOL_SOCKET, SO_BINDTODEVICE, SHOWN | NOTED, offsetof(Options, device)},
    {SOL_SOCKET, SO_BINDTOIFINDEX, SHOWN | NOTED, offsetof(Options, device)},
    {IPPROTO_IP, IP_MULTICAST_ALL, SHOWN, 0},
    {IPPROTO_IPV6, IPV6_MULTICAST_ALL, SHOWN, 0},
#define GROUP_OPTIONS(level)                                                                       \
    {level, MCAST_JOIN_GROUP, SHOWN | JOINS, MCAST_LEAVE_GROUP},                                   \
        {level, MCAST_JOIN_SOURCE_GROUP, SHOWN | JOINS, MCAST_LEAVE_SOURCE_GROUP},                 \
        {level, MCAST_LEAVE_GROUP, SHOWN, 0}, {level, MCAST_LEAVE_SOURCE_GROUP, SHOWN, 0},         \
        {level, MCAST_BLOCK_SOURCE, SHOWN, 0}, {level, MCAST_UNBLOCK_SOURCE, SHOWN, 0},            \
        {level, MCAST_MSFILTER, SHOWN, 0}
    GROUP_OPTIONS(IPPROTO_IP),
    GROUP_OPTIONS(IPPROTO_IPV6),
    {IPPROTO_IP, IP_ADD_MEMBERSHIP, SHOWN | JOINS, IP_DROP_MEMBERSHIP},
    {IPPROTO_IP, IP_ADD_SOURCE_MEMBERSHIP, SHOWN | JOINS, IP_DROP_SOURCE_MEMBERSHIP},
    {IPPROTO_IPV6, IPV6_JOIN_GROUP, SHOWN | JOINS, IPV6_LEAVE_GROUP},
    {IPPROTO_IP, IP_DROP_MEMBERSHIP, SHOWN, 0},
    {IPPROTO_IP, IP_DROP_SOURCE_MEMBERSHIP, SHOWN, 0},
    {IPPROTO_IP, IP_BLOCK_SOURCE, SHOWN, 0},
    {IPPROTO_IP, IP_UNBLOCK_SOURCE, SHOWN, 0},
    {IPPROTO_IP, IP_MSFILTER, SHOWN, 0},
    {IPPROTO_IPV6, IPV6_LEAVE_GROUP, SHOWN, 0},

    NOTE(SOL_SOCKET, SO_RCVTIMEO, has_timeout),
    NOTE(SOL_SOCKET, SO_BROADCAST, broadcast),
    NOTE(SOL_SOCKET, SO_TIMESTAMP, wants_time),
    NOTE(SOL_SOCKET, SO_TIMESTAMPNS, wants_time_ns),
    NOTE(SOL_SOCKET, SO_TIMESTAMPING, timestamping),
    NOTE(SOL_SOCKET, SO_RXQ_OVFL, wants_drops),
    NOTE(IPPROTO_UDP, UDP_SEGMENT, segment),
    NOTE(IPPROTO_IP, IP_TOS, tos),
    NOTE(IPPROTO_IP, IP_TTL, marks4.ttl),
    NOTE(IPPROTO_IP, IP_MULTICAST_TTL, marks4.multicast_ttl),
    NOTE(IPPROTO_IP, IP_MULTICAST_LOOP, marks4.multicast_loop),
    NOTE(IPPROTO_IP, IP_MULTICAST_IF, multicast_source),
    NOTE(IPPROTO_IP, IP_MTU_DISCOVER, discovers4),
    NOTE(IPPROTO_IP, IP_PKTINFO, wants_info4),
    NOTE(IPPROTO_IP, IP_RECVERR, wants_errors4),
    NOTE(IPPROTO_IP, IP_RECVTTL, wants_ttl),
    NOTE(IPPROTO_IP, IP_RECVTOS, wants_tos),
    NOTE(IPPROTO_IP, IP_RECVORIGDSTADDR, wants_destination4),
    NOTE(IPPROTO_IPV6, IPV6_V6ONLY, v6only),
    NOTE(IPPROTO_IPV6, IPV6_TCLASS, tclass),
    NOTE(IPPROTO_IPV6, IPV6_UNICAST_HOPS, marks6.ttl),
    NOTE(IPPROTO_IPV6, IPV6_MULTICAST_HOPS, marks6.multicast_ttl),
    NOTE(IPPROTO_IPV6, IPV6_MULTICAST_LOOP, marks6.multicast_loop),
    NOTE(IPPROTO_IPV6, IPV6_MULTICAST_IF, multicast_device6),
    NOTE(IPPROTO_IPV6, IPV6_MTU, fragment_size),
    NOTE(IPPROTO_IPV6, IPV6_MTU_DISCOVER, discovers6),
    NOTE(IPPROTO_IPV6, IPV6_DONTFRAG, dont_fragment),
    NOTE(IPPROTO_IPV6, IPV6_RECVPKTINFO, wants_info6),
    NOTE(IPPROTO_IPV6, IPV6_RECVERR, wants_errors6),
    NOTE(IPPROTO_IPV6, IPV6_RECVHOPLIMIT, wants_hops),
    NOTE(IPPROTO_IPV6, IPV6_RECVTCLASS, wants_tclass),
    NOTE(IPPROTO_IPV6, IPV6_RECVORIGDSTADDR, wants_destination6),

    {SOL_SOCKET, SO_MARK, SENDING, 0},
    {SOL_SOCKET, SO_PRIORITY, SENDING, 0},
    {SOL_SOCKET, SO_DONTROUTE, SENDING, 0},
    {SOL_SOCKET, SO_NO_CHECK, SENDING, 0},
    {SOL_SOCKET, SO_MAX_PACING_RATE, SENDING, 0},
    {SOL_SOCKET, SO_TXTIME, SENDING, 0},
    {SOL_SOCKET, SO_ZEROCOPY, SENDING, 0},
    {IPPROTO_IP, IP_OPTIONS, SENDING, 0},
    {IPPROTO_IPV6, IPV6_PKTINFO, SENDING, 0},
    {IPPROTO_IPV6, IPV6_ADDR_PREFERENCES, SENDING, 0},
    {IPPROTO_UDP, UDP_CORK, SENDING, 0},
};

typedef struct {
    int level, name;
    const void *value;
    socklen_t length;
} Setting;

#define IS_FIELD(option, name)                                                                     \
    ((option) && (option)->treatment & NOTED && (option)->field == offsetof(Options, name))

static const Option *option_of(int level, int name) {
    for (const Option *each = OPTIONS; each < OPTIONS + COUNT(OPTIONS); each++)
        if (each->level == level && each->name == name) return each;
    return NULL;
}

static int set_on(int fd, const Setting *setting) {
    return (int)or_errno(
        REAL(setsockopt)(fd, setting->level, setting->name, setting->value, setting->length));
}

static int int_in(const Setting *setting) {
    int value = 0;
    if ((int)setting->length > 0 && !is_wild(setting->value))
        memcpy(&value, setting->value, MIN(setting->length, sizeof value));
    return value;
}

/* To turn anything off is no harm. */
static int turns_on(const Setting *setting) {
    for (int at = 0; !is_wild(setting->value) && at < (int)setting->length; at++)
        if (((const uint8_t *)setting->value)[at]) return 1;
    return 0;
}

/* Of a setting that the kernel has accepted. */
static void note(int fd, const Option *option, const Setting *setting, Options *options) {
    int value = IS_FIELD(option, has_timeout)     ? 1
                : IS_FIELD(option, fragment_size) ? int_in(setting)
                : IS_FIELD(option, device)        ? get_int(fd, SOL_SOCKET, SO_BINDTOIFINDEX)
                                                  : get_int(fd, option->level, option->name);
    if (IS_FIELD(option, wants_time) || IS_FIELD(option, wants_time_ns))
        options->wants_time = options->wants_time_ns = 0; /* each replaces the other */
    memcpy((char *)options + option->field, &value, sizeof value);
    if (IS_FIELD(option, multicast_source)) {
        struct ip_mreqn given = {{0}, {0}, 0};
        Host source = host_of_ipv4(&options->multicast_source);
        if (setting->length >= sizeof given) memcpy(&given, setting->value, sizeof given);
        options->multicast_device4 = given.imr_ifindex ? given.imr_ifindex
                                     : is_any(&source) ? 0
                                                       : device_with(&source);
    }
}

/* For a socket that another process may have set up. A TTL or TOS that is not set cannot be told
 * from one that is set to its default. */
static void note_all(int fd, Options *options) {
    for (const Option *each = OPTIONS; each < OPTIONS + COUNT(OPTIONS); each++) {
        int is_skipped = each->field >= offsetof(Options, multicast_source) ||
                         IS_FIELD(each, fragment_size) ||
                         (each->level == IPPROTO_IPV6 && options->family != AF_INET6);
        int is_unset =
            (IS_FIELD(each, tos) || IS_FIELD(each, tclass) || IS_FIELD(each, wants_time_ns)) &&
            !get_int(fd, each->level, each->name);
        if (each->treatment & NOTED && !is_skipped && !is_unset)
            note(fd, each, &(Setting){0, 0, NULL, 0}, options);
    }
}

/* On a socket that lives for the question. */
static int kernels_verdict(const Socket *socket, const Setting *setting) {
    int probe = sandbox.is_filtered ? -1 : open_probe(&socket->shared->options, 0, &NO_HOST);
    int result = probe < 0 ? 0 : set_on(probe, setting);
    if (probe >= 0) REAL(close)(probe);
    return result;
}

static int set_option(int fd, Socket *socket, const Setting *setting) {
    const Option *option = option_of(setting->level, setting->name);
    int treatment = option ? option->treatment : 0, result;
    int is_unknown = !option && turns_on(setting);
    int needs_kernel = is_unknown || (treatment & SENDING && turns_on(setting)) ||
                       (IS_FIELD(option, timestamping) && int_in(setting) & TX_TIMESTAMPING);
    char reason[REASON_ROOM];
    snprintf(reason, sizeof reason, "only the kernel does what option %d of level %d asks",
             setting->name, setting->level);
    if (socket->port) {
        if (needs_kernel && (result = kernels_verdict(socket, setting))) return result;
        if (needs_kernel && hand_back(socket, fd, reason)) return -ENOPROTOOPT;
        if (IS_FIELD(option, v6only) && socket->shared->options.family == AF_INET6)
            return -EINVAL; /* it is bound */
        if (setting->level == SOL_SOCKET && setting->name == SO_DETACH_FILTER) return -ENOENT;
    }
    if ((result = set_on(fd, setting))) return result;
    if (treatment & NOTED && !sandbox.forbids_rings)
        note(fd, option, setting, &socket->shared->options);
    socket->shared->version++;
    socket->shared->has_joined |= treatment & JOINS;
    if (is_unknown) return hand_back(socket, fd, reason);
    if (needs_kernel) strcpy(socket->obstacle, reason);
    if (!(treatment & SHOWN)) return 0;
    if (!(result = show_again(socket, fd, treatment & JOINS ? TO_JOIN : TO_UPDATE))) return 0;
    say("socket %d: %s", fd, socket->channel.error);
    if (treatment & JOINS)
        set_on(fd, &(Setting){setting->level, (int)option->field, setting->value, setting->length});
    return result == -EINVAL ? -EADDRNOTAVAIL : result;
}
