/* random_calls SEED COUNT NAMESPACE: makes random socket calls, and prints every result.
 * Its peers are on the host in NAMESPACE, and are made by number, so that they are the kernel's
 * under `tiled exec` too. It takes turns with a helper that it forks or execs, and they pass
 * sockets. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ONE_OF(...) ((const long[]){__VA_ARGS__}[pick(COUNT(((long[]){__VA_ARGS__})))])
#define PLACES 4
#define CONFIGURED 9000
#define FENCE 9001 /* configured too */
#define OWN 9100
#define HOST "192.0.2.1"
#define SECOND_HOST "192.0.2.11"
#define HOST6 "2001:db8::1"
#define PATIENCE_MS 30000
#define FIRST_EPHEMERAL 32768
#define SHORTEST_SEGMENT 72 /* also sent as a TOS */

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
        struct sockaddr_storage room;
    };
    socklen_t length;
} Name;

/* All that a helper inherits. */
static struct {
    struct {
        int fd, family;
    } sockets[PLACES];
    int peers[3], fence, kernel_fence, fence_peer, partner;
} own;
#define sockets own.sockets
#define peers own.peers

/* And all that goes with the turn. */
static struct {
    uint64_t state;
    int waiting, steps, family;
    unsigned partners_peers; /* see `connected_peers` */
} turn;

static const char *const PEER_HOSTS[] = {"192.0.2.2", "192.0.2.12", "2001:db8::2"};
static pid_t helper;
static int is_helper;
static char payload[70000], got[3][70000];

static unsigned pick(unsigned below) {
    turn.state = turn.state * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)(turn.state >> 33) % below;
}

static Name named(int family, const char *host, int port) {
    char mapped[64];
    Name name = {.length = family == AF_INET ? sizeof name.four : sizeof name.six};
    name.any.sa_family = family;
    name.four.sin_port = htons(port);
    snprintf(mapped, sizeof mapped, "%s%s", strchr(host, ':') ? "" : "::ffff:", host);
    if (family == AF_INET)
        inet_pton(AF_INET, host, &name.four.sin_addr);
    else
        inet_pton(AF_INET6, mapped, &name.six.sin6_addr);
    return name;
}

static int family_of(const char *host) { return strchr(host, ':') ? AF_INET6 : AF_INET; }

static long show(const char *call, long result) {
    printf(result < 0 ? "\n%s: %m" : "\n%s: %ld", call, result);
    return result;
}

static void show_bytes(const void *bytes, size_t length) {
    uint32_t sum = 0;
    for (size_t at = 0; at < length; at++) sum = sum * 31 + ((const uint8_t *)bytes)[at];
    printf(" #%x", sum);
}

static void show_name(Name name) {
    char text[64] = "";
    int port = ntohs(name.four.sin_port), is_six = name.any.sa_family == AF_INET6;
    inet_ntop(is_six ? AF_INET6 : AF_INET,
              is_six ? (void *)&name.six.sin6_addr : &name.four.sin_addr, text, sizeof text);
    printf(" [%u %d %s %d]", name.length, name.any.sa_family, text,
           port >= FIRST_EPHEMERAL ? -1 : port);
}

static void show_controls(struct msghdr *message) {
    printf(" flags %x controls %zu", message->msg_flags, message->msg_controllen);
    for (struct cmsghdr *each = CMSG_FIRSTHDR(message); each; each = CMSG_NXTHDR(message, each)) {
        size_t length = each->cmsg_len - CMSG_LEN(0);
        int has_port = each->cmsg_type == IP_ORIGDSTADDR || each->cmsg_type == IPV6_ORIGDSTADDR;
        printf(" (%d %d %zu", each->cmsg_level, each->cmsg_type, length);
        if (has_port && length >= 4) CMSG_DATA(each)[2] = CMSG_DATA(each)[3] = 0;
        if (each->cmsg_level != SOL_SOCKET) show_bytes(CMSG_DATA(each), length); /* not the time */
        printf(")");
    }
}

static void await(int fd) {
    if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS) != 1) exit(3);
}

static void pass_fence(int fence, int port) {
    Name to = named(AF_INET, HOST, port);
    if (sendto(own.fence_peer, "", 0, 0, &to.any, to.length)) exit(4);
    await(fence);
    if (recv(fence, NULL, 0, 0)) exit(4);
}

/* Whether the daemon has yet to read from its kernel sockets on the configured port. */
static int daemon_is_behind(const char *table) {
    FILE *file = fopen(table, "re");
    unsigned port, queued, found = 0;
    char line[256];
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "%*d: %*[0-9A-F]:%x %*s %*x %*x:%x", &port, &queued) == 2)
            found |= port == CONFIGURED && queued;
    fclose(file);
    return found;
}

/* The kernel and the one tile each work in order. So all that the peers have sent has arrived once
 * a later datagram has, and the tile has rung for it once it has gone on to yet another. */
static void let_it_arrive(void) {
    pass_fence(own.kernel_fence, 7100);
    while (getenv("TILED_RUN_DIR") &&
           (daemon_is_behind("/proc/net/udp") || daemon_is_behind("/proc/net/udp6")))
        usleep(100);
    pass_fence(own.fence, FENCE);
    pass_fence(own.fence, FENCE);
}

/* Until they have got that many messages' worth of bytes. */
static void read_peers(long messages, long bytes) {
    while (messages > 0 || bytes > 0) {
        struct pollfd ready[] = {
            {peers[0], POLLIN, 0}, {peers[1], POLLIN, 0}, {peers[2], POLLIN, 0}};
        _Alignas(struct cmsghdr) char controls[64];
        struct iovec piece = {got[0], sizeof got[0]};
        Name from = {0};
        struct msghdr message = {&from, sizeof from.room, &piece, 1, controls, sizeof controls, 0};
        ssize_t length;
        int peer = 0;
        if (poll(ready, COUNT(ready), PATIENCE_MS) < 1) exit(5);
        while (!ready[peer].revents) peer++;
        length = recvmsg(peers[peer], &message, 0);
        printf("\n  peer %d got %zd", peer, length);
        show_bytes(got[0], length);
        from.length = message.msg_namelen;
        show_name(from);
        show_controls(&message);
        messages--, bytes -= length;
    }
}

static int port_of(int fd) {
    Name at = {.length = sizeof at.room};
    return getsockname(fd, &at.any, &at.length) ? 0 : ntohs(at.four.sin_port);
}

static void from_a_peer(int place) {
    int peer = pick(3), tos = ONE_OF(0, 0x2e), size = ONE_OF(0, 1, 17, 300, 1400),
        count = 1 + pick(3);
    int offset = pick(100), is_second = pick(4) == 0, port = port_of(sockets[place].fd);
    Name at = named(family_of(PEER_HOSTS[peer]),
                    peer == 2   ? HOST6
                    : is_second ? SECOND_HOST
                                : HOST,
                    port);
    if (!port || turn.waiting > 60) return; /* what would overflow a kernel socket */
    turn.waiting += count;
    setsockopt(peers[peer], peer == 2 ? IPPROTO_IPV6 : IPPROTO_IP, peer == 2 ? IPV6_TCLASS : IP_TOS,
               &tos, sizeof tos);
    printf("\npeer %d sends %d of %d", peer, count, size);
    show_name(at);
    for (int left = count; left--;)
        sendto(peers[peer], payload + offset + left, size, 0, &at.any, at.length);
    let_it_arrive();
}

static Name a_destination(int family) {
    int peer = pick(family == AF_INET ? 2 : 3);
    Name name = named(family, PEER_HOSTS[peer], 7001 + peer);
    switch (pick(24)) {
    case 0:
        return named(family, family == AF_INET ? "198.51.100.1" : "2001:db8:9::1", 7001);
    case 1:
        return named(family, "192.0.2.255", 7999);
    case 2:
        return named(family == AF_INET ? AF_INET6 : AF_INET, PEER_HOSTS[0], 7001);
    case 3:
        name.length = ONE_OF(1, 8, 15, 23, 128, 129);
        break;
    case 4:
        name.any.sa_family = AF_UNIX;
        break;
    }
    return name;
}

static void send_something(int fd, int family) {
    _Alignas(struct cmsghdr) char controls[128] = {0};
    size_t size = pick(20) ? ONE_OF(0, 1, 100, 1200) : 70000, first = pick(size + 1);
    struct iovec pieces[] = {
        {payload, first}, {NULL, 0}, {payload + 7, size - first - (size - first > 7) * 7}};
    Name to = a_destination(family);
    struct mmsghdr many[2] = {{{pick(3) ? &to : NULL, to.length, pieces, 3, controls, 0, 0}, 0}};
    struct msghdr *message = &many[0].msg_hdr;
    struct cmsghdr *control = (struct cmsghdr *)controls;
    int kind = pick(8), flags = ONE_OF(0, 0, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_CONFIRM);
    struct in_pktinfo info = {0, {inet_addr(HOST)}, {0}};
    long sent = -1, messages = 1;
    if (!pick(40)) to.four.sin_port = 0;
    if (kind == 0) *control = (struct cmsghdr){CMSG_LEN(ONE_OF(4, 4, 2)), IPPROTO_IP, IP_TOS};
    if (kind == 1) *control = (struct cmsghdr){CMSG_LEN(4), IPPROTO_IPV6, IPV6_TCLASS};
    if (kind == 2) *control = (struct cmsghdr){CMSG_LEN(2), IPPROTO_UDP, UDP_SEGMENT};
    if (kind == 3) *control = (struct cmsghdr){ONE_OF(3, 4000), IPPROTO_IP, IP_TOS};
    if (kind < 4)
        memcpy(CMSG_DATA(control),
               &(int){ONE_OF(SHORTEST_SEGMENT, SHORTEST_SEGMENT + 1, SHORTEST_SEGMENT, 300)}, 4);
    if (kind < 4) message->msg_controllen = CMSG_SPACE(4);
    if (kind == 4 && family == AF_INET) {
        Name at = {.length = sizeof at.room};
        getsockname(fd, &at.any, &at.length);
        if (at.four.sin_addr.s_addr) info.ipi_spec_dst = at.four.sin_addr;
        *control = (struct cmsghdr){CMSG_LEN(sizeof info), IPPROTO_IP, IP_PKTINFO};
        memcpy(CMSG_DATA(control), &info, sizeof info);
        message->msg_controllen = CMSG_SPACE(sizeof info);
    }
    many[1] = many[0];
    printf("\nto");
    show_name(to);
    printf(" %zu bytes, ancillary %d", size, kind);
    switch (pick(8)) {
    case 0:
        sent = show("send", send(fd, payload, size, flags));
        break;
    case 1:
        sent = show("write", write(fd, payload, size));
        break;
    case 2:
        messages = (sent = show("writev", writev(fd, pieces, 3))) > 0; /* it sends nothing empty */
        break;
    case 3:
    case 4:
        sent = show("sendto", sendto(fd, payload, size, flags, &to.any, to.length));
        break;
    case 5:
    case 6:
        sent = show("sendmsg", sendmsg(fd, message, flags));
        break;
    case 7:
        if ((messages = show("sendmmsg", sendmmsg(fd, many, 2, flags))) > 0)
            printf(" %ld", sent = messages * many[0].msg_len);
    }
    if (sent >= 0) read_peers(messages, sent);
}

static void receive_something(int fd) {
    _Alignas(struct cmsghdr) char controls[3][256] = {{0}};
    int flags = ONE_OF(0, 0, 0, MSG_PEEK, MSG_TRUNC, MSG_PEEK | MSG_TRUNC) | MSG_DONTWAIT,
        may_read = fcntl(fd, F_GETFL) & O_NONBLOCK;
    size_t room = ONE_OF(0, 10, 2000, 2000), first = pick(room + 1);
    struct iovec pieces[3][2];
    struct mmsghdr many[3];
    Name from[3] = {{.length = ONE_OF(0, 1, 128, 128, 128)}};
    long result = -1;
    for (int index = 0; index < 3; index++) {
        pieces[index][0] = (struct iovec){got[index], first};
        pieces[index][1] = (struct iovec){got[index] + first, room - first};
        many[index].msg_hdr = (struct msghdr){&from[index],
                                              from[0].length,
                                              pieces[index],
                                              2,
                                              controls[index],
                                              ONE_OF(0, 18, 40, 256, 256),
                                              0};
        memset(got[index], 0, 2000);
    }
    printf("\nroom %zu, flags %x", room, flags);
    switch (pick(8)) {
    case 0:
        show("recv", recv(fd, got[0], room, flags));
        break;
    case 1:
        if (may_read) show("read", read(fd, got[0], room));
        break;
    case 2:
        if (may_read) show("readv", readv(fd, pieces[0], 2));
        break;
    case 3:
        if (show("recvfrom", recvfrom(fd, got[0], room, flags, &from[0].any, &from[0].length)) >= 0)
            show_name(from[0]);
        break;
    case 4:
    case 5:
        result = show("recvmsg", recvmsg(fd, &many[0].msg_hdr, flags)) >= 0;
        break;
    case 6:
        result = show("recvmmsg", recvmmsg(fd, many, 3, flags, NULL));
        for (int index = 0; index < result; index++) printf(" %u", many[index].msg_len);
        break;
    case 7:
        if (!pick(4))
            show("recv to nowhere",
                 syscall(SYS_getpid) ? recv(fd, (void *)(uintptr_t)pick(1), 10, flags) : 0);
    }
    for (int index = 0; index < 3; index++) show_bytes(got[index], 2000);
    for (int index = 0; index < result; index++) {
        from[index].length = many[index].msg_hdr.msg_namelen;
        show_name(from[index]);
        show_controls(&many[index].msg_hdr);
    }
}

static void use_an_option(int fd) {
    static const int OPTIONS[][2] = {{SOL_SOCKET, SO_REUSEADDR},
                                     {SOL_SOCKET, SO_TIMESTAMP},
                                     {SOL_SOCKET, SO_TIMESTAMPNS},
                                     {SOL_SOCKET, SO_ERROR},
                                     {SOL_SOCKET, SO_TYPE},

                                     {SOL_SOCKET, 9999},
                                     {IPPROTO_IP, IP_PKTINFO},
                                     {IPPROTO_IP, IP_RECVTOS},
                                     {IPPROTO_IP, IP_RECVTTL},
                                     {IPPROTO_IP, IP_TOS},

                                     {IPPROTO_IP, IP_RECVORIGDSTADDR},
                                     {IPPROTO_IPV6, IPV6_RECVPKTINFO},
                                     {IPPROTO_IPV6, IPV6_RECVTCLASS},
                                     {IPPROTO_IPV6, IPV6_TCLASS},
                                     {IPPROTO_IPV6, IPV6_RECVHOPLIMIT},
                                     {IPPROTO_IPV6, IPV6_V6ONLY},
                                     {IPPROTO_UDP, UDP_SEGMENT}};
    const int *option = OPTIONS[pick(COUNT(OPTIONS))];
    int value = option[0] == IPPROTO_UDP ? ONE_OF(0, 500, -1) : ONE_OF(0, 1, 1, 1, 32);
    socklen_t length = ONE_OF(4, 4, 4, 4, 1, 0);
    if (option[1] == IP_PKTINFO ||
        option[1] == IPV6_RECVPKTINFO) /* the kernel notes it on arrival */
        while (recv(fd, NULL, 0, MSG_DONTWAIT) >= 0) continue;
    printf("\noption %d %d, %d in %u", option[0], option[1], value, length);
    if (pick(3))
        show("setsockopt", setsockopt(fd, option[0], option[1], &value, length));
    else if (!show("getsockopt", getsockopt(fd, option[0], option[1], &value, &length)))
        printf(" %d %u", value, length);
}

static void bind_somewhere(int place) {
    static const char *const HOSTS[] = {"0.0.0.0", "0.0.0.0", HOST, SECOND_HOST, "198.51.100.1",
                                        "::",      "::",      "::", HOST6};
    int fd = sockets[place].fd, family = sockets[place].family;
    Name name = named(family, HOSTS[pick(family == AF_INET ? 5 : 9)],
                      ONE_OF(CONFIGURED, CONFIGURED, OWN, OWN, OWN + 1, 0));
    if (!pick(12)) name.length = ONE_OF(0, 8, 200);
    if (pick(4)) setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    show("bind", bind(fd, &name.any, name.length));
    show_name(name);
}

static void look(int fd) {
    struct epoll_event event = {EPOLLIN | EPOLLOUT, {0}};
    struct pollfd polled = {fd, POLLIN | POLLOUT, 0};
    Name name = {.length = ONE_OF(128, 128, 128, 2)};
    int value, poller;
    fd_set readable;
    switch (pick(6)) {
    case 0:
        show("poll", poll(&polled, 1, 0));
        printf(" %x", polled.revents);
        break;
    case 1:
        FD_ZERO(&readable);
        FD_SET(fd, &readable);
        show("select", select(fd + 1, &readable, NULL, NULL, &(struct timeval){0, 0}));
        break;
    case 2:
        epoll_ctl(poller = epoll_create1(0), EPOLL_CTL_ADD, fd, &event);
        show("epoll", epoll_wait(poller, &event, 1, 0));
        printf(" %x", event.events);
        close(poller);
        break;
    case 3:
        if (!show("FIONREAD", ioctl(fd, FIONREAD, &value))) printf(" %d", value);
        break;
    case 4:
        if (!show("getsockname", getsockname(fd, &name.any, &name.length))) show_name(name);
        break;
    case 5:
        if (!show("getpeername", getpeername(fd, &name.any, &name.length))) show_name(name);
    }
}

/* What waits in a ring cannot be read by stdio, so it is read first. A configured port refuses. */
static void use_stdio(int place) {
    int fd = sockets[place].fd, flags = fcntl(fd, F_GETFL);
    char line[2000] = "";
    FILE *file;
    if (!port_of(fd) || port_of(fd) == CONFIGURED) return;
    fcntl(fd, F_SETFL, flags | O_NONBLOCK);
    file = fdopen(dup(fd), "r+");
    while (recv(fd, NULL, 0, 0) >= 0) continue;
    from_a_peer(place);
    show_bytes(line, show("fread", fread(line, 1, sizeof line, file)));
    if (fputs("by stdio", file) >= 0 && !show("fflush", fflush(file))) read_peers(1, 8);
    fclose(file);
    fcntl(fd, F_SETFL, flags);
}

/* A bit for each peer that a socket of this process is connected to. */
static unsigned connected_peers(void) {
    unsigned found = 0;
    for (int place = 0; place < PLACES; place++) {
        Name at = {.length = sizeof at.room};
        if (!getpeername(sockets[place].fd, &at.any, &at.length))
            found |= 1u << ntohs(at.four.sin_port) % 4;
    }
    return found;
}

/* Gives the partner the turn, and perhaps a socket. */
static void give_turn(int steps) {
    _Alignas(struct cmsghdr) char controls[CMSG_SPACE(sizeof(int))] = {0};
    struct iovec piece = {&turn, sizeof turn};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1, .msg_control = controls};
    int place = pick(PLACES), passes = pick(2) && sockets[place].fd >= 0 && steps >= 0;
    int gives_up = passes && pick(2);
    if (passes) {
        *(struct cmsghdr *)controls =
            (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA((struct cmsghdr *)controls), &sockets[place].fd, sizeof(int));
        message.msg_controllen = sizeof controls;
        turn.family = sockets[place].family;
        printf("\npasses %d", place);
    }
    turn.steps = steps;
    turn.partners_peers = steps < 0 ? 0 : connected_peers();
    fflush(stdout);
    if (sendmsg(own.partner, &message, 0) < 0) exit(6);
    if (gives_up) close(sockets[place].fd), sockets[place].fd = -1;
    if (write(own.partner, "", 1) != 1) exit(6); /* only now is this process at rest */
}

static void take_turn(void) {
    _Alignas(struct cmsghdr) char controls[CMSG_SPACE(sizeof(int))];
    struct iovec piece = {&turn, sizeof turn};
    struct msghdr message = {NULL, 0, &piece, 1, controls, sizeof controls, 0};
    int place;
    if (recvmsg(own.partner, &message, 0) <= 0 || read(own.partner, got[0], 1) != 1) exit(7);
    if (!message.msg_controllen) return;
    if (sockets[place = pick(PLACES)].fd >= 0) close(sockets[place].fd);
    memcpy(&sockets[place].fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(int));
    sockets[place].family = turn.family;
}

static void step(void);

static void help(void) {
    is_helper = 1;
    for (take_turn(); turn.steps >= 0; take_turn()) {
        for (int left = turn.steps; left; left--) step();
        give_turn(0);
    }
    closefrom(3); /* the daemon learns a moment late of sockets that end with their process */
    exit(0);
}

static void end_helper(void) {
    int status;
    give_turn(-1);
    if (waitpid(helper, &status, 0) < 0 || status) exit(8);
    close(own.partner);
    helper = 0;
}

static void start_helper(void) {
    int pair[2], execs = pick(2);
    printf("\n%s", execs ? "exec" : "fork");
    fflush(stdout);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) || (helper = fork()) < 0) exit(9);
    own.partner = pair[!helper];
    close(pair[!!helper]);
    if (helper) {
        if (read(own.partner, got[0], 1) != 1) exit(9);
        return;
    }
    if (execs) {
        int inherited[2];
        char number[16];
        for (int place = 0; place < PLACES; place++)
            if (sockets[place].fd >= 0 && fcntl(sockets[place].fd, F_GETFD)) sockets[place].fd = -1;
        if (pipe(inherited) || write(inherited[1], &own, sizeof own) < 0) exit(9);
        snprintf(number, sizeof number, "%d", inherited[0]);
        execl("/proc/self/exe", "random_calls", number, NULL);
    }
    if (execs || write(own.partner, "", 1) != 1) exit(9);
    help();
}

static void use_helper(void) {
    if (!helper) start_helper();
    give_turn(1 + pick(30));
    take_turn();
    if (!pick(4)) end_helper();
}

static void step(void) {
    int place = pick(PLACES), other = pick(PLACES), kind = pick(104), fd = sockets[place].fd;
    Name name = a_destination(sockets[place].family), at = {.length = sizeof at.room};
    printf("\n-- %d", place);
    if (fd < 0) {
        sockets[place].family = ONE_OF(AF_INET, AF_INET6);
        sockets[place].fd = socket(sockets[place].family, SOCK_DGRAM | ONE_OF(0, SOCK_NONBLOCK), 0);
        setsockopt(sockets[place].fd, SOL_SOCKET, SO_RCVBUFFORCE, &(int){250000}, sizeof(int));
        show("socket", sockets[place].fd);
        if (sockets[place].family == AF_INET6 && !pick(3))
            show("v6only",
                 setsockopt(sockets[place].fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){1}, sizeof(int)));
        if (pick(8)) bind_somewhere(place);
    } else if (kind < 3) {
        show("close", close(fd));
        sockets[place].fd = -1;
        turn.waiting /= 2;
    } else if (kind < 4 && sockets[other].fd >= 0) {
        show("dup2", dup2(fd, sockets[other].fd));
        sockets[other].family = sockets[place].family;
    } else if (kind < 6) {
        sockets[place].fd = show("dup", pick(2) ? dup(fd) : fcntl(fd, F_DUPFD_CLOEXEC, 0));
        close(fd);
    } else if (kind < 8) {
        bind_somewhere(place);
    } else if (kind < 12) { /* from IPv6 to IPv4 or back, the kernel keeps half of the old */
        if (sockets[place].family == AF_INET6 && !getpeername(fd, &at.any, &at.length)) return;
        /* Between two sockets with one peer, the CPU or the kernel's version decides. */
        if ((connected_peers() | turn.partners_peers) >> ntohs(name.four.sin_port) % 4 & 1) return;
        show("connect", connect(fd, &name.any, name.length));
        show_name(name);
    } else if (kind < 14) { /* the kernel takes away a port that it chose, and keeps an IPv6 peer */
        if (!getsockname(fd, &at.any, &at.length) && ntohs(at.four.sin_port) < FIRST_EPHEMERAL &&
            at.any.sa_family == AF_INET)
            show("disconnect",
                 connect(fd, &(struct sockaddr){AF_UNSPEC, {0}}, sizeof(struct sockaddr)));
        setsockopt(fd, SOL_SOCKET, SO_INCOMING_CPU, &(int){-1}, sizeof(int)); /* it breaks ties */
    } else if (kind < 15) {
        if (!pick(3) && port_of(fd)) show("shutdown", shutdown(fd, ONE_OF(SHUT_RD, SHUT_WR, 7)));
    } else if (kind < 28) {
        use_an_option(fd);
    } else if (kind < 42) {
        look(fd);
    } else if (kind < 58) {
        from_a_peer(place);
    } else if (kind < 74) {
        send_something(fd, sockets[place].family);
    } else if (kind > 100) {
        if (!is_helper) use_helper();
    } else if (kind == 100) {
        if (!pick(3)) use_stdio(place);
    } else {
        receive_something(fd);
        turn.waiting -= turn.waiting > 0 && pick(2);
    }
}

static int kernel_socket(const char *host, int port) {
    Name name = named(family_of(host), host, port);
    int fd = syscall(SYS_socket, family_of(host), SOCK_DGRAM, 0),
        is_six = family_of(host) == AF_INET6;
    setsockopt(fd, is_six ? IPPROTO_IPV6 : IPPROTO_IP, is_six ? IPV6_RECVTCLASS : IP_RECVTOS,
               &(int){1}, sizeof(int));
    if (bind(fd, &name.any, name.length)) exit(2);
    return fd;
}

int main(int count, char **words) {
    Name at = named(AF_INET, HOST, FENCE);
    int home = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
    for (size_t index = 0; index < sizeof payload; index++) payload[index] = (char)pick(256);
    if (count == 2) {
        if (read(atoi(words[1]), &own, sizeof own) < 0 || write(own.partner, "", 1) != 1) return 2;
        help();
    }
    if (count != 4 || setns(open(words[3], O_RDONLY | O_CLOEXEC), CLONE_NEWNET)) return 2;
    turn.state = strtoull(words[1], NULL, 10);
    for (int index = 0; index < 3; index++)
        peers[index] = kernel_socket(PEER_HOSTS[index], 7001 + index);
    own.fence_peer = kernel_socket(PEER_HOSTS[0], 7101);
    if (setns(home, CLONE_NEWNET)) return 2;
    own.kernel_fence = kernel_socket(HOST, 7100);
    own.fence = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(own.fence, &at.any, at.length)) return 2;
    for (int place = 0; place < PLACES; place++) sockets[place].fd = -1;
    for (int left = atoi(words[2]); left; left--) step();
    if (helper) end_helper();
    return puts("") < 0;
}
