/* Reading a socket's rings, and the descriptor that is readable while anything waits in them.
 *
 * That *poller* is an epoll set of the tiles' doorbells and a flag. A doorbell that has rung is
 * left so until `settle`, which raises the flag instead if packets wait. So every process and
 * thread that waits is woken, whichever of them reads. The caller holds the socket's lock.
 */

#define PREFETCH_AHEAD 4
#define PREFETCH_BYTES 1536 /* the CPU's own prefetcher sees the rest coming */
#define READABLE (POLLIN | POLLRDNORM)
#define BELL_TAG UINT64_C(0xf7edb311) /* in the high half of an epoll event's data: it is ours */
#define WATCH_BITS 16

static Watch watches[1 << WATCH_BITS];
static int64_t next_tending; /* see `tend_all` */

static void free_view(tiled_view *view) {
    close_hidden(&view->control_fd);
    while (view->writer_count) close_hidden(&view->writers[--view->writer_count].doorbell);
    tiled_view_free(view);
}

static void drop_oldest(Socket *socket) {
    Rings *oldest = socket->oldest;
    socket->oldest = oldest->newer;
    free_view(oldest->view);
    free(oldest);
}

/* The view with the next packet, or NULL. */
static inline tiled_view *view_to_read(Socket *socket) {
    for (Rings *each = socket->oldest; each; each = each->newer) {
        if (likely(tiled_has_unread(each->view))) return each->view;
    }
    return NULL;
}

static int64_t count_unread(Socket *socket) {
    int64_t count = 0;
    for (Rings *each = socket->oldest; each; each = each->newer)
        for (int index = 0; index < each->view->reader_count; index++)
            count += tiled_unread(&each->view->readers[index], INT64_MAX);
    return count;
}

static int64_t count_published(const Socket *socket) {
    int64_t heads = 0;
    for (const Rings *each = socket->oldest; each; each = each->newer)
        for (int index = 0; index < each->view->reader_count; index++)
            heads += TILED_LOAD(each->view->readers[index].ring->head, ACQUIRE);
    return heads;
}

/* For a channel on one address, the kernel path does not ask where a packet came in. */
COLD static uint32_t home_device(Socket *socket, const Host *host) {
    if (socket->home_device == UNSET)
        socket->home_device = host->s6_addr[12] == IN_LOOPBACKNET ? 1 : device_with(host);
    return (uint32_t)socket->home_device;
}

/* Describes the oldest packet, and returns its ring; NULL if there is none. */
static inline tiled_reader *read_ring(Socket *socket, Datagram *next) {
    tiled_view *view = view_to_read(socket);
    const uint8_t *ip, *udp;
    tiled_reader *reader;
    tiled_packet packet;
    int index = 0;
    if (!view) return NULL;
    if (view->reader_count > 1) tiled_oldest_run(view, 1, &index);
    reader = &view->readers[index];
    if (reader->head - reader->cursor > PREFETCH_AHEAD) {
        tiled_describe(reader, tiled_slot_at(reader, reader->cursor + PREFETCH_AHEAD), &packet);
        for (int at = -packet.ip_back; at < MIN(packet.length + 63, PREFETCH_BYTES); at += 64)
            __builtin_prefetch(packet.payload + at);
    }
    tiled_describe(reader, tiled_slot_at(reader, reader->cursor), &packet);
    ip = packet.payload - packet.ip_back;
    udp = packet.payload - 8;
    if (packet.flags & TILED_IPV6) {
        memcpy(&next->source, ip + 8, sizeof(Host));
        memcpy(&next->destination, ip + 24, sizeof(Host));
        next->ttl = ip[7];
    } else {
        next->source = host_of_ipv4(ip + 12);
        next->destination = host_of_ipv4(ip + 16);
        next->ttl = ip[8];
    }
    next->payload = packet.payload;
    next->timestamp = packet.timestamp;
    next->interface =
        likely(packet.interface) ? packet.interface : home_device(socket, &next->destination);
    next->length = packet.length;
    next->source_port = (uint16_t)(udp[0] << 8 | udp[1]);
    next->destination_port = (uint16_t)(udp[2] << 8 | udp[3]);
    next->tos = tiled_tos(&packet);
    next->flags = packet.flags;
    return reader;
}

static inline void consume(Socket *socket, tiled_reader *reader) {
    TILED_STORE(*reader->release, ++reader->cursor, RELEASE); /* after our reads of the chunk */
    socket->shared->is_settled = 0;
    socket->shared->kernel_is_later -= socket->shared->kernel_is_later > 0;
}

/* Gives a stand-in the ICMP errors that the tiles have counted for it, if the kernel would. */
static void note_errors(Socket *socket) {
    const tiled_view *view = view_of(socket);
    Shared *shared = socket->shared;
    int64_t refused = 0, too_big = 0;
    int error;
    if (!socket->port || !view) return;
    for (const tiled_writer *each = view->writers; each < view->writers + view->writer_count;
         each++) {
        refused += TILED_LOAD(each->status->send_dropped[TILED_PORT_UNREACHABLE], RELAXED);
        too_big += TILED_LOAD(each->status->send_dropped[TILED_PATH_MTU], RELAXED);
    }
    error = refused > shared->refused ? ECONNREFUSED : too_big > shared->too_big ? EMSGSIZE : 0;
    shared->refused = refused;
    shared->too_big = too_big;
    if (error == EMSGSIZE) shared->version++;
    if (error == EMSGSIZE && shared->options.discovers4 == IP_PMTUDISC_DONT) return;
    if (error &&
        (shared->peer.port ? shared->last_sent_to_peer
                           : shared->options.wants_errors4 | shared->options.wants_errors6))
        shared->error = error;
}

/* What `poll` must say beyond what the kernel does. */
static inline int news_of(Socket *socket) {
    const Shared *shared = socket->shared;
    note_errors(socket);
    return (view_to_read(socket) ? READABLE : 0) | (shared->error ? POLLERR : 0) |
           (shared->cannot_receive ? READABLE | POLLRDHUP : 0);
}

static void control_bell(const Watch *watch, int operation) {
    struct epoll_event event = {EPOLLIN | (watch->event.events & (EPOLLET | EPOLLONESHOT)), {0}};
    event.data.u64 = BELL_TAG << 32 | (watch->serial << WATCH_BITS | (uint32_t)(watch - watches));
    if (watch->socket->poller < 0) return;
    if (operation != EPOLL_CTL_DEL && watch->event.events & READABLE && !watch->is_spent) {
        if (REAL(epoll_ctl)(watch->set, operation, watch->socket->poller, &event))
            REAL(epoll_ctl)(watch->set, operation == EPOLL_CTL_ADD ? EPOLL_CTL_MOD : EPOLL_CTL_ADD,
                            watch->socket->poller, &event);
    } else {
        REAL(epoll_ctl)(watch->set, EPOLL_CTL_DEL, watch->socket->poller, &event);
    }
}

/* A poller never changes, since forks share it. Each process makes another for new doorbells. */
static int replace_poller(Socket *socket) {
    const tiled_view *view = socket->is_down ? NULL : view_of(socket);
    struct epoll_event event = {EPOLLIN, {0}};
    int poller = sandbox.forbids_asking ? -1 : epoll_create1(EPOLL_CLOEXEC);
    int failed = poller < 0 || REAL(epoll_ctl)(poller, EPOLL_CTL_ADD, socket->flag, &event);
    for (int tile = 0; view && !failed && tile < view->writer_count; tile++)
        failed = REAL(epoll_ctl)(poller, EPOLL_CTL_ADD, view->writers[tile].doorbell, &event);
    for (Watch *each = socket->watches; each; each = each->next) control_bell(each, EPOLL_CTL_DEL);
    close_hidden(&socket->poller);
    if (failed && poller >= 0) REAL(close)(poller);
    if (!failed) socket->poller = hide(poller);
    for (Watch *each = socket->watches; each; each = each->next) control_bell(each, EPOLL_CTL_ADD);
    return failed ? -EMFILE : 0;
}

/* The daemon has gone, or has given the socket other rings. */
COLD static void note_outage(Socket *socket) {
    if (socket->is_down) return;
    socket->is_down = 1;
    socket->down_since = coarse_now();
    TILED_STORE(socket->next_try, 0, RELAXED);
    TILED_STORE(next_tending, 0, RELAXED);
    replace_poller(socket);
}

static void set_flag(Socket *socket, int is_raised) {
    uint64_t count = 1;
    if (is_raised == socket->shared->is_raised) return;
    socket->shared->is_raised = is_raised;
    if (is_raised)
        REAL(write)(socket->flag, &count, sizeof count);
    else
        REAL(read)(socket->flag, &count, sizeof count);
}

/* Silences the doorbells and asks for them again. Returns the news, for which the flag now stands.
 */
static int settle(Socket *socket) {
    tiled_view *view = view_of(socket);
    char rings[256];
    int news;
    for (int tile = 0; view && !socket->is_down && tile < view->writer_count; tile++) {
        ssize_t got = REAL(recv)(view->writers[tile].doorbell, rings, sizeof rings, MSG_DONTWAIT);
        if (!got || (got < 0 && errno != EAGAIN)) note_outage(socket);
    }
    if (view) tiled_ask_to_be_woken(view);
    news = news_of(socket);
    set_flag(socket, news != 0);
    socket->shared->is_settled = 1;
    while (socket->oldest && socket->oldest->newer && !tiled_has_unread(socket->oldest->view))
        drop_oldest(socket);
    return news;
}

/* Before a sleep on the poller. `has_rung` says that the poller was readable. */
static inline int news_before_sleep(Socket *socket, int has_rung) {
    int news = news_of(socket);
    return news || (socket->shared->is_settled && !has_rung) ? news : settle(socket);
}
