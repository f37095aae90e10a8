/* Putting a socket on a channel, connecting it, and letting it go. The caller holds `registry`. */

#define STAYS 1         /* with the kernel */
#define STAYS_AS_TOLD 2 /* the same, because the config or the command line says so */

static Socket *free_sockets;

static void free_socket(Socket *socket) {
    free(socket->joins);
    socket->joins = NULL;
    socket->next_free = free_sockets;
    free_sockets = socket;
}

/* The first time: the socket that bells come from, and the watcher. */
static int prepare_process(tiled_channel *errors) {
    int result = 0;
    if (ringer < 0) {
        Place loopback = {host_of_number(INADDR_LOOPBACK), 0, 0};
        ringer = hide(REAL(socket)(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
        result = ringer < 0 ? -errno : bind_to(ringer, AF_INET, &loopback);
        if (result) {
            close_hidden(&ringer);
            return tiled_fail(errors, -result, "cannot use 127.0.0.1: %s. Is lo up?",
                              strerror(-result));
        }
        ringer_place = end_of(ringer, 0);
    }
    if (poller < 0 && (result = start_watcher()))
        return tiled_fail(errors, -result, "cannot start a thread: %s", strerror(-result));
    return 0;
}

static void init_shared_mutex(pthread_mutex_t *mutex) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(mutex, &kind);
    pthread_mutexattr_destroy(&kind);
}

static void release(Attachment *attachment) {
    tiled_view *view;
    pthread_mutex_lock(&attachment->lock);
    watch_view(attachment, EPOLL_CTL_DEL);
    if ((view = view_of(attachment)) && attachment->is_forked) {
        close_hidden(&view->status_fd); /* with no unlocking, since others may still hold it */
    } else if (view) {
        struct pollfd link = {view->link, POLLIN, 0};
        REAL(shutdown)(link.fd, SHUT_WR);
        while (poll(&link, 1, 2000) < 0) { /* once it hangs up too, the port is free */
        }
    }
    tiled_view_free(view);
    unmap_queues(attachment);
    close_hidden(&attachment->queues_fd);
    close_hidden(&attachment->locker[0]);
    close_hidden(&attachment->locker[1]);
    munmap(attachment->shared, sizeof(Shared));
    attachment->shared = NULL;
    attachment->state.view = NULL;
    attachment->is_forked = 0;
    pthread_mutex_unlock(&attachment->lock);
}

static Attachment *unused_attachment(void) {
    Attachment *made;
    for (int index = 0; index < attachment_count; index++)
        if (!attachments[index]->shared) return attachments[index];
    if (attachment_count == MAX_ATTACHMENTS || !(made = calloc(1, sizeof *made))) return NULL;
    pthread_mutex_init(&made->lock, NULL);
    attachments[made->index = attachment_count] = made;
    TILED_STORE(attachment_count, attachment_count + 1, RELEASE);
    return made;
}

/* To the channel that was found, or else to a new one. */
static int open_attachment(tiled_channel *errors, const Place *place, const Options *options,
                           const Found *found, Attachment **opened) {
    Attachment *made = unused_attachment();
    Shared *shared = !made ? MAP_FAILED
                           : mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int result;
    if (shared == MAP_FAILED) return tiled_fail(errors, ENOMEM, "out of memory");
    init_shared_mutex(&shared->lock);
    init_shared_mutex(&shared->returning);
    shared->marks = options->marks;
    pthread_mutex_lock(&made->lock);
    memset(&made->state, 0, sizeof made->state);
    memset(made->routes, 0, sizeof made->routes);
    made->channel.state = &made->state;
    made->shared = shared;
    made->generation = made->rung_for = 0;
    made->locker[0] = made->locker[1] = -1;
    made->queues_fd = hide(memfd_create("tiled-queues", MFD_CLOEXEC));
    made->is_own = !*found->name;
    made->home_device = UNSET;
    made->shards = found->shards;
    made->shares = options->reuse_address || options->reuse_port;
    made->v6only = options->v6only;
    made->place = *place;
    strcpy(made->name, found->name);
    pthread_mutex_unlock(&made->lock);
    result = made->queues_fd < 0 ? tiled_fail(&made->channel, errno, "cannot make memory: %m")
                                 : attach(made);
    if (result) {
        strcpy(errors->error, made->channel.error);
        release(made);
    }
    *opened = made;
    return result;
}

static int overlap(const Host *a, int a_v6only, const Host *b, int b_v6only) {
    return covers(a, a_v6only, b) || covers(b, b_v6only, a);
}

/* With another of this program's sockets, by the kernel's rules. */
static int is_in_use(const Place *place, const Options *new) {
    int found = 0;
    for (int index = 0; index < attachment_count && !found; index++) {
        Attachment *attachment = attachments[index];
        if (!attachment->shared) continue;
        lock(attachment);
        sweep(attachment);
        EACH_SLOT(slot, attachment) {
            const Options *old = &slot->options;
            int is_v4_beside_v6only =
                is_ipv4(&place->host) ? old->v6only : is_ipv4(&slot->local.host) && new->v6only;
            found |= slot->local.port == place->port && !is_v4_beside_v6only &&
                     !(old->reuse_address && new->reuse_address) &&
                     !(old->reuse_port && new->reuse_port) &&
                     (!old->device || !new->device || old->device == new->device) &&
                     overlap(new->family == AF_INET &&is_any(&place->host) ? &slot->bound
                                                                           : &slot->local.host,
                             old->v6only, &place->host, new->v6only);
        }
        unlock(attachment);
    }
    return found;
}

/* One that already gets all that this socket would. */
static Attachment *own_attachment(const Place *place, int v6only) {
    int is_dual = is_same(&place->host, &NO_HOST) && !v6only;
    for (int index = 0; index < attachment_count; index++) {
        Attachment *each = attachments[index];
        if (each->shared && each->is_own && each->place.port == place->port &&
            covers(&each->place.host, each->v6only, &place->host) && !(is_dual && each->v6only) &&
            (!each->place.scope || each->place.scope == place->scope))
            return each;
    }
    return NULL;
}

static Attachment *attachment_named(const char *name) {
    for (int index = 0; index < attachment_count; index++)
        if (attachments[index]->shared && !attachments[index]->is_own &&
            !strcmp(attachments[index]->name, name))
            return attachments[index];
    return NULL;
}

/* Unless it returns 0, the reason is in `errors`. */
static int choose_attachment(tiled_channel *errors, const Socket *socket, const Place *place,
                             Attachment **chosen) {
    const Options *options = &socket->options;
    Found found = {"", 1};
    int result = 0;
    if (place->port && is_in_use(place, options)) return tiled_fail(errors, EADDRINUSE, "%s", "");
    if (place->port && !*socket->obstacle && (*chosen = own_attachment(place, options->v6only)))
        return 0;
    if (place->port && (result = find_channel(errors, place, options->v6only, &found)))
        return result == -EBUSY ? -EADDRINUSE : STAYS;
    if (*socket->obstacle) {
        tiled_fail(errors, 0, "%s", socket->obstacle);
        return *found.name ? -EADDRINUSE : STAYS;
    }
    if (!*found.name && settings.is_configured_only) {
        tiled_fail(errors, 0, "no channel in the config has that port");
        return STAYS_AS_TOLD;
    }
    if ((result = prepare_process(errors))) return *found.name ? result : STAYS;
    *chosen = attachment_named(found.name);
    if (*chosen && !(found.shards > 1 && options->reuse_port)) return 0;
    if (!(result = open_attachment(errors, place, options, &found, chosen))) return 0;
    if (!*found.name) return result == -EACCES ? STAYS_AS_TOLD : STAYS;
    if ((*chosen = attachment_named(found.name))) return 0; /* it shares a shard that we have */
    return result == -EACCES ? -EACCES : result == -EBUSY ? -EADDRINUSE : -ENOBUFS;
}

/* From now on it gets nothing but bells. Returns its port. */
static int make_bell_socket(int fd, int family) {
    Place loopback = {ringer_place.host, 0, 0};
    int result;
    if (family == AF_INET6) set_int(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    set_int(fd, SOL_SOCKET, SO_REUSEADDR, 0);
    set_int(fd, SOL_SOCKET, SO_REUSEPORT, 0);
    if ((result = bind_to(fd, family, &loopback)) ||
        (result = connect_to(fd, family, &ringer_place)))
        return result;
    return end_of(fd, 0).port;
}

static int is_broadcast(const Host *host) {
    Options plain = {.family = AF_INET};
    Route route = {.to = *host};
    if (is_ipv4(host) && !is_any(host)) find_route(&plain, &route);
    return route.error == EACCES || (is_ipv4(host) && host->s6_addr32[3] == INADDR_BROADCAST);
}

static int add_slot(Attachment *attachment, Socket *socket, int fd, Place place) {
    Shared *shared = attachment->shared;
    Slot *slot = shared->slots;
    int result;
    while (slot < shared->slots + MAX_SLOTS && slot->is_used) slot++;
    if (slot == shared->slots + MAX_SLOTS) return -ENOBUFS;
    if ((result = make_bell_socket(fd, socket->options.family)) < 0) return result;
    if (shared->used_count) sort(attachment);
    if (!place.port) place.port = attachment->place.port;
    *slot = (Slot){.is_used = 1,
                   .bell_port = (uint16_t)result,
                   .bound = place.host,
                   .local = place,
                   .options = socket->options};
    if (!is_any(&place.host) && !is_group(&place.host) && !is_broadcast(&place.host))
        slot->source = place.host;
    slot->made = slot->version = ++shared->versions;
    shared->used_count++;
    if (index_of(attachment, slot) >= shared->slot_count)
        shared->slot_count = index_of(attachment, slot) + 1;
    attachment->sockets++;
    socket->slot = slot;
    TILED_STORE(socket->attachment, attachment, RELEASE);
    tend(attachment);
    return 0;
}

/* Those that are set replace the channel's. */
static int apply_marks(Attachment *attachment, const Marks *wanted) {
    Marks *marks = &attachment->shared->marks, before = *marks;
    int result;
    if (!attachment->is_own) {
        if (wanted->ttl != UNSET || wanted->multicast_ttl != UNSET || !wanted->multicast_loop)
            (void)REFUSE(0,
                         "on the channel '%s', its keys 'ttl', 'multicast_ttl' and "
                         "'multicast_loop' hold, and not the socket's options",
                         attachment->name);
        return 0;
    }
    if (wanted->ttl != UNSET) marks->ttl = wanted->ttl;
    if (wanted->multicast_ttl != UNSET) marks->multicast_ttl = wanted->multicast_ttl;
    if (wanted->multicast_loop != UNSET) marks->multicast_loop = wanted->multicast_loop;
    if (!memcmp(marks, &before, sizeof before) || !(result = amend(attachment))) return 0;
    say("cannot change the TTL of the channel '%s': %s", attachment->name,
        attachment->channel.error);
    *marks = before;
    return result;
}

/* It gets what was held back from it, and the library forgets it. */
static void leave_to_kernel(int fd, Socket *socket) {
    char text[TEXT_ROOM];
    for (const Membership *each = socket->joins; each < socket->joins + socket->join_count; each++)
        if (join_in_kernel(fd, each)) say("cannot join %s: %m", host_text(&each->group, text));
    if (socket->options.device) set_int(fd, SOL_SOCKET, SO_BINDTOIFINDEX, socket->options.device);
    for (int each = 0; socket->descriptors; each++)
        if (entry_of(each) == socket) {
            set_entry(each, NULL);
            socket->descriptors--;
        }
    free_socket(socket);
}

/* Returns 0, STAYS or minus an errno. */
static int take(int fd, Socket *socket, Place place) {
    Options *options = &socket->options, as_set = *options;
    Attachment *attachment = NULL;
    char text[TEXT_ROOM];
    tiled_channel errors;
    int result;
    if (place.scope) options->device = (int)place.scope;
    if (needs_scope(&place.host)) place.scope = (uint32_t)options->device;
    if (options->family == AF_INET6 && !is_any(&place.host) && !is_ipv4(&place.host))
        options->v6only = 1;
    if (!(result = choose_attachment(&errors, socket, &place, &attachment))) {
        lock(attachment);
        if ((result = add_slot(attachment, socket, fd, place)))
            tiled_fail(&errors, 0, "%s", strerror(-result));
        else
            apply_marks(attachment, &options->marks);
        unlock(attachment);
        if (!attachment->sockets) release(attachment);
    }
    if (result) *options = as_set;
    if (result < 0 && *errors.error)
        say("socket %d cannot have %s: %s", fd, place_text(&place, text), errors.error);
    if (result > 0) {
        if (settings.is_verbose || result == STAYS)
            say("socket %d at %s stays with the kernel: %s", fd, place_text(&place, text),
                errors.error);
        leave_to_kernel(fd, socket);
    }
    if (result) return MIN(result, STAYS);
    if (settings.is_verbose)
        say("socket %d at %s is on the channel '%s'", fd, place_text(&socket->slot->local, text),
            attachment->name);
    for (int index = 0; index < socket->join_count; index++)
        change_membership(attachment, socket->slot, socket->joins[index], 1);
    return 0;
}

/* For a socket that connects or sends before it binds. */
static int take_unbound(int fd, Socket *socket) {
    Place anywhere = {any_of(socket->options.family), 0, 0};
    if (socket->attachment) return 0;
    if (socket->was_forked)
        strcpy(socket->obstacle, "it was shared by a fork before it had a port");
    return take(fd, socket, anywhere);
}

static int bind_socket(int fd, Socket *socket, const void *name, socklen_t length) {
    const Options *options = &socket->options;
    socklen_t least = options->family == AF_INET ? sizeof(struct sockaddr_in) : SHORT_NAME6;
    int probe, result = STAYS;
    if (!is_wild(name) && length >= least && length <= sizeof(struct sockaddr_storage) &&
        family_of(name) == options->family) {
        Place place = place_of(name, length), no_port = {place.host, place.scope, 0};
        if ((probe = open_probe(options, options->device, &NO_HOST)) < 0) return probe;
        set_int(probe, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
        set_int(probe, IPPROTO_IP, IP_FREEBIND, get_int(fd, IPPROTO_IP, IP_FREEBIND));
        result = bind_to(probe, options->family, &no_port);
        REAL(close)(probe);
        if (socket->attachment)
            return result == -EADDRNOTAVAIL && options->family == AF_INET ? result : -EINVAL;
        if (result || (result = take(fd, socket, place)) != STAYS) return result;
        return (int)or_errno(REAL(bind)(fd, (const struct sockaddr *)name, length));
    }
    /* The kernel knows what is wrong with it, unless that is only an old way to say IPv4's any. */
    result = (int)or_errno(REAL(bind)(fd, (const struct sockaddr *)name, length));
    if (!result && !socket->attachment) leave_to_kernel(fd, socket);
    return result;
}

static void set_multicast_devices(int probe, const Options *options) {
    struct ip_mreqn four = {{0}, options->multicast_source, options->multicast_device4};
    if (options->multicast_device4)
        REAL(setsockopt)(probe, IPPROTO_IP, IP_MULTICAST_IF, &four, sizeof four);
    if (options->multicast_device6)
        set_int(probe, IPPROTO_IPV6, IPV6_MULTICAST_IF, options->multicast_device6);
}

/* The kernel connects a probe, and so checks the name and chooses the source. */
static int connect_slot(Attachment *attachment, Slot *slot, const void *name, socklen_t length) {
    int is_wildcard = is_any(&slot->bound), keeps_source = !is_wildcard || is_ipv4(&slot->source);
    const Host *source = keeps_source ? &slot->source : &slot->bound;
    int result, probe = open_probe(&slot->options, slot->options.device, source);
    if (probe < 0) return probe;
    set_multicast_devices(probe, &slot->options);
    if (!(result = (int)or_errno(REAL(connect)(probe, (const struct sockaddr *)name, length)))) {
        note_errors(attachment);
        sort(attachment);
        slot->version = ++attachment->shared->versions;
        slot->last_sent_to_peer = 0;
        if (family_of(name) == AF_UNSPEC) {
            memset(&slot->peer, 0, sizeof slot->peer);
            if (is_wildcard) slot->source = NO_HOST;
            if (!is_same(&slot->local.host, &slot->bound)) slot->made = slot->version;
            slot->local.host = slot->bound;
        } else {
            slot->peer = end_of(probe, 1);
            slot->source = end_of(probe, 0).host;
            if (is_wildcard) slot->local.host = slot->source;
            if (slot->peer.scope)
                slot->local.scope = (uint32_t)(slot->options.device = (int)slot->peer.scope);
        }
        tend(attachment);
    }
    REAL(close)(probe);
    return result;
}

/* Takes a descriptor out of the table. While that is locked, no other thread is using it. */
static Socket *unlist(int fd) {
    Socket *socket = entry_of(fd);
    if (!socket || socket == HIDDEN) return NULL;
    if (socket->attachment) pthread_mutex_lock(&socket->attachment->lock);
    set_entry(fd, NULL);
    if (socket->attachment) pthread_mutex_unlock(&socket->attachment->lock);
    return socket;
}

/* Once a descriptor that was unlisted is closed. */
static void let_go(Socket *socket) {
    Attachment *attachment;
    if (!socket || --socket->descriptors) return;
    if ((attachment = socket->attachment)) {
        if (attachment->sockets == 1) await_sends(attachment);
        lock(attachment);
        TILED_STORE(socket->attachment, NULL, RELAXED);
        attachment->sockets--;
        if (attachment->is_forked)
            sweep(attachment);
        else if (attachment->sockets)
            free_slot(attachment, socket->slot);
        if (attachment->shared->must_amend && attachment->shared->used_count) amend(attachment);
        unlock(attachment);
        if (!attachment->sockets) release(attachment);
    }
    free_socket(socket);
}

static void list_socket(int fd, int family) {
    Socket *socket;
    let_go(unlist(fd)); /* it was closed behind our back */
    if ((socket = free_sockets))
        free_sockets = socket->next_free;
    else if (!(socket = calloc(1, sizeof *socket)))
        return;
    socket->descriptors = 1;
    socket->was_forked = socket->join_count = *socket->obstacle = 0;
    socket->options = (Options){.family = family,
                                .tos = UNSET,
                                .tclass = UNSET,
                                .discovers4 = IP_PMTUDISC_WANT,
                                .discovers6 = IPV6_PMTUDISC_WANT,
                                .multicast_all4 = 1,
                                .multicast_all6 = 1,
                                .marks = {UNSET, UNSET, UNSET}};
    if (family == AF_INET6) socket->options.v6only = get_int(fd, IPPROTO_IPV6, IPV6_V6ONLY);
    set_entry(fd, socket);
}
