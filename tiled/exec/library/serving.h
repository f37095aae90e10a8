/* A socket's life: showing it to the daemon, getting rings, handing it back, and letting it go.
 * The caller holds the socket's lock, unless a function says otherwise. */

#define CALLS_BEFORE_SHOWING 16 /* a socket that has had fewer may be for just one query */
#define SHORT_LIVES 32          /* after so many of those, `bind` stops showing sockets at once */
#define DESCRIPTORS_OF_A_RING 16
#define QUICK_RETRIES (10 * SECOND)

static Socket *free_sockets;
static Watch *free_watches;
static int short_lives;

static int make_record(Socket *socket) {
    pthread_mutexattr_t kind;
    Shared *shared = MAP_FAILED;
    socket->record = hide(memfd_create("tiled-socket", MFD_CLOEXEC));
    socket->flag = hide(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    if (socket->flag >= 0 && socket->record >= 0 && !ftruncate(socket->record, sizeof *shared))
        shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, socket->record, 0);
    if (shared == MAP_FAILED)
        return tiled_fail(&socket->channel, errno, "cannot make a socket's record: %m");
    *shared = socket->unshared;
    shared->size = sizeof *shared;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&shared->lock, &kind);
    socket->shared = shared;
    return 0;
}

/* That of the process that first had the socket. Its descriptors are the last two of the reply. */
static int take_record(Socket *socket, tiled_message *reply) {
    int record = reply->fd_count - 2;
    Shared *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, reply->fds[record], 0);
    if (shared == MAP_FAILED) return tiled_fail(&socket->channel, errno, "cannot map: %m");
    if (shared->size != sizeof *shared) {
        munmap(shared, sizeof *shared);
        return tiled_fail(&socket->channel, EPROTO, "another version of the library has it");
    }
    socket->record = hide(tiled_take_fd(reply, record));
    socket->flag = hide(tiled_take_fd(reply, record + 1));
    socket->shared = shared;
    lock_record(socket);
    return 0;
}

static void set_served(Socket *socket, int is_served) {
    add_to(&served_count, is_served - socket->is_served);
    TILED_STORE(socket->is_served, is_served, SEQ_CST);
}

/* This process has only the kernel for it from now on. */
static void drop_rings(Socket *socket) {
    set_served(socket, 0);
    while (socket->oldest) drop_oldest(socket);
    free(socket->state);
    socket->state = NULL;
    unlock_record(socket);
    if (socket->shared != &socket->unshared) {
        socket->unshared = *socket->shared;
        munmap(socket->shared, sizeof(Shared));
    }
    socket->shared = &socket->unshared;
    socket->is_down = 0;
    close_hidden(&socket->record);
    close_hidden(&socket->flag);
    close_hidden(&socket->poller);
}

static int number_at(const char *json, const char *key) {
    const char *at = tiled_json_find(json, key);
    return *at >= '0' && *at <= '9' ? atoi(at) : UNSET;
}

/* Rings that it had stay until they are read. What no tile took of their sends moves. */
static int take_rings(Socket *socket, tiled_message *reply) {
    tiled_view *view = NULL, *old = view_of(socket);
    Rings **last = &socket->oldest, *made = calloc(1, sizeof *made);
    int result = 0;
    if (!socket->state) socket->state = calloc(1, sizeof *socket->state);
    if (!made || !socket->state) result = tiled_fail(&socket->channel, ENOMEM, "out of memory");
    if (!result && socket->record < 0) result = take_record(socket, reply);
    if (result || (result = tiled_view_make(&socket->channel, -1, reply, &view))) {
        free(made);
        return result;
    }
    REAL(close)(view->status_fd); /* its lock lasts as long as any process maps it */
    view->status_fd = -1;
    view->control_fd = hide(view->control_fd);
    for (tiled_writer *each = view->writers; each < view->writers + view->writer_count; each++)
        each->doorbell = hide(each->doorbell);
    load_positions(view);
    socket->channel.state = socket->state;
    socket->state->view = made->view = view;
    socket->state->is_unheard = socket->is_down = socket->has_complained = 0;
    while (*last && (*last)->view != old) last = &(*last)->newer;
    if (old && !strcmp(old->id, view->id)) { /* the same memory, from another daemon */
        free_view(old);
        free(*last);
    } else if (old) {
        tiled_move_unsent(socket->state, old);
        last = &(*last)->newer;
    }
    *last = made;
    for (int tile = 0; socket->port && tile < view->writer_count; tile++)
        socket->state->unannounced |= (uint64_t)1 << tile;
    tiled_announce(socket->state);
    tiled_json_text(view->reply, "channel", socket->channel_name, sizeof socket->channel_name);
    set_served(socket, 1);
    if ((result = replace_poller(socket))) note_outage(socket);
    socket->shared->kernel_is_later = 0;
    settle(socket);
    return result ? tiled_fail(&socket->channel, -result, "out of descriptors") : 0;
}

static void tell_path(const Socket *socket, int fd, const char *reason) {
    char text[TEXT_ROOM];
    Place place = end_of(fd, 0);
    if (socket->port) place.port = socket->port;
    place_text(&place, text);
    if (socket->port)
        say("socket %d at %s is on the channel '%s'", fd, text, socket->channel_name);
    else if (*reason)
        say("socket %d at %s is with the kernel: %s", fd, text, reason);
    else
        say("socket %d at %s is on the fast path", fd, text);
}

/* The daemon reads from the socket itself where it is bound, its peer, its groups and its buffer.
 */
static int show(Socket *socket, int fd, Purpose purpose) {
    char reason[512] = "", id[64];
    tiled_message reply;
    const char *facts;
    int result = 0, link = send_socket(socket, fd, purpose, &reply), has_moved = 0;
    if (link >= 0 && !is_our_process()) {
        REAL(close)(link);
    } else if (link >= 0) {
        close_hidden(&socket->link);
        socket->link = hide(link);
        socket->is_shown = 1;
        facts = tiled_json_find(reply.json, reply.fd_count ? "socket" : "body");
        tiled_json_text(facts, "reason", reason, sizeof reason);
        tiled_json_text(facts, "id", id, sizeof id);
        socket->channel_marks = (Marks){number_at(facts, "ttl"), number_at(facts, "multicast_ttl"),
                                        number_at(facts, "multicast_loop")};
        if (reply.fd_count) result = take_rings(socket, &reply);
        has_moved = !(purpose & FOR_A_RING) && view_of(socket) && *id &&
                    (socket->is_down || strcmp(id, view_of(socket)->id));
        if (settings.is_verbose && !result && !has_moved && (!socket->port || reply.fd_count))
            tell_path(socket, fd, reason);
    }
    tiled_message_free(&reply);
    if (has_moved) show(socket, fd, FOR_A_RING);
    return link < 0 ? link : result;
}

/* Shows a socket of the program's own, and asks for a ring if it can have one. */
static void offer(Socket *socket, int fd) {
    int had_ring = socket->is_served, wants_ring;
    if (settings.is_configured_only || sandbox.is_filtered || !is_our_process()) return;
    if (!had_ring &&
        (!end_of(fd, 0).port || (rlim_t)TILED_LOAD(hidden_count, RELAXED) + DESCRIPTORS_OF_A_RING >
                                    descriptor_limit() / 4))
        return;
    wants_ring = !had_ring && !socket->is_shared && !*socket->shared->held_back;
    if (wants_ring) {
        set_served(socket, 1); /* pairs with `enter_kernel`: one of us sees the other */
        wants_ring = !TILED_LOAD(socket->in_kernel, SEQ_CST) && !make_record(socket);
        socket->shared->is_awaited = 0; /* steering starts only once we are sure to have the ring */
    }
    if (show(socket, fd, wants_ring ? FOR_A_RING : TO_UPDATE) && settings.is_verbose)
        tell_path(socket, fd, socket->channel.error);
    TILED_STORE(socket->next_try, coarse_now() + SECOND, RELAXED);
    if (had_ring) return;
    socket->is_refused = wants_ring || socket->is_shared || *socket->shared->held_back;
    if (!view_of(socket)) {
        drop_rings(socket);
        return;
    }
    REAL(ioctl)(fd, SIOCGSTAMPNS, &(struct timespec){0, 0}); /* the kernel stamps from now on */
    if ((socket->shared->is_awaited = socket->watches != NULL)) show(socket, fd, TO_UPDATE);
}

/* After anything that the daemon reads of it has changed. */
static int show_again(Socket *socket, int fd, Purpose purpose) {
    int result = 0;
    if (socket->is_served)
        result = show(socket, fd, purpose);
    else if (socket->is_shown || purpose == TO_JOIN)
        offer(socket, fd);
    return socket->port && !is_outage(result) ? result : 0;
}

/* The program waits for it in a way that sees the ring, so its datagrams can go there. */
static inline void note_awaited(Socket *socket, int fd) {
    if (likely(socket->shared->is_awaited)) return;
    socket->shared->is_awaited = 1;
    if (!socket->port && !why_held_back(socket)) show(socket, fd, TO_UPDATE);
}

/* What is in its ring is still delivered. A stand-in has no kernel to go to, and is refused. */
static int hand_back(Socket *socket, int fd, const char *reason) {
    if (socket->port) {
        say("socket %d is on the channel '%s', where this cannot be: %s", fd, socket->channel_name,
            reason);
        return -EOPNOTSUPP;
    }
    snprintf(socket->obstacle, sizeof socket->obstacle, "%s", reason);
    if (*socket->shared->held_back) return 0;
    snprintf(socket->shared->held_back, sizeof socket->shared->held_back, "%s", reason);
    return show_again(socket, fd, TO_UPDATE);
}

/* The first use of a socket that came from another process: it gets the rings that those have. */
COLD static void adopt(Socket *socket, int fd) {
    int64_t deadline;
    int result = 0;
    if (sandbox.forbids_asking || !is_our_process()) return;
    if (!socket->port) TILED_STORE(socket->port, port_stood_in_for(fd), RELAXED);
    if (!socket->port && !end_of(fd, 0).port) return; /* it is not bound yet */
    deadline = tiled_now() + (socket->port && !socket->has_complained ? PATIENCE : 0);
    if (!socket->is_served &&
        (socket->port || !(settings.is_configured_only || sandbox.is_filtered)))
        while (is_outage(result = show(socket, fd, FOR_A_RING)) && tiled_now() < deadline)
            pause_for(TILED_RETRY_NS);
    if (!view_of(socket)) {
        drop_rings(socket);
        if (socket->port && !socket->has_complained++)
            say("socket %d cannot have port %u: %s", fd, socket->port, socket->channel.error);
        if (socket->port) return;
    }
    TILED_STORE(socket->is_stranger, 0, RELAXED);
    if (!socket->is_served) return;
    socket->shared->strangers -= socket->shared->strangers > 0;
    if (!socket->port) show(socket, fd, TO_UPDATE);
}

/* Locks the socket; NULL for any other descriptor. `done` must follow. The caller holds no lock. */
static inline Socket *use(int fd) {
    Socket *socket = socket_of(fd);
    if (!socket) return NULL;
    begin();
    lock(socket);
    if (unlikely(entry_of(fd) != socket)) {
        done(socket);
        return NULL;
    }
    socket->fd = fd;
    if (unlikely(socket->is_stranger)) adopt(socket, fd);
    return socket;
}

/* For a stand-in that has no rings in this process, and has said why. */
static inline int is_cut_off(const Socket *socket) {
    return unlikely(socket->port && (!socket->is_served || sandbox.forbids_rings));
}

static int is_link_lost(const Socket *socket) {
    struct pollfd link = {socket->link, POLLIN, 0};
    return link.fd < 0 || REAL(poll)(&link, 1, 0) > 0;
}

/* Every so many calls on a socket with no ring. The caller holds no lock. */
COLD static void reconsider(int fd) {
    Socket *socket = use(fd);
    if (!socket) return;
    if (!socket->is_served && !socket->port && !sandbox.is_filtered &&
        coarse_now() >= socket->next_try) {
        int was_blocked = socket->is_shown && !socket->is_refused;
        TILED_STORE(socket->next_try, coarse_now() + SECOND, RELAXED);
        if (was_blocked || is_link_lost(socket)) offer(socket, fd);
    }
    done(socket);
}

static inline void count_call(Socket *socket, int fd) {
    uint32_t calls = TILED_LOAD(socket->calls, RELAXED) + 1;
    TILED_STORE(socket->calls, calls, RELAXED);
    if (unlikely(calls % CALLS_BEFORE_SHOWING == 0) && !TILED_LOAD(socket->is_served, RELAXED) &&
        coarse_now() >= TILED_LOAD(socket->next_try, RELAXED))
        reconsider(fd);
}

static inline int needs_us(const Socket *socket) {
    return TILED_LOAD(socket->is_served, SEQ_CST) || TILED_LOAD(socket->is_stranger, RELAXED);
}

/* Returns whether a real call may wait for it, and then `leave_kernel` must follow. No ring is
 * asked for meanwhile. The caller holds no lock. */
static inline int enter_kernel(Socket *socket, int fd) {
    if (needs_us(socket)) return 0;
    count_call(socket, fd);
    add_to(&socket->in_kernel, 1);
    if (likely(!needs_us(socket))) return 1;
    add_to(&socket->in_kernel, -1);
    return 0;
}

static inline void leave_kernel(Socket *socket) { add_to(&socket->in_kernel, -1); }

/* One of its descriptors; -1 if it has none. */
static int descriptor_of(Socket *socket) {
    for (int fd = 0; entry_of(socket->fd) != socket && fd < TILED_LOAD(table_end, RELAXED); fd++)
        socket->fd = fd;
    return entry_of(socket->fd) == socket ? socket->fd : -1;
}

/* One try at ending an outage, if it is due. */
COLD static void come_back(Socket *socket) {
    int64_t now = coarse_now();
    int fd = descriptor_of(socket), result;
    if (now < socket->next_try || fd < 0 || !is_our_process()) return;
    result = show(socket, fd, FOR_A_RING);
    if (!socket->is_down) return;
    now = coarse_now();
    now += is_outage(result) && now - socket->down_since < QUICK_RETRIES ? TILED_RETRY_NS : SECOND;
    TILED_STORE(socket->next_try, now, RELAXED);
    if (socket->port && result && !is_outage(result) && !socket->has_complained++) {
        say("socket %d has lost the channel '%s': %s", fd, socket->channel_name,
            socket->channel.error);
        socket->shared->error = ENETDOWN;
        set_flag(socket, 1);
    }
}

/* With no thread of our own, the program's calls see outages through. The caller holds no lock. */
COLD static void tend_all(void) {
    int64_t soonest = coarse_now() + SECOND;
    TILED_STORE(next_tending, soonest, RELAXED);
    if (sandbox.forbids_rings) return;
    begin();
    EACH_SOCKET(socket) {
        if (!TILED_LOAD(socket->is_served, RELAXED)) continue;
        lock(socket);
        if (socket->is_served && !socket->is_down) settle(socket);
        if (socket->is_served && socket->is_down) come_back(socket);
        if (socket->is_served && socket->is_down) soonest = MIN(soonest, socket->next_try);
        unlock(socket);
    }
    TILED_STORE(next_tending, soonest, RELAXED);
    end();
}

/* Returns how long a sleep may last before this is called again. The caller holds no lock. */
static inline int64_t tend_if_due(void) {
    int64_t left = TILED_LOAD(next_tending, RELAXED) - coarse_now();
    if (unlikely(left <= 0)) {
        tend_all();
        left = TILED_LOAD(next_tending, RELAXED) - coarse_now();
    }
    return left < TILED_RETRY_NS ? TILED_RETRY_NS : left;
}

/* Before a process lets go of a socket: its last drops are told, and its last sends are not left.
 */
static void take_leave(Socket *socket, int fd) {
    uint32_t memory[SK_MEMINFO_VARS] = {0};
    socklen_t length = sizeof memory;
    int64_t deadline = tiled_now() + PATIENCE;
    if (sandbox.forbids_asking || fd < 0) return;
    if (!socket->port && socket->is_shown &&
        !REAL(getsockopt)(fd, SOL_SOCKET, SO_MEMINFO, memory, &length) && memory[SK_MEMINFO_DROPS])
        show(socket, fd, TO_UPDATE);
    while (socket->port && view_of(socket) && tiled_view_unsent(view_of(socket))) {
        settle(socket);
        if (socket->is_down) come_back(socket);
        if (!socket->is_down) return; /* a daemon that is there sends them by itself */
        if (tiled_now() > deadline) {
            say("channel '%s': the last datagrams are not sent, since the daemon is down",
                socket->channel_name);
            return;
        }
        pause_for(TILED_RETRY_NS);
    }
}

/* The caller holds `registry` too. */
static void free_watch(Watch **link) {
    Watch *watch = *link;
    *link = watch->next;
    TILED_STORE(watch->socket, NULL, RELAXED);
    watch->next = free_watches;
    free_watches = watch;
    add_to(&watch_count, -1);
}

/* Takes a descriptor out of the table, and returns the socket if that was its last. `is_open` is 0
 * if it was closed behind our back. The caller holds only `registry`, here and below. */
static Socket *unlist(int fd, int is_open) {
    Socket *socket = entry_of(fd);
    if (socket == EPOLL_SET) {
        EACH_SOCKET(each) {
            pthread_mutex_lock(&each->lock);
            for (Watch **link = &each->watches; *link;) {
                if ((*link)->set == fd)
                    free_watch(link);
                else
                    link = &(*link)->next;
            }
            pthread_mutex_unlock(&each->lock);
        }
        set_entry(fd, NULL);
    }
    if (!is_socket(socket)) return NULL;
    lock(socket);
    if (!--socket->descriptors && is_open) take_leave(socket, fd);
    set_entry(fd, NULL);
    unlock(socket);
    return socket->descriptors ? NULL : socket;
}

/* A `close_range` tells the daemon once, at its end. */
static __thread __attribute__((tls_model("initial-exec"))) int is_closing_many, must_tell;

static void tell_if_due(void) {
    if (must_tell) tell_closed();
    must_tell = 0;
}

/* Once its last descriptor is closed. */
static void let_go(Socket *socket) {
    int was_steered;
    if (!socket) return;
    lock(socket);
    was_steered = socket->is_served && !socket->is_down && !why_held_back(socket);
    if (socket->is_shown && !socket->port && socket->calls < CALLS_BEFORE_SHOWING &&
        !count_published(socket) && !socket->is_shared)
        add_to(&short_lives, 1);
    drop_rings(socket);
    must_tell |= was_steered;
    if (!is_closing_many) tell_if_due();
    close_hidden(&socket->link);
    while (socket->watches) free_watch(&socket->watches);
    free(socket->routes);
    socket->routes = NULL;
    socket->inode = 0;
    unlock(socket);
    socket->next_free = free_sockets;
    free_sockets = socket;
    add_to(&listed_count, -1);
}

static void list_copy(Socket *socket, int fd) {
    socket->descriptors++;
    set_entry(fd, socket);
}

static Socket *list_socket(int fd, int family, ino_t inode) {
    const Marks unset = {UNSET, UNSET, UNSET};
    Socket *socket;
    if ((socket = free_sockets)) {
        free_sockets = socket->next_free;
    } else if ((socket = calloc(1, sizeof *socket))) {
        pthread_mutex_init(&socket->lock, NULL);
        socket->next = sockets;
        TILED_STORE(sockets, socket, RELEASE);
    } else {
        return NULL;
    }
    pthread_mutex_lock(&socket->lock);
    memset(&socket->shared, 0, sizeof *socket - offsetof(Socket, shared));
    TILED_STORE(socket->is_stranger, 0, RELAXED);
    TILED_STORE(socket->calls, 0, RELAXED);
    TILED_STORE(socket->port, 0, RELAXED);
    TILED_STORE(socket->next_try, 0, RELAXED);
    socket->shared = &socket->unshared;
    socket->inode = inode;
    socket->link = socket->record = socket->flag = socket->poller = socket->home_device = UNSET;
    socket->unshared.options = (Options){.family = family,
                                         .tos = UNSET,
                                         .tclass = UNSET,
                                         .discovers4 = IP_PMTUDISC_WANT,
                                         .discovers6 = IPV6_PMTUDISC_WANT,
                                         .marks4 = unset,
                                         .marks6 = unset};
    list_copy(socket, socket->fd = fd);
    pthread_mutex_unlock(&socket->lock);
    add_to(&listed_count, 1);
    return socket;
}
