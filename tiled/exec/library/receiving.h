/* Receiving. A served socket's datagrams are in its rings and in the kernel, and the oldest is
 * next. */

#define MOST_VECTORS 1024
#define LOOKS_OF_A_SPINNER 64 /* in a row, and in vain: it waits in no way that we cannot see */
#define KERNEL_IS_NEXT (-4097)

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
static size_t put_controls(Socket *socket, const Datagram *datagram, struct msghdr *message) {
    const Options *options = &socket->shared->options;
    Place destination = {datagram->destination, datagram->interface, datagram->destination_port};
    Controls controls = {message, 0};
    int drops = options->wants_drops ? (int)tiled_view_lost(view_of(socket)) : 0;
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
        const Host *local = !(datagram->flags & TILED_TO_MANY)
                                ? &datagram->destination
                                : &route_of(socket, &datagram->source, &NO_HOST, 0)->source;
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

/* One call's request. */
typedef struct {
    struct mmsghdr *messages;
    unsigned count;
    int flags;
    int is_bare;  /* it takes no ancillary data */
    int has_some; /* an error must wait for the next call */
} Reading;

static inline int deliver(Socket *socket, const Datagram *datagram, const Reading *reading,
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
    socket->shared->last_timestamp = datagram->timestamp;
    if (!reading->is_bare) {
        message->msg_flags =
            (reading->flags & MSG_CMSG_CLOEXEC) | (copied < datagram->length ? MSG_TRUNC : 0);
        message->msg_controllen = put_controls(socket, datagram, message);
    }
    if (message->msg_name) {
        Place source = {datagram->source, datagram->interface, datagram->source_port};
        return give_name(&source, socket->shared->options.family, message->msg_name,
                         &message->msg_namelen);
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

/* When the kernel's next datagram came: 0 if that is not known, or minus an errno. */
COLD static int64_t kernels_next(int fd) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(struct timespec))];
    } first = {{0}}; /* a time that the program has asked for is the first of the ancillary data */
    struct msghdr message = {.msg_control = &first, .msg_controllen = sizeof first};
    int64_t before = tiled_clock(CLOCK_REALTIME), time;
    struct timespec parts = {0, 0};
    int type;
    if (REAL(recvmsg)(fd, &message, MSG_PEEK | MSG_DONTWAIT) < 0) return -errno;
    type = first.header.cmsg_level == SOL_SOCKET ? first.header.cmsg_type : 0;
    if (type == SO_TIMESTAMP || type == SO_TIMESTAMPNS || type == SO_TIMESTAMPING)
        memcpy(&parts, CMSG_DATA(&first.header), sizeof parts);
    else
        REAL(ioctl)(fd, SIOCGSTAMPNS, &parts);
    time = parts.tv_sec * SECOND + parts.tv_nsec * (type == SO_TIMESTAMP ? 1000 : 1);
    return time < before ? time : 0; /* one with no stamp gets the time of asking */
}

/* Returns 0 if `next` is the oldest, KERNEL_IS_NEXT, or the socket's pending error. While the
 * kernel has nothing, one system call answers for all that is in the rings. */
static inline int compare_with_kernel(Socket *socket, int fd, const Datagram *next) {
    int64_t waiting, time;
    if (likely(socket->port || socket->shared->kernel_is_later > 0)) return 0;
    waiting = count_unread(socket);
    if ((time = kernels_next(fd)) == -EAGAIN) socket->shared->kernel_is_later = waiting;
    if (time < 0) return time == -EAGAIN ? 0 : (int)time;
    return time <= next->timestamp ? KERNEL_IS_NEXT : 0;
}

/* Returns how many it took, which may be 0; minus an errno; or KERNEL_IS_NEXT. */
static inline int take_waiting(Socket *socket, int fd, const Reading *reading) {
    Shared *shared = socket->shared;
    tiled_reader *reader;
    Datagram next;
    unsigned count = 0;
    int result = 0;
    if (is_cut_off(socket)) return -ENETDOWN;
    note_errors(socket);
    if (unlikely(result = shared->error)) {
        if (!reading->has_some) shared->error = shared->is_settled = 0;
        return -result;
    }
    while (count < reading->count && (!count || is_sound(&reading->messages[count].msg_hdr)) &&
           (reader = read_ring(socket, &next))) {
        if (unlikely(result = compare_with_kernel(socket, fd, &next))) {
            if (result != KERNEL_IS_NEXT && (count || reading->has_some)) shared->error = -result;
            break;
        }
        result = deliver(socket, &next, reading, &reading->messages[count]);
        if (!(reading->flags & MSG_PEEK)) consume(socket, reader);
        if (unlikely(result)) break;
        count++;
    }
    /* Nothing of ours runs before a sleep in epoll, so the doorbell must be asked for now. */
    if (shared->is_in_epoll && !shared->is_settled && !view_to_read(socket)) settle(socket);
    return count ? (int)count : result;
}

static int may_block(int fd, int flags) {
    return !(flags & MSG_DONTWAIT) && !(REAL(fcntl)(fd, F_GETFL) & O_NONBLOCK);
}

/* Of SO_RCVTIMEO or SO_SNDTIMEO. */
static int64_t deadline_of(int fd, int option) {
    struct timeval patience = {0, 0};
    socklen_t length = sizeof patience;
    REAL(getsockopt)(fd, SOL_SOCKET, option, &patience, &length);
    if (!patience.tv_sec && !patience.tv_usec) return FOR_EVER;
    return tiled_now() + MIN(patience.tv_sec, INT_MAX) * SECOND + patience.tv_usec * 1000;
}

/* What a call that found nothing knows from one sleep to the next. */
typedef struct {
    int64_t deadline, spin_until; /* 0 before the first */
    unsigned interruptions, signals;
    int has_rung, kernel_said;
} Waiting;

/* Returns 1 to look again, 0 after a shutdown, or minus an errno, as a blocking receive would. */
static int await_datagram(int fd, int flags, Waiting *waiting) {
    int blocks = waiting->deadline || may_block(fd, flags), result, has_news;
    struct pollfd fds[2] = {{-1, POLLIN, 0}, {fd, POLLIN | POLLRDHUP, 0}};
    int64_t slice = tend_if_due();
    unsigned signals;
    Socket *socket = use(fd);
    if (!socket) return 1;
    if (socket->is_served && (blocks || ++socket->empty_looks >= LOOKS_OF_A_SPINNER))
        note_awaited(socket, fd);
    if (blocks && !waiting->deadline) {
        waiting->deadline =
            socket->shared->options.has_timeout ? deadline_of(fd, SO_RCVTIMEO) : FOR_EVER;
        waiting->spin_until = settings.spin_ns ? tiled_now() + settings.spin_ns : 0;
    }
    result = !blocks                                                              ? -EAGAIN
             : socket->shared->cannot_receive || waiting->kernel_said & POLLRDHUP ? 0
                                                                                  : 1;
    has_news = result <= 0 || !socket->is_served ||
               (waiting->spin_until && tiled_now() < waiting->spin_until) ||
               news_before_sleep(socket, waiting->has_rung);
    fds[0].fd = socket->poller;
    if (TILED_LOAD(next_tending, RELAXED) == 0) slice = 0;
    done(socket);
    if (result <= 0) return result;
    if (thread.interruptions != waiting->interruptions ||
        (thread.signals != waiting->signals && waiting->deadline != FOR_EVER))
        return -EINTR;
    if (has_news) return 1;
    if (!time_until(waiting->deadline)) return -EAGAIN;
    if (waiting->kernel_said == POLLERR) fds[1].fd = -1, slice = TILED_MS; /* its error queue */
    signals = thread.signals;
    result = sleep_in_poll(fds, 2, MIN(slice, time_until(waiting->deadline)), NULL);
    if (result == -EINTR &&
        (thread.interruptions != waiting->interruptions || waiting->deadline != FOR_EVER ||
         (thread.signals == signals && !do_others_restart())))
        return result;
    waiting->has_rung = result > 0 && fds[0].revents;
    waiting->kernel_said = result > 0 ? fds[1].revents : 0;
    return 1;
}

/* Returns how many, once there is one; 0 after a shutdown; minus an errno; or NOT_OURS. */
static inline int receive(int fd, const Reading *reading) {
    Waiting waiting = {0, 0, thread.interruptions, thread.signals, 0, 0};
    for (;;) {
        Socket *socket = use(fd);
        int result, has_kernel;
        if (unlikely(!socket)) return NOT_OURS;
        if (unlikely(!socket->is_served && !socket->port)) {
            done(socket);
            return NOT_OURS;
        }
        result = take_waiting(socket, fd, reading);
        has_kernel = !socket->port && (!result || result == KERNEL_IS_NEXT);
        if (unlikely(!socket->shared->is_awaited) && has_kernel && may_block(fd, reading->flags))
            note_awaited(socket, fd);
        done(socket);
        if (has_kernel) {
            int saved_errno = errno, is_next = result == KERNEL_IS_NEXT;
            result =
                (int)or_errno(REAL(recvmmsg)(fd, reading->messages, is_next ? 1 : reading->count,
                                             reading->flags | MSG_DONTWAIT, NULL));
            errno = saved_errno;
            if (result > 0 && (socket = use(fd))) {
                socket->shared->last_timestamp = socket->empty_looks = 0;
                done(socket);
            }
            if (result == -EAGAIN && is_next) continue;
            if (result == -EAGAIN) result = 0;
        }
        if (likely(result)) return result;
        if ((result = await_datagram(fd, reading->flags, &waiting)) <= 0) return result;
    }
}

static ssize_t receive_bare(int fd, const struct iovec *pieces, size_t count, int flags, void *name,
                            socklen_t *room) {
    struct mmsghdr message = {
        .msg_hdr = {.msg_name = name, .msg_iov = (struct iovec *)pieces, .msg_iovlen = count}};
    Reading reading = {&message, 1, flags, 1, 0};
    int result, fault = !name ? 0 : is_wild(room) ? -EFAULT : (int)*room < 0 ? -EINVAL : 0;
    if (unlikely(flags & MSG_ERRQUEUE)) return NOT_OURS;
    if (name && !fault) message.msg_hdr.msg_namelen = *room;
    if ((result = receive(fd, &reading)) < 0) return result;
    if (unlikely(fault)) return fault; /* as in the kernel, the datagram is gone by then */
    if (name) *room = result ? message.msg_hdr.msg_namelen : 0;
    return result ? (ssize_t)message.msg_len : 0;
}

static ssize_t receive_message(int fd, struct msghdr *given, int flags) {
    struct mmsghdr message;
    Reading reading = {&message, 1, flags, 0, 0};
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
    Reading reading = {messages, count, flags, 0, 0};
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
    }
    return (int)(reading.messages - messages);
}

/* FIONREAD, and the time of the last datagram. The caller holds the socket's lock. */
static int tell_of_datagram(Socket *socket, int fd, unsigned long request, void *out) {
    int64_t time = socket->shared->last_timestamp;
    struct timespec parts = {time / SECOND, time % SECOND / (request == SIOCGSTAMP ? 1000 : 1)};
    Datagram next;
    int result;
    if (!socket->is_served) return NOT_OURS;
    if (request != FIONREAD) {
        if (time) memcpy(out, &parts, sizeof parts);
        return time ? 0 : NOT_OURS;
    }
    if (!read_ring(socket, &next)) return NOT_OURS;
    if ((result = compare_with_kernel(socket, fd, &next)) == KERNEL_IS_NEXT) return NOT_OURS;
    if (result) socket->shared->error = -result;
    memcpy(out, &(int){next.length}, sizeof(int));
    return 0;
}
