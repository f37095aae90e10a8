/* What the library asks of the daemon. See docs/protocol.md. */

#define PATIENCE (5 * SECOND) /* for an answer, and for a daemon that is restarting */
#define REST (30 * SECOND)    /* after no answer came, sockets that can use the kernel do not ask */

static int64_t silent_until;

static int is_outage(int result) {
    return result == -ECONNREFUSED || result == -ETIMEDOUT || result == -EAGAIN;
}

static void pause_for(int64_t length) {
    struct timespec pause = {length / SECOND, length % SECOND};
    nanosleep(&pause, NULL);
}

static uid_t peer_user(int link) {
    struct ucred peer = {0, (uid_t)-1, 0};
    socklen_t length = sizeof peer;
    REAL(getsockopt)(link, SOL_SOCKET, SO_PEERCRED, &peer, &length);
    return peer.uid;
}

/* After chroot only the abstract name is in reach. Anyone can take that, so its owner is checked.
 */
static int connect_to_daemon(tiled_channel *errors) {
    static uid_t daemons_user = (uid_t)-1;
    struct sockaddr_un name = {AF_UNIX, ""};
    size_t length = strlen(strcpy(name.sun_path + 1, settings.abstract_name));
    int link, failure = tiled_connect(errors, settings.run_dir);
    if (failure >= 0) TILED_STORE(daemons_user, peer_user(failure), RELAXED);
    if (failure == -EACCES && TILED_LOAD(daemons_user, RELAXED) != (uid_t)-1)
        failure = -ECONNREFUSED; /* the program has become another user, or has another root */
    if (failure >= 0 || !length) return failure;
    if ((link = REAL(socket)(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) < 0)
        return failure;
    length += offsetof(struct sockaddr_un, sun_path) + 1;
    if (!REAL(connect)(link, (struct sockaddr *)&name, (socklen_t)length) &&
        (!peer_user(link) || peer_user(link) == TILED_LOAD(daemons_user, RELAXED)))
        return link;
    REAL(close)(link);
    return failure;
}

/* A request is small, and its link is new, so there is room for all of it. */
static void send_request(int link, const char *request, const int *fds, int count) {
    uint32_t frame[2] = {(uint32_t)strlen(request), (uint32_t)count};
    struct iovec pieces[] = {{frame, sizeof frame}, {(void *)request, frame[0]}, {(void *)"", 1}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 2};
    tiled_rights rights = {{0}};
    struct cmsghdr *control = (struct cmsghdr *)(void *)rights.bytes;
    if (REAL(sendmsg)(link, &message, MSG_NOSIGNAL) < 0 || !count) return;
    *control = (struct cmsghdr){CMSG_LEN((size_t)count * sizeof *fds), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(control), fds, (size_t)count * sizeof *fds);
    message = (struct msghdr){.msg_iov = pieces + 2,
                              .msg_iovlen = 1,
                              .msg_control = rights.bytes,
                              .msg_controllen = CMSG_SPACE((size_t)count * sizeof *fds)};
    if (REAL(sendmsg)(link, &message, MSG_NOSIGNAL) < 0) REAL(shutdown)(link, SHUT_WR);
}

/* Returns the link. The caller frees `reply`, whatever this returns. */
static int ask(tiled_channel *errors, const char *request, const int *fds, int count,
               tiled_message *reply, int64_t patience) {
    tiled_exchange exchange;
    char type[16] = "";
    int link, result;
    memset(reply, 0, sizeof *reply);
    if (sandbox.forbids_asking)
        return tiled_fail(errors, EPERM, "the program's seccomp filter forbids asking the daemon");
    if ((link = connect_to_daemon(errors)) < 0) return link;
    send_request(link, request, fds, count);
    tiled_exchange_begin(&exchange, link, request, -1);
    exchange.is_receiving = 1;
    result = tiled_exchange_wait(errors, &exchange, "attached", tiled_now() + patience);
    *reply = exchange.reply;
    if (result == -EPROTO && reply->json) tiled_json_text(reply->json, "type", type, sizeof type);
    if (!result || !strcmp(type, "report")) return link;
    REAL(close)(link);
    if (result != -EINPROGRESS) return result;
    TILED_STORE(silent_until, coarse_now() + REST, RELAXED);
    return tiled_fail(errors, ETIMEDOUT, "the daemon gave no answer. See its log.");
}

static char *start_request(char *request, const char *type) {
    return request +
           sprintf(request, "{\"type\":\"%s\",\"version\":%d", type, TILED_PROTOCOL_VERSION);
}

static const char *truth(int fact) { return fact ? "true" : "false"; }

/* Returns whether a configured channel has that place, or minus an errno. */
static int is_configured(tiled_channel *errors, const Place *place, int v6only) {
    int is_dual = is_same(&place->host, &NO_HOST) && !v6only, link, found;
    char request[256], text[TEXT_ROOM], *end = start_request(request, "find");
    tiled_message reply;
    end = tiled_json_quote(stpcpy(end, ",\"address\":"),
                           is_dual ? NULL : host_text(&place->host, text));
    sprintf(end, ",\"port\":%u,\"is_group\":%s}", place->port, truth(is_group(&place->host)));
    found = link = ask(errors, request, NULL, 0, &reply, PATIENCE);
    if (link >= 0) {
        found = *tiled_json_find(tiled_json_find(reply.json, "body"), "channel") != 0;
        REAL(close)(link);
    }
    tiled_message_free(&reply);
    return found;
}

/* Returns once the daemon steers nothing more to the sockets that have been closed. */
static void tell_closed(void) {
    char request[64];
    tiled_channel errors;
    tiled_message reply;
    int link;
    strcpy(start_request(request, "closed"), "}");
    if ((link = ask(&errors, request, NULL, 0, &reply, PATIENCE)) >= 0) REAL(close)(link);
    tiled_message_free(&reply);
}

/* NULL if the daemon may steer its datagrams. */
static const char *why_held_back(const Socket *socket) {
    const Shared *shared = socket->shared;
    if (socket->port) return NULL;
    if (*shared->held_back) return shared->held_back;
    if (shared == &socket->unshared)
        return socket->is_shared ? "several processes had it before it had a ring"
                                 : "a thread was waiting for it in the kernel";
    if (shared->strangers > 0) return "a process got it that has not used it through the library";
    return shared->is_awaited ? NULL : "the program has not waited for it through the library yet";
}

typedef enum { TO_UPDATE, TO_JOIN, FOR_A_RING, JOINED_FOR_A_RING = TO_JOIN | FOR_A_RING } Purpose;

/* Returns the link, as `ask` does. */
static int send_socket(Socket *socket, int fd, Purpose purpose, tiled_message *reply) {
    int fds[] = {fd, socket->record, socket->flag,
                 view_of(socket) ? view_of(socket)->control_fd : -1};
    int count = !(purpose & FOR_A_RING) || fds[1] < 0 ? 1 : fds[3] < 0 ? 3 : 4;
    char request[2048], *end = start_request(request, "show");
    if (!socket->port && coarse_now() < TILED_LOAD(silent_until, RELAXED) && !view_of(socket)) {
        memset(reply, 0, sizeof *reply);
        return tiled_fail(&socket->channel, ETIMEDOUT, "the daemon gave no answer a moment ago");
    }
    end = tiled_json_quote(stpcpy(end, ",\"name\":"), settings.program);
    end = tiled_json_quote(stpcpy(end, ",\"held_back\":"), why_held_back(socket));
    end += sprintf(end, ",\"max_datagram\":%d", settings.max_datagram);
    end += sprintf(end, ",\"since\":%lld", (long long)socket->shared->bound_at);
    sprintf(end,
            ",\"port\":%u,\"depth\":%d,\"wants_ring\":%s,\"has_joined\":%s,\"has_just_joined\":%s}",
            socket->port, settings.depth, truth(purpose & FOR_A_RING),
            truth(socket->shared->has_joined || socket->is_stranger), truth(purpose & TO_JOIN));
    return ask(&socket->channel, request, fds, count, reply,
               socket->port ? TILED_ANSWER_SECONDS * SECOND : PATIENCE);
}
