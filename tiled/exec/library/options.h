/* Socket options. The program's socket keeps most of them, so the kernel checks and reports them.
 * The caller holds `registry`. */

#ifndef IPV6_MULTICAST_ALL
#define IPV6_MULTICAST_ALL 29
#endif
#define RX_TIMESTAMPING                                                                            \
    (SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE |     \
     SOF_TIMESTAMPING_RAW_HARDWARE | SOF_TIMESTAMPING_SYS_HARDWARE)

typedef enum {
    HARMLESS, /* it holds for the bell, or changes nothing that a program can see */
    NOTED,    /* we read its value back into a field */
    OF_BIND,  /* the same, but it would upset the bell, so a probe stands in for the socket */
} Treatment;

typedef struct {
    int level, name;
    Treatment treatment;
    size_t field;
} Option;

#define OPTION(level, name, treatment, field) {level, name, treatment, offsetof(Options, field)}

static const Option OPTIONS[] = {
    {SOL_SOCKET, SO_RCVBUF, HARMLESS, 0},
    {SOL_SOCKET, SO_SNDBUF, HARMLESS, 0},
    {SOL_SOCKET, SO_RCVBUFFORCE, HARMLESS, 0},
    {SOL_SOCKET, SO_SNDBUFFORCE, HARMLESS, 0},
    {SOL_SOCKET, SO_RCVTIMEO, HARMLESS, 0},
    {SOL_SOCKET, SO_SNDTIMEO, HARMLESS, 0},
    {SOL_SOCKET, SO_RCVLOWAT, HARMLESS, 0},
    {SOL_SOCKET, SO_KEEPALIVE, HARMLESS, 0},
    {SOL_SOCKET, SO_LINGER, HARMLESS, 0},
    {SOL_SOCKET, SO_OOBINLINE, HARMLESS, 0},
    {SOL_SOCKET, SO_DEBUG, HARMLESS, 0},
    {SOL_SOCKET, SO_BSDCOMPAT, HARMLESS, 0},
    {SOL_SOCKET, SO_BUSY_POLL, HARMLESS, 0},
    {SOL_SOCKET, SO_INCOMING_CPU, HARMLESS, 0},
    {IPPROTO_IP, IP_FREEBIND, HARMLESS, 0},
    {IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, HARMLESS, 0},
    {IPPROTO_IP, IP_RECVERR, HARMLESS, 0},
    {IPPROTO_IPV6, IPV6_RECVERR, HARMLESS, 0},
    {IPPROTO_UDP, UDP_GRO, HARMLESS, 0},
    OPTION(SOL_SOCKET, SO_REUSEADDR, OF_BIND, reuse_address),
    OPTION(SOL_SOCKET, SO_REUSEPORT, OF_BIND, reuse_port),
    OPTION(SOL_SOCKET, SO_BINDTODEVICE, OF_BIND, device),
    OPTION(SOL_SOCKET, SO_BINDTOIFINDEX, OF_BIND, device),
    OPTION(IPPROTO_IPV6, IPV6_V6ONLY, OF_BIND, v6only),
    OPTION(SOL_SOCKET, SO_BROADCAST, NOTED, broadcast),
    OPTION(SOL_SOCKET, SO_TIMESTAMP, NOTED, wants_time),
    OPTION(SOL_SOCKET, SO_TIMESTAMPNS, NOTED, wants_time_ns),
    OPTION(SOL_SOCKET, SO_TIMESTAMPING, NOTED, timestamping),
    OPTION(SOL_SOCKET, SO_RXQ_OVFL, NOTED, wants_drops),
    OPTION(IPPROTO_UDP, UDP_SEGMENT, NOTED, segment),
    OPTION(IPPROTO_IP, IP_TOS, NOTED, tos),
    OPTION(IPPROTO_IP, IP_TTL, NOTED, marks.ttl),
    OPTION(IPPROTO_IP, IP_MULTICAST_TTL, NOTED, marks.multicast_ttl),
    OPTION(IPPROTO_IP, IP_MULTICAST_LOOP, NOTED, marks.multicast_loop),
    OPTION(IPPROTO_IP, IP_MULTICAST_IF, NOTED, multicast_source),
    OPTION(IPPROTO_IP, IP_MULTICAST_ALL, NOTED, multicast_all4),
    OPTION(IPPROTO_IP, IP_MTU_DISCOVER, NOTED, discovers4),
    OPTION(IPPROTO_IP, IP_PKTINFO, NOTED, wants_info4),
    OPTION(IPPROTO_IP, IP_RECVTTL, NOTED, wants_ttl),
    OPTION(IPPROTO_IP, IP_RECVTOS, NOTED, wants_tos),
    OPTION(IPPROTO_IP, IP_RECVORIGDSTADDR, NOTED, wants_destination4),
    OPTION(IPPROTO_IPV6, IPV6_TCLASS, NOTED, tclass),
    OPTION(IPPROTO_IPV6, IPV6_UNICAST_HOPS, NOTED, marks.ttl),
    OPTION(IPPROTO_IPV6, IPV6_MULTICAST_HOPS, NOTED, marks.multicast_ttl),
    OPTION(IPPROTO_IPV6, IPV6_MULTICAST_LOOP, NOTED, marks.multicast_loop),
    OPTION(IPPROTO_IPV6, IPV6_MULTICAST_IF, NOTED, multicast_device6),
    OPTION(IPPROTO_IPV6, IPV6_MULTICAST_ALL, NOTED, multicast_all6),
    OPTION(IPPROTO_IPV6, IPV6_MTU_DISCOVER, NOTED, discovers6),
    OPTION(IPPROTO_IPV6, IPV6_DONTFRAG, NOTED, dont_fragment),
    OPTION(IPPROTO_IPV6, IPV6_RECVPKTINFO, NOTED, wants_info6),
    OPTION(IPPROTO_IPV6, IPV6_RECVHOPLIMIT, NOTED, wants_hops),
    OPTION(IPPROTO_IPV6, IPV6_RECVTCLASS, NOTED, wants_tclass),
    OPTION(IPPROTO_IPV6, IPV6_RECVORIGDSTADDR, NOTED, wants_destination6),
};

typedef struct {
    int level, name;
    const void *value;
    socklen_t length;
} Setting;

static const Option *option_of(int level, int name) {
    for (const Option *each = OPTIONS; each < OPTIONS + COUNT(OPTIONS); each++)
        if (each->level == level && each->name == name) return each;
    return NULL;
}

static int is_option(const Option *option, size_t field) {
    return option && option->treatment != HARMLESS && option->field == field;
}

static int set_on(int fd, const Setting *setting) {
    return (int)or_errno(
        REAL(setsockopt)(fd, setting->level, setting->name, setting->value, setting->length));
}

/* A probe with the options of binding as the program has set them. */
static int open_stand_in(const Options *options, const Host *source) {
    int probe = open_probe(options, options->device, source);
    if (probe >= 0) {
        set_int(probe, SOL_SOCKET, SO_REUSEADDR, options->reuse_address);
        set_int(probe, SOL_SOCKET, SO_REUSEPORT, options->reuse_port);
    }
    return probe;
}

/* Of a setting that the kernel has accepted on `fd`. */
static int is_beyond_us(int fd, const Option *option, const Setting *setting) {
    if (is_option(option, offsetof(Options, timestamping)))
        return get_int(fd, option->level, option->name) & ~RX_TIMESTAMPING;
    if (is_option(option, offsetof(Options, marks.ttl)) ||
        is_option(option, offsetof(Options, marks.multicast_ttl)))
        return !get_int(fd, option->level, option->name);
    for (socklen_t at = 0; !option && setting->value && at < setting->length; at++)
        if (((const uint8_t *)setting->value)[at]) return 1; /* to turn anything off is no harm */
    return 0;
}

static void note(int fd, const Option *option, const Setting *setting, Options *options) {
    int name = option->name == SO_BINDTODEVICE && option->level == SOL_SOCKET ? SO_BINDTOIFINDEX
                                                                              : option->name;
    int value = get_int(fd, option->level, name);
    if (option->treatment == HARMLESS) return;
    if (is_option(option, offsetof(Options, wants_time)) ||
        is_option(option, offsetof(Options, wants_time_ns)))
        options->wants_time = options->wants_time_ns = 0; /* each replaces the other */
    memcpy((char *)options + option->field, &value, sizeof value);
    if (is_option(option, offsetof(Options, multicast_source))) {
        struct ip_mreqn given = {{0}, {0}, 0};
        Host source = host_of_ipv4(&options->multicast_source);
        if (setting->length >= sizeof given) memcpy(&given, setting->value, sizeof given);
        options->multicast_device4 = given.imr_ifindex ? given.imr_ifindex : device_with(&source);
    }
}

static int set_before_bind(int fd, Socket *socket, const Option *option, const Setting *setting) {
    int is_held_back = is_option(option, offsetof(Options, device)); /* it cannot be undone */
    int target = is_held_back ? open_stand_in(&socket->options, &NO_HOST) : fd;
    int result = target < 0 ? target : set_on(target, setting);
    if (!result && is_beyond_us(target, option, setting))
        snprintf(socket->obstacle, sizeof socket->obstacle,
                 "a channel cannot do what option %d of level %d asks", setting->name,
                 setting->level);
    if (!result && option) note(target, option, setting, &socket->options);
    if (is_held_back && target >= 0) REAL(close)(target);
    return result;
}

static int set_when_taken(int fd, Use used, const Option *option, const Setting *setting) {
    Options *options = &used.slot->options;
    int probe = open_stand_in(options, &NO_HOST),
        result = probe < 0 ? probe : set_on(probe, setting);
    if (!result && is_option(option, offsetof(Options, v6only))) result = -EINVAL; /* it is bound */
    if (!result && is_beyond_us(probe, option, setting))
        result =
            REFUSE(ENOPROTOOPT, "socket %d: a channel cannot do what option %d of level %d asks",
                   fd, setting->name, setting->level);
    if (!result && option) {
        Marks before = options->marks;
        if (option->treatment != OF_BIND) set_on(fd, setting);
        if (option->treatment == OF_BIND || is_option(option, offsetof(Options, multicast_all4)) ||
            is_option(option, offsetof(Options, multicast_all6)))
            sort(used.attachment);
        note(probe, option, setting, options);
        used.slot->version = ++used.attachment->shared->versions;
        if (memcmp(&before, &options->marks, sizeof before))
            result = apply_marks(used.attachment, &options->marks);
        tend(used.attachment);
    }
    if (probe >= 0) REAL(close)(probe);
    return result;
}

static int set_option(int fd, Socket *socket, const Setting *setting) {
    const GroupOption *of_group = group_option(setting->level, setting->name);
    const Option *option = option_of(setting->level, setting->name);
    Use used = {socket->attachment, socket->slot};
    Membership wanted;
    int result;
    if (of_group && (setting->level == IPPROTO_IP || socket->options.family == AF_INET6)) {
        if ((result = read_membership(of_group, setting->value, setting->length, &wanted)))
            return result;
        return used.attachment
                   ? change_membership(used.attachment, used.slot, wanted, of_group->joins)
                   : change_before_bind(socket, &wanted, of_group->joins);
    }
    if (option && option->treatment == HARMLESS) return set_on(fd, setting);
    if (!used.attachment) return set_before_bind(fd, socket, option, setting);
    lock(used.attachment);
    result = set_when_taken(fd, used, option, setting);
    unlock(used.attachment);
    return result;
}

static int tells_of_peer(int level, int name) {
    return (level == IPPROTO_IP && name == IP_MTU) ||
           (level == SOL_SOCKET && name == SO_PEERNAME) ||
           (level == IPPROTO_IPV6 && (name == IPV6_MTU || name == IPV6_PATHMTU));
}

/* Whether the socket itself would give the wrong answer. */
static int is_ours_to_tell(int level, int name) {
    const Option *option = option_of(level, name);
    return (option && option->treatment == OF_BIND) || tells_of_peer(level, name);
}

static int get_option(const Socket *socket, int level, int name, void *value, socklen_t *length) {
    Slot seen = {.options = socket->options};
    int probe, result;
    if (socket->attachment) {
        lock(socket->attachment);
        seen = *socket->slot;
        unlock(socket->attachment);
    }
    if (!tells_of_peer(level, name)) seen.source = NO_HOST;
    if ((probe = open_stand_in(&seen.options, &seen.source)) < 0) return probe;
    if (seen.peer.port && tells_of_peer(level, name))
        connect_to(probe, seen.options.family, &seen.peer);
    result = (int)or_errno(REAL(getsockopt)(probe, level, name, value, length));
    REAL(close)(probe);
    return result;
}
