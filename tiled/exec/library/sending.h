/* Sending from a stand-in, with the kernel's checks in the kernel's order. */

#define MOST_SEGMENTS 128
#define LONGEST_IPV4 65507
#define LONGEST_IPV6 65527
#define BREATHER_NS 20000 /* before EAGAIN, since polling always says that there is room */

typedef struct {
    Place to;
    Host from;
    int tos, ttl, segment;
    size_t length;
} Envelope;

static int read_destination(const Shared *shared, const struct msghdr *message,
                            Envelope *envelope) {
    const void *name = message->msg_name;
    socklen_t length = message->msg_namelen;
    int is_six = shared->options.family == AF_INET6, family = AF_UNSPEC;
    if (name && length && is_wild(name)) return -EFAULT;
    if (name && length >= sizeof(sa_family_t)) family = family_of(name);
    if (is_six && name) {
        if (length < (family == AF_INET6 ? SHORT_NAME6 : sizeof(sa_family_t))) return -EINVAL;
        if (family != AF_INET6 && family != AF_INET && family != AF_UNSPEC) return -EINVAL;
        if (family == AF_INET && shared->options.v6only) return -ENETUNREACH;
        if (family == AF_UNSPEC) name = NULL;
    }
    if (name && !(is_six && family == AF_INET6)) {
        if (length < sizeof(struct sockaddr_in)) return -EINVAL;
        if (family != AF_INET && family != AF_UNSPEC) return -EAFNOSUPPORT;
    }
    if (!name && !shared->peer.port) return -EDESTADDRREQ;
    envelope->to = name ? place_of(name, length) : shared->peer;
    if (is_ipv4(&envelope->to.host) && shared->options.v6only) return -ENETUNREACH;
    return envelope->to.port ? 0 : -EINVAL;
}

static int read_packet_info(const struct cmsghdr *control, Envelope *envelope) {
    size_t length = control->cmsg_len - CMSG_LEN(0);
    struct in6_pktinfo six;
    struct in_pktinfo four;
    if (control->cmsg_level == IPPROTO_IP) {
        if (length != sizeof four) return -EINVAL;
        memcpy(&four, CMSG_DATA(control), sizeof four);
        six = (struct in6_pktinfo){host_of_ipv4(&four.ipi_spec_dst), (unsigned)four.ipi_ifindex};
    } else {
        if (length < sizeof six) return -EINVAL;
        memcpy(&six, CMSG_DATA(control), sizeof six);
        if (is_ipv4(&envelope->to.host) && !is_ipv4(&six.ipi6_addr)) return -EINVAL;
    }
    if (six.ipi6_ifindex) envelope->to.scope = six.ipi6_ifindex;
    if (!is_any(&six.ipi6_addr)) envelope->from = six.ipi6_addr;
    return 0;
}

static int read_control(const Shared *shared, const struct cmsghdr *control, Envelope *envelope) {
    int is_four = is_ipv4(&envelope->to.host), level = control->cmsg_level,
        type = control->cmsg_type;
    int own_level = is_four ? IPPROTO_IP : IPPROTO_IPV6, value = 0;
    size_t length = control->cmsg_len - CMSG_LEN(0);
    memcpy(&value, CMSG_DATA(control), MIN(length, sizeof value));
    if (level == IPPROTO_UDP) {
        envelope->segment = value;
        return type == UDP_SEGMENT && length == sizeof(uint16_t) ? 0 : -EINVAL;
    }
    if (level == IPPROTO_IPV6 ? type == IPV6_PKTINFO && shared->options.family == AF_INET6
                              : level == own_level && type == IP_PKTINFO)
        return read_packet_info(control, envelope);
    if (level == SOL_SOCKET ? type == SCM_RIGHTS || type == SCM_CREDENTIALS : level != own_level)
        return 0;
    if (level == own_level && type == (is_four ? IP_TOS : IPV6_TCLASS)) {
        if ((length != sizeof value && !(is_four && length == 1)) || value < (is_four ? 0 : -1) ||
            value > 255)
            return -EINVAL;
        envelope->tos = value & 0xff;
        return 0;
    }
    if (level == own_level && type == (is_four ? IP_TTL : IPV6_HOPLIMIT)) {
        if (length != sizeof value || value > 255 || (is_four ? value < 1 : value < -1))
            return -EINVAL;
        envelope->ttl = value;
        return 0;
    }
    return REFUSE(EINVAL, "a channel cannot do what ancillary data %d of level %d asks", type,
                  level);
}

static int read_controls(const Shared *shared, const struct msghdr *message, Envelope *envelope) {
    size_t at = 0, length = message->msg_controllen;
    int result = length > INT_MAX ? -ENOBUFS : is_wild(message->msg_control) ? -EFAULT : 0;
    while (!result && at + sizeof(struct cmsghdr) <= length) {
        union {
            struct cmsghdr header;
            char bytes[64];
        } control; /* the program's own need not be aligned */
        memcpy(&control, (const char *)message->msg_control + at, MIN(sizeof control, length - at));
        if (control.header.cmsg_len < sizeof control.header ||
            control.header.cmsg_len > length - at)
            return -EINVAL;
        result = read_control(shared, &control.header, envelope);
        at += CMSG_ALIGN(control.header.cmsg_len);
    }
    return result;
}

static void fill_in_defaults(const Options *options, Envelope *envelope) {
    Place *to = &envelope->to;
    int is_four = is_ipv4(&to->host);
    if (is_any(&to->host))
        to->host = !is_four                  ? in6addr_loopback
                   : is_any(&envelope->from) ? host_of_number(INADDR_LOOPBACK)
                                             : envelope->from;
    if (!to->scope) to->scope = (uint32_t)options->device;
    if (is_group(&to->host)) {
        if (!to->scope)
            to->scope =
                (uint32_t)(is_four ? options->multicast_device4 : options->multicast_device6);
        if (is_four && is_any(&envelope->from))
            envelope->from = host_of_ipv4(&options->multicast_source);
    }
    if (is_any(&envelope->from)) envelope->from = NO_HOST;
}

static int check_size(Socket *socket, const Envelope *envelope, int mtu) {
    const Options *options = &socket->shared->options;
    int is_four = is_ipv4(&envelope->to.host),
        discovers = is_four ? options->discovers4 : options->discovers6;
    int must_fit = discovers == IP_PMTUDISC_DO || discovers == IP_PMTUDISC_PROBE ||
                   (!is_four && options->dont_fragment);
    size_t each =
        envelope->segment ? MIN(envelope->length, (size_t)envelope->segment) : envelope->length;
    if (envelope->length > (is_four ? LONGEST_IPV4 : LONGEST_IPV6)) return -EMSGSIZE;
    if ((must_fit || envelope->segment) && mtu && each + (is_four ? 28 : 48) > (size_t)mtu)
        return -EMSGSIZE;
    if (envelope->length > each * MOST_SEGMENTS) return -EINVAL;
    if (!is_four && options->fragment_size && each + 48 > (size_t)options->fragment_size)
        return REFUSE(EMSGSIZE,
                      "a datagram of %zu bytes is above the socket's IPV6_MTU, and the "
                      "channel '%s' cannot fragment for that",
                      each, socket->channel_name);
    if (each <= (size_t)socket->channel.max_datagram) return 0;
    return REFUSE(
        EMSGSIZE,
        "a datagram of %zu bytes is above the max_datagram of the channel '%s'. Raise that.", each,
        socket->channel_name);
}

/* A channel has one of each for all that it sends. */
static int check_marks(const Socket *socket, const Envelope *envelope) {
    const Options *options = &socket->shared->options;
    const Marks *wanted = is_ipv4(&envelope->to.host) ? &options->marks4 : &options->marks6;
    const Marks *given = &socket->channel_marks;
    int to_group = is_group(&envelope->to.host);
    int ttl = envelope->ttl != UNSET ? envelope->ttl
              : to_group             ? wanted->multicast_ttl
                                     : wanted->ttl;
    if (unlikely(ttl != UNSET && ttl != (to_group ? given->multicast_ttl : given->ttl)))
        return REFUSE(EOPNOTSUPP,
                      "the program asks for a TTL of %d. Set that as the '%s' of the "
                      "channel '%s', and start the program again.",
                      ttl, to_group ? "multicast_ttl" : "ttl", socket->channel_name);
    if (to_group && wanted->multicast_loop != UNSET &&
        wanted->multicast_loop != given->multicast_loop)
        return REFUSE(EOPNOTSUPP,
                      "the program asks for multicast_loop = %s. Set that in the channel "
                      "'%s', and start the program again.",
                      truth(wanted->multicast_loop), socket->channel_name);
    return 0;
}

static int address(Socket *socket, const struct msghdr *message, int flags, Envelope *envelope) {
    Shared *shared = socket->shared;
    const Route *route;
    int result, is_faulty = 0, is_six = shared->options.family == AF_INET6;
    *envelope =
        (Envelope){.from = shared->source, .ttl = UNSET, .segment = shared->options.segment};
    for (size_t index = 0; index < message->msg_iovlen; index++) {
        envelope->length += MIN(message->msg_iov[index].iov_len, INT_MAX);
        is_faulty |= message->msg_iov[index].iov_len && is_wild(message->msg_iov[index].iov_base);
    }
    result = read_destination(shared, message, envelope);
    if (result != -EFAULT && result != -ENETUNREACH && (!is_six || is_ipv4(&envelope->to.host))) {
        if (envelope->length > 0xffff) return -EMSGSIZE;
        if (flags & MSG_OOB) return -EOPNOTSUPP;
    }
    if (result) return result;
    if (unlikely(flags & (MSG_MORE | MSG_DONTROUTE)))
        return REFUSE(EOPNOTSUPP, "a channel cannot send with MSG_MORE or MSG_DONTROUTE");
    envelope->tos = is_ipv4(&envelope->to.host) ? shared->options.tos : shared->options.tclass;
    if (message->msg_controllen && (result = read_controls(shared, message, envelope)))
        return result;
    fill_in_defaults(&shared->options, envelope);
    if (is_ipv4(&envelope->from) != is_ipv4(&envelope->to.host)) envelope->from = NO_HOST;
    route = route_of(socket, &envelope->to.host, &envelope->from, envelope->to.scope);
    if (route->error) return -route->error;
    if (is_ipv4(&shared->local.host) && !is_ipv4(&envelope->to.host)) return -EAFNOSUPPORT;
    if ((result = check_size(socket, envelope, route->mtu))) return result;
    if ((result = check_marks(socket, envelope))) return result;
    if (unlikely(result = shared->error)) {
        shared->error = shared->is_settled = 0;
        return -result;
    }
    return shared->cannot_send ? -EPIPE : is_faulty ? -EFAULT : 0;
}

/* All of its segments, or none. Returns whether there was room. */
static int put(Socket *socket, const struct msghdr *message, const Envelope *envelope) {
    struct tiled_state *state = socket->state;
    tiled_address to = {.port = envelope->to.port,
                        .local_port = socket->shared->local.port,
                        .scope = envelope->to.scope};
    const struct iovec *piece = message->msg_iov;
    size_t left = envelope->length, within = 0;
    tiled_writer *writer;
    int64_t start;
    memcpy(to.host, &envelope->to.host, sizeof to.host);
    memcpy(to.local_host, &envelope->from, sizeof to.local_host);
    if (envelope->tos != UNSET) tiled_set_tos(&to, (uint8_t)envelope->tos);
    writer = &state->view->writers[tiled_tile_for(state->view, &to)];
    start = writer->head;
    do {
        size_t length = envelope->segment ? MIN(left, (size_t)envelope->segment) : left;
        uint8_t *room = tiled_claim(state, length, &to);
        if (!room) {
            writer->head = start;
            return 0;
        }
        for (left -= length; length;) {
            size_t some = MIN(length, piece->iov_len - within);
            if (some) room = mempcpy(room, (const uint8_t *)piece->iov_base + within, some);
            length -= some;
            if ((within += some) == piece->iov_len) piece++, within = 0;
        }
    } while (left);
    socket->shared->last_sent_to_peer = envelope->to.port == socket->shared->peer.port &&
                                        is_same(&envelope->to.host, &socket->shared->peer.host);
    return 1;
}

/* Returns how many it sent, which is 0 if the send ring is full. */
static int send_what_fits(Socket *socket, struct mmsghdr *messages, unsigned count, int flags) {
    int result = 0;
    unsigned sent = 0;
    if (unlikely(socket->is_down) && !is_cut_off(socket)) come_back(socket);
    if (is_cut_off(socket) || unlikely(socket->is_down && socket->has_complained)) return -ENETDOWN;
    note_errors(socket);
    for (; sent < count; sent++) {
        struct msghdr message;
        Envelope envelope;
        if (!is_sound(&messages[sent].msg_hdr)) {
            result = NOT_OURS;
            break;
        }
        message = messages[sent].msg_hdr;
        if (message.msg_name && !message.msg_namelen) message.msg_name = NULL;
        if ((result = address(socket, &message, flags, &envelope)) ||
            !put(socket, &message, &envelope))
            break;
        messages[sent].msg_len = (unsigned)envelope.length;
    }
    tiled_announce(socket->state);
    if (unlikely(socket->state->is_unheard)) note_outage(socket);
    if (unlikely(socket->is_down)) come_back(socket); /* or what it has put there would wait */
    return sent ? (int)sent : result;
}

/* An edge-triggered poll waits for an edge after EAGAIN, and to set its entry again gives one. */
static void make_writable_edge(const Socket *socket) {
    for (Watch *each = socket->watches; each; each = each->next)
        if ((each->event.events & (EPOLLET | EPOLLOUT | EPOLLONESHOT)) == (EPOLLET | EPOLLOUT))
            REAL(epoll_ctl)(each->set, EPOLL_CTL_MOD, each->fd, &each->event);
}

/* Returns how many it sent, minus an errno, or NOT_OURS. */
static int send_many(int fd, struct mmsghdr *messages, unsigned count, int flags) {
    int64_t since = 0, deadline = 0;
    unsigned sent = 0;
    int result = 0;
    while (sent < count && result >= 0) {
        Socket *socket = use(fd);
        if (unlikely(!socket)) return sent ? (int)sent : NOT_OURS;
        result =
            socket->port ? send_what_fits(socket, messages + sent, count - sent, flags) : NOT_OURS;
        if (unlikely(!result) && since && tiled_now() >= deadline) {
            make_writable_edge(socket);
            result = -EAGAIN;
        }
        done(socket);
        if (likely(result)) {
            sent += result > 0 ? (unsigned)result : 0;
        } else if (!since) {
            since = tiled_now();
            deadline = may_block(fd, flags) ? deadline_of(fd, SO_SNDTIMEO) : since + BREATHER_NS;
        } else {
            sleep_in_poll(NULL, 0, MIN(tend_if_due(), tiled_poll_interval(tiled_now() - since)),
                          NULL);
        }
    }
    return sent ? (int)sent : result;
}

static ssize_t send_message(int fd, const struct msghdr *given, int flags) {
    struct mmsghdr message = {*given, 0};
    int result = send_many(fd, &message, 1, flags);
    return result > 0 ? (ssize_t)message.msg_len : result;
}
