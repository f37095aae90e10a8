/* Receiving. A call that finds nothing waits in the kernel, by peeking at the bell. */

#define MOST_VECTORS 1024

typedef struct {
    struct msghdr *message;
    size_t used;
} Controls;

static void put_control(Controls *controls, int level, int type, const void *value, size_t length) {
    struct msghdr *message = controls->message;
    size_t room = is_wild(message->msg_control) ? 0 : message->msg_controllen - controls->used;
    struct cmsghdr header = {MIN(CMSG_LEN(length), room), level, type};
    char *at;
    if (room < CMSG_LEN(length)) message->msg_flags |= MSG_CTRUNC;
    if (room < sizeof header) return;
    at = (char *)message->msg_control + controls->used;
    memcpy(at, &header, sizeof header);
    memcpy(at + sizeof header, value, header.cmsg_len - sizeof header);
    controls->used += MIN(CMSG_SPACE(length), room);
}

static void put_int(Controls *controls, int level, int type, int value) {
    put_control(controls, level, type, &value, sizeof value);
}

static void put_times(Controls *controls, const Options *options, const Datagram *datagram) {
    struct timespec times[3] = {{datagram->timestamp / SECOND, datagram->timestamp % SECOND}};
    struct timeval coarse = {times[0].tv_sec, times[0].tv_nsec / 1000};
    int in_hardware = options->timestamping & SOF_TIMESTAMPING_RAW_HARDWARE &&
                      datagram->flags & TILED_HARDWARE_TIME;
    if (options->wants_time)
        put_control(controls, SOL_SOCKET, SO_TIMESTAMP, &coarse, sizeof coarse);
    if (options->wants_time_ns)
        put_control(controls, SOL_SOCKET, SO_TIMESTAMPNS, times, sizeof *times);
    if (in_hardware) times[2] = times[0];
    if (!(options->timestamping & SOF_TIMESTAMPING_SOFTWARE)) memset(times, 0, sizeof *times);
    if (times[0].tv_sec || in_hardware)
        put_control(controls, SOL_SOCKET, SO_TIMESTAMPING, times, sizeof times);
}

/* In the kernel's order. */
static size_t put_controls(Use used, const Datagram *datagram, struct msghdr *message) {
    const Options *options = &used.slot->options;
    Place destination = {datagram->destination, datagram->interface, datagram->destination_port};
    Controls controls = {message, 0};
    int drops = options->wants_drops
                    ? (int)(tiled_lost(&used.attachment->channel) + used.slot->dropped)
                    : 0;
    Name name;
    if (options->wants_time | options->wants_time_ns | options->timestamping)
        put_times(&controls, options, datagram);
    if (drops) put_int(&controls, SOL_SOCKET, SO_RXQ_OVFL, drops);
    if (options->wants_info6) {
        struct in6_pktinfo info = {datagram->destination, datagram->interface};
        put_control(&controls, IPPROTO_IPV6, IPV6_PKTINFO, &info, sizeof info);
    }
    if (datagram->flags & TILED_IPV6) {
        if (options->wants_hops) put_int(&controls, IPPROTO_IPV6, IPV6_HOPLIMIT, datagram->ttl);
        if (options->wants_tclass) put_int(&controls, IPPROTO_IPV6, IPV6_TCLASS, datagram->tos);
        if (options->wants_destination6)
            put_control(&controls, IPPROTO_IPV6, IPV6_ORIGDSTADDR, &name,
                        name_of(&destination, AF_INET6, &name));
        return controls.used;
    }
    if (options->wants_info4) {
        const Host *local =
            !(datagram->flags & TILED_TO_MANY)
                ? &datagram->destination
                : &route_of(used.attachment, used.slot, &datagram->source, &NO_HOST, 0)->source;
        struct in_pktinfo info = {
            (int)datagram->interface, {local->s6_addr32[3]}, {datagram->destination.s6_addr32[3]}};
        put_control(&controls, IPPROTO_IP, IP_PKTINFO, &info, sizeof info);
    }
    if (options->wants_ttl) put_int(&controls, IPPROTO_IP, IP_TTL, datagram->ttl);
    if (options->wants_tos) put_control(&controls, IPPROTO_IP, IP_TOS, &datagram->tos, 1);
    if (options->wants_destination4)
        put_control(&controls, IPPROTO_IP, IP_ORIGDSTADDR, &name,
                    name_of(&destination, AF_INET, &name));
    return controls.used;
}

/* One call's request. `room` stands for msg_namelen where the call has no message of its own. */
typedef struct {
    struct mmsghdr *messages;
    unsigned count;
    int flags, is_bare,
        has_some; /* it takes no ancillary data; an error must wait for the next call */
    socklen_t *room;
} Reading;

static inline int deliver(Use used, const Datagram *datagram, const Reading *reading,
                          struct mmsghdr *into) {
    struct msghdr *message = &into->msg_hdr;
    size_t copied = 0;
    for (size_t index = 0; index < message->msg_iovlen && copied < datagram->length; index++) {
        const struct iovec *piece = &message->msg_iov[index];
        size_t length = MIN(piece->iov_len, datagram->length - copied);
        if (!length) continue;
        if (unlikely(is_wild(piece->iov_base))) return -EFAULT;
        memcpy(piece->iov_base, datagram->payload + copied, length);
        copied += length;
    }
    into->msg_len = reading->flags & MSG_TRUNC ? datagram->length : (unsigned)copied;
    used.slot->last_timestamp = datagram->timestamp;
    if (!reading->is_bare) {
        message->msg_flags =
            (reading->flags & MSG_CMSG_CLOEXEC) | (copied < datagram->length ? MSG_TRUNC : 0);
        message->msg_controllen = put_controls(used, datagram, message);
    }
    if (message->msg_name) {
        Place source = {datagram->source, datagram->interface, datagram->source_port};
        return give_name(&source, used.slot->options.family, message->msg_name,
                         reading->is_bare ? reading->room : &message->msg_namelen);
    }
    return 0;
}

/* If not, the real call refuses it before it does anything. */
static inline int is_sound(const struct msghdr *message) {
    if (is_wild(message) || message->msg_iovlen > MOST_VECTORS ||
        (message->msg_name && (int)message->msg_namelen < 0) ||
        (message->msg_iovlen && is_wild(message->msg_iov)))
        return 0;
    for (size_t index = 0; index < message->msg_iovlen; index++)
        if ((ssize_t)message->msg_iov[index].iov_len < 0) return 0;
    return 1;
}

/* Returns how many it took, which may be 0. */
static inline int take_waiting(Use used, const Reading *reading) {
    const Datagram *datagram;
    unsigned count = 0;
    int result;
    if (unlikely(result = used.slot->error)) {
        if (!reading->has_some) used.slot->error = 0;
        return -result;
    }
    while (count < reading->count && (!count || is_sound(&reading->messages[count].msg_hdr)) &&
           (datagram = next_for(used.attachment, used.slot))) {
        result = deliver(used, datagram, reading, &reading->messages[count]);
        if (!(reading->flags & MSG_PEEK)) consume(used.attachment, used.slot, datagram);
        if (unlikely(result)) return count ? (int)count : result;
        count++;
    }
    return (int)count;
}

static int may_block(int fd, int flags) {
    return !(flags & MSG_DONTWAIT) && !(REAL(fcntl)(fd, F_GETFL) & O_NONBLOCK);
}

#define NOT_OURS (-4096) /* the real call must do it */

static int may_spin(int fd, int flags, int64_t *until) {
    if (!settings.spin_ns) return 0;
    if (!*until) *until = may_block(fd, flags) ? tiled_now() + settings.spin_ns : 1;
    return tiled_now() < *until;
}

/* Returns how many, once there is one; 0 after a shutdown; minus an errno; or NOT_OURS. */
static inline int receive(int fd, const Reading *reading) {
    const Slot *slept_on = NULL;
    int64_t spin_until = 0;
    ssize_t peeked = 1;
    char bell;
    while (peeked < 0 || socket_of(fd)) {
        Use used = use(fd);
        int result = 0, goes_round = 0;
        if (likely(used.slot)) {
            int has_slept = used.slot == slept_on;
            if (unlikely(has_slept)) used.slot->sleepers--, used.slot->nudges = 0;
            if (likely(peeked > 0)) result = take_waiting(used, reading);
            if (!result && has_slept && peeked > 0) used.slot->is_up = 1; /* a bell came late */
            settle(used.attachment, used.slot, fd);
            if (unlikely(!result) && peeked > 0) {
                goes_round = has_news(used.attachment, used.slot) ||
                             may_spin(fd, reading->flags, &spin_until);
                used.slot->sleepers += !goes_round;
            }
            done(used);
        }
        if (likely(result)) return result;
        if (peeked <= 0) return (int)peeked;
        slept_on = goes_round ? NULL : used.slot;
        if (!goes_round)
            peeked = or_errno(REAL(recv)(fd, &bell, 1, MSG_PEEK | (reading->flags & MSG_DONTWAIT)));
    }
    return NOT_OURS;
}

static ssize_t receive_bare(int fd, const struct iovec *pieces, size_t count, int flags, void *name,
                            socklen_t *room) {
    struct mmsghdr message = {
        .msg_hdr = {.msg_name = name, .msg_iov = (struct iovec *)pieces, .msg_iovlen = count}};
    Reading reading = {&message, 1, flags, 1, 0, room};
    int result = unlikely(flags & MSG_ERRQUEUE) ? NOT_OURS : receive(fd, &reading);
    if (unlikely(!result) && name && !is_wild(room)) *room = 0;
    return result > 0 ? (ssize_t)message.msg_len : result;
}

static ssize_t receive_message(int fd, struct msghdr *given, int flags) {
    struct mmsghdr message;
    Reading reading = {&message, 1, flags, 0, 0, NULL};
    int result;
    if (flags & MSG_ERRQUEUE || !is_sound(given)) return NOT_OURS;
    message.msg_hdr = *given;
    if ((result = receive(fd, &reading)) < 0) return result;
    if (given->msg_name) given->msg_namelen = result ? message.msg_hdr.msg_namelen : 0;
    given->msg_controllen = result ? message.msg_hdr.msg_controllen : 0;
    given->msg_flags = result ? message.msg_hdr.msg_flags : flags & MSG_CMSG_CLOEXEC;
    return result ? (ssize_t)message.msg_len : 0;
}

/* As in the kernel, the time-out is looked at only after a datagram has come. */
static int receive_many(int fd, struct mmsghdr *messages, unsigned count, int flags,
                        struct timespec *timeout) {
    Reading reading = {messages, count, flags, 0, 0, NULL};
    int64_t deadline = INT64_MAX, left = 1;
    if (flags & MSG_ERRQUEUE || !count || !is_sound(&messages->msg_hdr)) return NOT_OURS;
    if (timeout) {
        if (is_wild(timeout) || timeout->tv_sec < 0 || (uint64_t)timeout->tv_nsec >= SECOND)
            return NOT_OURS;
        deadline = tiled_now() + MIN(timeout->tv_sec, INT_MAX) * SECOND + timeout->tv_nsec;
    }
    while (left && reading.messages < messages + count && is_sound(&reading.messages->msg_hdr)) {
        int result;
        reading.count = timeout ? 1 : (unsigned)(messages + count - reading.messages);
        if ((result = receive(fd, &reading)) < 0 && !reading.has_some) return result;
        if (result < 0) break;
        if (!result) { /* after a shutdown, each message is an empty one */
            reading.messages->msg_len = 0;
            reading.messages->msg_hdr.msg_controllen = 0;
            result = 1;
        }
        reading.messages += result;
        reading.has_some = 1;
        if (flags & MSG_WAITFORONE) reading.flags |= MSG_DONTWAIT;
        if (timeout) {
            left = deadline - MIN(deadline, tiled_now());
            *timeout = (struct timespec){left / SECOND, left % SECOND};
        }
        if (reading.flags & MSG_DONTWAIT && !timeout) break; /* it took all that there was */
    }
    return (int)(reading.messages - messages);
}

/* FIONREAD, and the time of the last datagram. */
static int tell_of_datagram(Use used, int fd, unsigned long request, void *out) {
    int64_t time = used.slot->last_timestamp;
    if (is_wild(out)) return -EFAULT;
    if (request == FIONREAD) {
        const Datagram *next = next_for(used.attachment, used.slot);
        int length = next ? next->length : 0;
        memcpy(out, &length, sizeof length);
        settle(used.attachment, used.slot, fd);
    } else {
        struct timespec parts = {time / SECOND, time % SECOND / (request == SIOCGSTAMP ? 1000 : 1)};
        if (!time) return -ENOENT;
        memcpy(out, &parts, sizeof parts);
    }
    return 0;
}
