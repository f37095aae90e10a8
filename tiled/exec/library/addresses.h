/* Hosts and places. IPv4 is ::ffff:a.b.c.d here, as in tiled.h. */

typedef struct in6_addr Host;

typedef struct {
    Host host;
    uint32_t scope;
    uint16_t port;
} Place;

typedef union {
    struct sockaddr any;
    struct sockaddr_in four;
    struct sockaddr_in6 six;
} Name;

#define SHORT_NAME6 24 /* a sockaddr_in6 from before it had a scope */
#define TEXT_ROOM (INET6_ADDRSTRLEN + 8)

static const Host NO_HOST;

static inline Host host_of_ipv4(const void *four) {
    Host host = NO_HOST;
    tiled_map_ipv4(host.s6_addr, four);
    return host;
}

static inline Host host_of_number(uint32_t number) {
    number = htonl(number);
    return host_of_ipv4(&number);
}

static inline int is_same(const Host *a, const Host *b) { return !memcmp(a, b, sizeof *a); }
static inline int is_ipv4(const Host *host) { return IN6_IS_ADDR_V4MAPPED(host); }

static inline int is_any(const Host *host) {
    return IN6_IS_ADDR_UNSPECIFIED(host) || (is_ipv4(host) && !host->s6_addr32[3]);
}

static inline int is_group(const Host *host) {
    return is_ipv4(host) ? host->s6_addr[12] >> 4 == 14 : IN6_IS_ADDR_MULTICAST(host);
}

static inline int needs_scope(const Host *host) {
    return IN6_IS_ADDR_LINKLOCAL(host) || IN6_IS_ADDR_MC_LINKLOCAL(host) ||
           IN6_IS_ADDR_MC_NODELOCAL(host);
}

static inline Host any_of(int family) { return family == AF_INET ? host_of_number(0) : NO_HOST; }

/* Whether a socket that is bound to `bound` gets what is sent to `host`. */
static inline int covers(const Host *bound, int v6only, const Host *host) {
    if (!is_any(bound)) return is_same(bound, host);
    return is_ipv4(bound) ? is_ipv4(host) : !(v6only && is_ipv4(host));
}

static inline socklen_t name_of(const Place *place, int family, Name *name) {
    memset(name, 0, sizeof *name);
    name->any.sa_family = (sa_family_t)family;
    name->four.sin_port = htons(place->port);
    if (family == AF_INET) {
        name->four.sin_addr.s_addr = place->host.s6_addr32[3];
        return sizeof name->four;
    }
    name->six.sin6_addr = place->host;
    name->six.sin6_scope_id = needs_scope(&place->host) ? place->scope : 0;
    return sizeof name->six;
}

/* `length` is enough for the family that it names. Any but IPv6 is read as IPv4. */
static inline Place place_of(const void *given, socklen_t length) {
    Name name;
    Place place;
    memset(&name, 0, sizeof name);
    memset(&place, 0, sizeof place);
    memcpy(&name, given, MIN(length, sizeof name));
    place.port = ntohs(name.four.sin_port);
    if (name.any.sa_family != AF_INET6) {
        place.host = host_of_ipv4(&name.four.sin_addr);
    } else {
        place.host = name.six.sin6_addr;
        if (length >= sizeof name.six && needs_scope(&place.host))
            place.scope = name.six.sin6_scope_id;
    }
    return place;
}

static inline int family_of(const void *name) {
    sa_family_t family;
    memcpy(&family, name, sizeof family);
    return family;
}

/* As the kernel does: it writes what fits, and gives the whole length. */
static inline int give_name(const Place *place, int family, void *out, socklen_t *room) {
    Name name;
    socklen_t length = name_of(place, family, &name);
    if (unlikely(is_wild(room))) return -EFAULT;
    if (unlikely((int)*room < 0)) return -EINVAL;
    if (unlikely(*room && is_wild(out))) return -EFAULT;
    if (likely(family == AF_INET && *room >= length))
        memcpy(out, &name, sizeof name.four);
    else if (*room)
        memcpy(out, &name, MIN(*room, length));
    *room = length;
    return 0;
}

static const char *host_text(const Host *host, char text[TEXT_ROOM]) {
    return is_ipv4(host) ? inet_ntop(AF_INET, host->s6_addr + 12, text, TEXT_ROOM)
                         : inet_ntop(AF_INET6, host, text, TEXT_ROOM);
}

static const char *place_text(const Place *place, char text[TEXT_ROOM]) {
    char host[TEXT_ROOM];
    const char *format = is_ipv4(&place->host) ? "%.45s:%u" : "[%.45s]:%u";
    snprintf(text, TEXT_ROOM + 0u, format, host_text(&place->host, host), place->port);
    return text;
}
