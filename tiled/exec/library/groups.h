/* Multicast joins. The daemon makes them: one by the program's socket would count as another
 * listener, and keep the group off the fast path. The caller holds `registry`. */

#define MOST_BEFORE_BIND 4096

typedef struct {
    int level, name, joins, has_source;
} GroupOption;

static const GroupOption GROUP_OPTIONS[] = {
    {IPPROTO_IP, IP_ADD_MEMBERSHIP, 1, 0},         {IPPROTO_IP, IP_DROP_MEMBERSHIP, 0, 0},
    {IPPROTO_IP, IP_ADD_SOURCE_MEMBERSHIP, 1, 1},  {IPPROTO_IP, IP_DROP_SOURCE_MEMBERSHIP, 0, 1},
    {IPPROTO_IP, MCAST_JOIN_GROUP, 1, 0},          {IPPROTO_IP, MCAST_LEAVE_GROUP, 0, 0},
    {IPPROTO_IP, MCAST_JOIN_SOURCE_GROUP, 1, 1},   {IPPROTO_IP, MCAST_LEAVE_SOURCE_GROUP, 0, 1},
    {IPPROTO_IPV6, IPV6_JOIN_GROUP, 1, 0},         {IPPROTO_IPV6, IPV6_LEAVE_GROUP, 0, 0},
    {IPPROTO_IPV6, MCAST_JOIN_GROUP, 1, 0},        {IPPROTO_IPV6, MCAST_LEAVE_GROUP, 0, 0},
    {IPPROTO_IPV6, MCAST_JOIN_SOURCE_GROUP, 1, 1}, {IPPROTO_IPV6, MCAST_LEAVE_SOURCE_GROUP, 0, 1},
};

static const GroupOption *group_option(int level, int name) {
    for (const GroupOption *each = GROUP_OPTIONS; each < GROUP_OPTIONS + COUNT(GROUP_OPTIONS);
         each++)
        if (each->level == level && each->name == name) return each;
    return NULL;
}

/* Its device is 0 if none is named. */
static int read_membership(const GroupOption *option, const void *value, socklen_t length,
                           Membership *read) {
    union {
        struct ip_mreqn four;
        struct ip_mreq_source four_source;
        struct ipv6_mreq six;
        struct group_source_req any;
    } given;
    int is_six = option->level == IPPROTO_IPV6, is_general = option->name >= MCAST_JOIN_GROUP;
    size_t least = is_general ? (option->has_source ? sizeof given.any : sizeof(struct group_req))
                   : is_six   ? sizeof given.six
                   : option->has_source ? sizeof given.four_source
                                        : sizeof(struct ip_mreq);
    Host local = NO_HOST;
    char name[IF_NAMESIZE];
    if ((int)length < (int)least) return -EINVAL;
    if (is_wild(value)) return -EFAULT;
    memset(&given, 0, sizeof given);
    memset(read, 0, sizeof *read);
    memcpy(&given, value,
           length >= sizeof given.four && least < sizeof given.four ? sizeof given.four : least);
    if (is_general) {
        if (given.any.gsr_group.ss_family != (is_six ? AF_INET6 : AF_INET))
            return is_six || option->has_source ? -EADDRNOTAVAIL : -EINVAL;
        read->group = place_of(&given.any.gsr_group, sizeof(Name)).host;
        if (option->has_source) read->source = place_of(&given.any.gsr_source, sizeof(Name)).host;
        read->device = (int)given.any.gsr_interface;
    } else if (is_six) {
        read->group = given.six.ipv6mr_multiaddr;
        read->device = (int)given.six.ipv6mr_interface;
    } else {
        read->group = host_of_ipv4(&given.four.imr_multiaddr);
        local = host_of_ipv4(&given.four.imr_address);
        if (option->has_source)
            read->source = host_of_ipv4(&given.four_source.imr_sourceaddr);
        else
            read->device = given.four.imr_ifindex;
    }
    if (!is_group(&read->group) || is_ipv4(&read->group) == is_six)
        return option->joins || is_six || option->has_source ? -EINVAL : -EADDRNOTAVAIL;
    if (!read->device && !is_any(&local) && !(read->device = device_with(&local)))
        return option->joins ? -ENODEV : -EADDRNOTAVAIL;
    if (!read->device && option->joins) read->device = device_towards(&read->group);
    return option->joins && !if_indextoname((unsigned)read->device, name) ? -ENODEV : 0;
}

/* Changes a list of memberships that has room for one more, with the kernel's refusals. */
static int change_list(Membership *list, int *count, const Membership *wanted, int joins) {
    int kept = 0, in_group = 0, has_source = !is_same(&wanted->source, &NO_HOST);
    for (int index = 0; index < *count; index++) {
        const Membership *each = &list[index];
        int is_ours = each->slot == wanted->slot && is_same(&each->group, &wanted->group) &&
                      (!wanted->device || each->device == wanted->device);
        int is_it = is_ours && (!has_source || is_same(&each->source, &wanted->source));
        if (joins && is_it) return has_source ? -EADDRNOTAVAIL : -EADDRINUSE;
        if (joins && is_ours && is_same(&each->source, &NO_HOST)) return -EINVAL;
        in_group |= is_ours;
        if (!is_it) list[kept++] = *each;
    }
    if (!joins && kept == *count) return has_source && !in_group ? -EINVAL : -EADDRNOTAVAIL;
    if (joins) list[kept++] = *wanted;
    *count = kept;
    return 0;
}

static int change_before_bind(Socket *socket, const Membership *wanted, int joins) {
    Membership *grown;
    if (socket->join_count == MOST_BEFORE_BIND) return -ENOBUFS;
    if (!(grown = realloc(socket->joins, (size_t)(socket->join_count + 1) * sizeof *grown)))
        return -ENOBUFS;
    socket->joins = grown;
    return change_list(socket->joins, &socket->join_count, wanted, joins);
}

/* For a socket that stays with the kernel after all. */
static int join_in_kernel(int fd, const Membership *wanted) {
    int family = is_ipv4(&wanted->group) ? AF_INET : AF_INET6,
        has_source = !is_same(&wanted->source, &NO_HOST);
    struct group_source_req request = {.gsr_interface = (uint32_t)wanted->device};
    Place group = {wanted->group, 0, 0}, source = {wanted->source, 0, 0};
    Name name;
    socklen_t length = name_of(&group, family, &name);
    memcpy(&request.gsr_group, &name, length);
    name_of(&source, family, &name);
    memcpy(&request.gsr_source, &name, length);
    return REAL(setsockopt)(fd, family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6,
                            has_source ? MCAST_JOIN_SOURCE_GROUP : MCAST_JOIN_GROUP, &request,
                            has_source ? sizeof request : sizeof(struct group_req));
}

/* A configured channel has the groups that its config gives it. */
static int check_configured(const Attachment *attachment, const Slot *slot, const Host *group) {
    Place place = {*group, 0, slot->local.port};
    char text[TEXT_ROOM];
    tiled_channel errors;
    Found found;
    if (find_channel(&errors, &place, 0, &found))
        say("cannot join %s: %s", place_text(&place, text), errors.error);
    else if (strcmp(found.name, attachment->name))
        say("cannot join %s: add it to the 'groups' of the channel '%s', and run `tiled reload`.",
            place_text(&place, text), attachment->name);
    else
        return 0;
    return -EADDRNOTAVAIL;
}

static int change_membership(Attachment *attachment, Slot *slot, Membership wanted, int joins) {
    Shared *shared = attachment->shared;
    char text[TEXT_ROOM];
    int result =
        joins && !attachment->is_own ? check_configured(attachment, slot, &wanted.group) : 0;
    if (result) return result;
    wanted.slot = index_of(attachment, slot);
    lock(attachment);
    sort(attachment);
    result = joins && shared->membership_count == MAX_MEMBERSHIPS
                 ? -ENOBUFS
                 : change_list(shared->memberships, &shared->membership_count, &wanted, joins);
    if (!result && attachment->is_own && (result = amend(attachment))) {
        say("cannot %s %s: %s", joins ? "join" : "leave", host_text(&wanted.group, text),
            attachment->channel.error);
        shared->membership_count -= joins;
        result = result == -EBUSY ? -EADDRINUSE : result == -ENOMEM ? -ENOBUFS : result;
    }
    slot->has_sources |= !result && !is_same(&wanted.source, &NO_HOST);
    tend(attachment);
    unlock(attachment);
    return result;
}
