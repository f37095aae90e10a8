/* Binding and connecting. The caller holds the socket's lock. */

static int is_broadcast(const Host *host) {
    Options plain = {.family = AF_INET};
    Route route = {.to = *host};
    if (is_ipv4(host) && !is_any(host) && !sandbox.forbids_asking) find_route(&plain, &route);
    return route.error == EACCES || (is_ipv4(host) && host->s6_addr32[3] == INADDR_BROADCAST);
}

/* The kernel has chosen them, as for any socket. */
static void read_ends(Socket *socket, int fd) {
    Shared *shared = socket->shared;
    const Host *host = &shared->local.host;
    shared->local = end_of(fd, 0);
    shared->local.port = socket->port;
    shared->peer = end_of(fd, 1);
    shared->source = is_any(host) || is_group(host) || is_broadcast(host) ? NO_HOST : *host;
    shared->options.device = get_int(fd, SOL_SOCKET, SO_BINDTOIFINDEX);
    if (shared->options.family == AF_INET6)
        shared->options.v6only = get_int(fd, IPPROTO_IPV6, IPV6_V6ONLY);
    shared->last_sent_to_peer = 0;
    shared->version++;
}

/* It can be bound again afterwards. */
static int bind_without_port(int fd, int family, Place place) {
    int before = get_int(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT), result;
    place.port = 0;
    set_int(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    result = bind_to(fd, family, &place);
    set_int(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, before);
    return result;
}

/* EADDRINUSE is only for another socket that has the port. */
static int errno_of_refusal(int refusal) {
    return refusal == -EBUSY                                               ? -EADDRINUSE
           : refusal == -EINVAL || refusal == -ENOENT                      ? -EADDRNOTAVAIL
           : is_outage(refusal)                                            ? -ENETDOWN
           : refusal == -EACCES || refusal == -EPERM || refusal == -EMFILE ? refusal
                                                                           : -ENOBUFS;
}

static int refuse_bind(Socket *socket, int fd, const Place *place, int result) {
    char text[TEXT_ROOM];
    say("socket %d cannot have %s: %s", fd, place_text(place, text), socket->channel.error);
    return result;
}

static int stand_in(Socket *socket, int fd, const Place *place, int v6only) {
    int family = socket->shared->options.family, result;
    if (*socket->obstacle) {
        tiled_fail(&socket->channel, 0, "the port is a configured channel's, and %s",
                   socket->obstacle);
        return refuse_bind(socket, fd, place, -EOPNOTSUPP);
    }
    if ((result = bind_without_port(fd, family, *place))) return result;
    if (socket->is_shared) note_all(fd, &socket->shared->options);
    TILED_STORE(socket->is_stranger, 0, RELAXED);
    TILED_STORE(socket->port, place->port, RELAXED);
    if (!(result = make_record(socket)))
        result = show(socket, fd, socket->shared->has_joined ? JOINED_FOR_A_RING : FOR_A_RING);
    if (!result && (result = mark_stand_in(fd, place->port)))
        tiled_fail(&socket->channel, 0, "cannot attach a filter: %s", strerror(-result));
    if (result) {
        drop_rings(socket);
        close_hidden(&socket->link);
        TILED_STORE(socket->port, 0, RELAXED);
        socket->is_shown = 0;
        bind_without_port(fd, family, (Place){any_of(family), 0, 0});
        if (family == AF_INET6) set_int(fd, IPPROTO_IPV6, IPV6_V6ONLY, v6only);
        return refuse_bind(socket, fd, place, errno_of_refusal(result));
    }
    REAL(shutdown)(fd,
                   SHUT_WR); /* what goes round the library fails, and is not sent from elsewhere */
    read_ends(socket, fd);
    return 0;
}

static int was_configured(uint16_t port) { return settings.configured[port / 8] >> port % 8 & 1; }

static int is_whole_name(const void *name, socklen_t length, int family) {
    return !is_wild(name) && length <= sizeof(struct sockaddr_storage) &&
           length >= (family == AF_INET ? sizeof(struct sockaddr_in) : SHORT_NAME6) &&
           family_of(name) == family;
}

/* A daemon that is restarting must find its ports free, so `bind` waits for it on those. */
static int bind_socket(Socket *socket, int fd, const struct sockaddr *name, socklen_t length) {
    int family = socket->shared->options.family, found = 0, result, v6only = 0;
    int64_t deadline = tiled_now() + PATIENCE;
    Place place = {NO_HOST, 0, 0};
    if (socket->port) { /* the kernel's checks come first */
        int probe = sandbox.forbids_asking || !is_whole_name(name, length, family)
                        ? -1
                        : open_probe(&socket->shared->options, 0, &NO_HOST);
        result = probe < 0 ? 0 : bind_without_port(probe, family, place_of(name, length));
        if (probe >= 0) REAL(close)(probe);
        return result == -EADDRNOTAVAIL && family == AF_INET ? result : -EINVAL;
    }
    if (is_whole_name(name, length, family) && !end_of(fd, 0).port) place = place_of(name, length);
    if (place.port) socket->shared->bound_at = tiled_now();
    if (place.port && family == AF_INET6) v6only = get_int(fd, IPPROTO_IPV6, IPV6_V6ONLY);
    if (place.port && was_configured(place.port))
        while (is_outage(found = is_configured(&socket->channel, &place, v6only)) &&
               tiled_now() < deadline)
            pause_for(TILED_RETRY_NS);
    if (found <= 0 && found != -EINVAL) {
        result = (int)or_errno(REAL(bind)(fd, name, length));
        if (!result && (socket->shared->has_joined ||
                        (place.port && TILED_LOAD(short_lives, RELAXED) < SHORT_LIVES)))
            offer(socket, fd);
        if (!place.port || (result != -EADDRINUSE && result != -EACCES)) return result;
        found = is_configured(&socket->channel, &place, v6only);
        if (found <= 0 && found != -EINVAL) return result;
    }
    if (found < 0) return refuse_bind(socket, fd, &place, errno_of_refusal(found));
    return stand_in(socket, fd, &place, v6only);
}

/* What the daemon has steered until it knows of the new peer is from before the call. */
static int connect_socket(Socket *socket, int fd, const struct sockaddr *name, socklen_t length) {
    Host before;
    int result;
    if (socket->port && sandbox.forbids_asking)
        return REFUSE(EPERM,
                      "socket %d cannot connect: the program's seccomp filter forbids telling "
                      "the daemon",
                      fd);
    before = end_of(fd, 0).host;
    /* By number, since a thread may be blocked on the socket, which TSan takes for a race. */
    if ((result = (int)or_errno(REAL(syscall)(SYS_connect, fd, name, length)))) return result;
    if (!is_same(&before, (Host[]){end_of(fd, 0).host})) socket->shared->bound_at = tiled_now();
    if (socket->port) {
        note_errors(socket);
        read_ends(socket, fd);
    }
    return show_again(socket, fd, TO_UPDATE);
}

/* A stand-in is shut for sending from the start, so the kernel cannot say which half the program
 * has shut. It holds even where it gives ENOTCONN, as in the kernel. */
static int shut_stand_in(Socket *socket, int fd, int how) {
    Shared *shared = socket->shared;
    if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR) return -EINVAL;
    shared->cannot_send |= how != SHUT_RD;
    shared->cannot_receive |= how != SHUT_WR;
    if (shared->cannot_send && shared->cannot_receive) REAL(shutdown)(fd, SHUT_RDWR);
    if (!is_cut_off(socket)) settle(socket);
    return shared->peer.port ? 0 : -ENOTCONN;
}
