/* Asks the kernel what it would do, with a socket that lives for one question and sends nothing. */

#define PROBES_A_SECOND 4096 /* beyond these, only the daemon counts a datagram with no route */

static int set_int(int fd, int level, int name, int value) {
    return REAL(setsockopt)(fd, level, name, &value, sizeof value);
}

static int get_int(int fd, int level, int name) {
    int value = 0;
    socklen_t length = sizeof value;
    REAL(getsockopt)(fd, level, name, &value, &length);
    return value;
}

static int bind_to(int fd, int family, const Place *place) {
    Name name;
    socklen_t length = name_of(place, family, &name);
    return (int)or_errno(REAL(bind)(fd, &name.any, length));
}

static int connect_to(int fd, int family, const Place *place) {
    Name name;
    socklen_t length = name_of(place, family, &name);
    return (int)or_errno(REAL(connect)(fd, &name.any, length));
}

static Place end_of(int fd, int is_peer) {
    Name name;
    socklen_t length = sizeof name;
    memset(&name, 0, sizeof name);
    (is_peer ? REAL(getpeername) : REAL(getsockname))(fd, &name.any, &length);
    return place_of(&name, length);
}

/* Like the program's socket, but with no port. `source` may be NO_HOST. */
static int open_probe(const Options *options, int device, const Host *source) {
    int result = 0, probe = REAL(socket)(options->family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) return -errno;
    if (options->family == AF_INET6) set_int(probe, IPPROTO_IPV6, IPV6_V6ONLY, options->v6only);
    if (options->broadcast) set_int(probe, SOL_SOCKET, SO_BROADCAST, 1);
    if (device) result = (int)or_errno(set_int(probe, SOL_SOCKET, SO_BINDTOIFINDEX, device));
    if (!result && !is_same(source, &NO_HOST)) {
        Place place = {*source, (uint32_t)device, 0};
        set_int(probe, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
        result = bind_to(probe, options->family, &place);
    }
    if (result) REAL(close)(probe);
    return result ? result : probe;
}

static void find_route(const Options *options, Route *route) {
    Place to = {route->to, route->device, 9};
    int probe = open_probe(options, (int)route->device, &route->from);
    route->error = route->mtu = 0;
    route->source = NO_HOST;
    if (probe == -EADDRNOTAVAIL) route->error = is_ipv4(&route->to) ? ENETUNREACH : EINVAL;
    if (probe < 0) return;
    route->error = -connect_to(probe, options->family, &to);
    if (route->error == EINVAL && needs_scope(&to.host)) route->error = 0; /* only for connect */
    route->source = end_of(probe, 0).host;
    route->mtu = is_ipv4(&to.host) ? get_int(probe, IPPROTO_IP, IP_MTU)
                                   : get_int(probe, IPPROTO_IPV6, IPV6_MTU);
    REAL(close)(probe);
}

static int may_probe(int64_t now) {
    static int64_t second, probes;
    if (__atomic_exchange_n(&second, now / SECOND, __ATOMIC_RELAXED) != now / SECOND)
        TILED_STORE(probes, 0, RELAXED);
    return __atomic_fetch_add(&probes, 1, __ATOMIC_RELAXED) < PROBES_A_SECOND;
}

/* An answer holds for a second. If it is not known, it has no error, MTU or source. */
static const Route *route_of(Socket *socket, const Host *to, const Host *from, uint32_t device) {
    static const Route unknown;
    int64_t now = coarse_now(), version = socket->shared->version;
    uint32_t mixed = to->s6_addr32[1] ^ to->s6_addr32[3];
    Route *route;
    if (unlikely(sandbox.forbids_asking)) return &unknown;
    if (!socket->routes && !(socket->routes = calloc(ROUTES, sizeof *route))) return &unknown;
    route = &socket->routes[(mixed * 0x9e3779b1u >> 24) % ROUTES];
    if (likely(route->version == version && now < route->expires && route->device == device &&
               is_same(&route->to, to) && is_same(&route->from, from)))
        return route;
    if (!may_probe(now)) return &unknown;
    *route = (Route){*to, *from, version, now + SECOND, device, 0, 0, NO_HOST};
    find_route(&socket->shared->options, route);
    return route;
}

/* 0 if no interface has it. */
static int device_with(const Host *host) {
    struct ifaddrs *all, *each;
    int device = 0;
    if (sandbox.forbids_asking || getifaddrs(&all)) return 0;
    for (each = all; each && !device; each = each->ifa_next) {
        int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
        Place place;
        if (family != AF_INET && family != AF_INET6) continue;
        place =
            place_of(each->ifa_addr, family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(Name));
        if (is_same(&place.host, host)) device = (int)if_nametoindex(each->ifa_name);
    }
    freeifaddrs(all);
    return device;
}

#define STAND_IN_MARK 0x74696c65

/* A stand-in's filter drops all. Its unreached part tells the next process the port. */
static int mark_stand_in(int fd, uint16_t port) {
    struct sock_filter code[] = {BPF_STMT(BPF_RET, 0), BPF_STMT(BPF_LD | BPF_IMM, STAND_IN_MARK),
                                 BPF_STMT(BPF_LD | BPF_IMM, port), BPF_STMT(BPF_RET, 0)};
    struct sock_fprog program = {COUNT(code), code};
    return (int)or_errno(
        REAL(setsockopt)(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program));
}

/* 0 for any other socket. */
static uint16_t port_stood_in_for(int fd) {
    struct sock_filter code[4] = {{0}};
    socklen_t count = COUNT(code);
    int has_filter = !REAL(getsockopt)(fd, SOL_SOCKET, SO_GET_FILTER, code, &count);
    return has_filter && count == COUNT(code) && code[1].k == STAND_IN_MARK ? (uint16_t)code[2].k
                                                                            : 0;
}
