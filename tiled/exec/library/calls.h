/* The functions that the library replaces. Each looks in the table, and most often goes straight
 * on. */

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#define CLOSE_ON_EXEC_ONLY 4 /* CLOSE_RANGE_CLOEXEC */

extern void __chk_fail(void) __attribute__((noreturn));

/* Returns from the caller, unless the real call must do it. */
#define OURS(fd, expression)                                                                       \
    do {                                                                                           \
        if (unlikely(socket_of(fd))) {                                                             \
            ssize_t outcome = (expression);                                                        \
            if (likely(outcome != NOT_OURS)) return with_errno(outcome);                           \
        }                                                                                          \
    } while (0)

/* Making sockets, and naming their ends. */

REPLACE(int, socket, (int family, int type, int protocol)) {
    int fd = REAL(socket)(family, type, protocol);
    if (fd >= 0 && fd < MAX_FDS && (family == AF_INET || family == AF_INET6) &&
        (type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK)) == SOCK_DGRAM &&
        (!protocol || protocol == IPPROTO_UDP) && !thread.is_inside && is_our_process()) {
        enter_registry();
        list_socket(fd, family);
        leave_registry();
    }
    return fd;
}

static int left_with(int result) {
    leave_registry();
    return (int)with_errno(result);
}

static int done_with(Use used, int result) {
    done(used);
    return (int)with_errno(result);
}

REPLACE(int, bind, (int fd, const struct sockaddr *name, socklen_t length)) {
    Socket *socket = enter_socket(fd);
    return socket ? left_with(bind_socket(fd, socket, name, length)) : REAL(bind)(fd, name, length);
}

REPLACE(int, connect, (int fd, const struct sockaddr *name, socklen_t length)) {
    Socket *socket = enter_socket(fd);
    Use used;
    if (socket) {
        int is_idle = length < sizeof(sa_family_t) || length > sizeof(struct sockaddr_storage) ||
                      is_wild(name) || family_of(name) == AF_UNSPEC;
        int result = is_idle ? 0 : take_unbound(fd, socket);
        if (result < 0) return left_with(result);
        leave_registry();
    }
    if (!(used = use(fd)).slot) return REAL(connect)(fd, name, length);
    return done_with(used, connect_slot(used.attachment, used.slot, name, length));
}

/* It holds even where it gives ENOTCONN, as in the kernel. */
REPLACE(int, shutdown, (int fd, int how)) {
    Socket *socket = enter_socket(fd);
    int result;
    if (!socket) return REAL(shutdown)(fd, how);
    result = (int)or_errno(REAL(shutdown)(fd, how));
    socket->options.cannot_send |= how == SHUT_WR || how == SHUT_RDWR;
    if (socket->attachment) {
        lock(socket->attachment);
        socket->slot->options.cannot_send |= socket->options.cannot_send;
        if (!result && !socket->slot->peer.port) result = -ENOTCONN;
        unlock(socket->attachment);
    }
    return left_with(result);
}

REPLACE(int, getsockname, (int fd, struct sockaddr *name, socklen_t *room)) {
    Use used = use(fd);
    if (!used.slot) return REAL(getsockname)(fd, name, room);
    return done_with(used, give_name(&used.slot->local, used.slot->options.family, name, room));
}

REPLACE(int, getpeername, (int fd, struct sockaddr *name, socklen_t *room)) {
    Use used = use(fd);
    if (!used.slot) return REAL(getpeername)(fd, name, room);
    if (!used.slot->peer.port) return done_with(used, -ENOTCONN);
    return done_with(used, give_name(&used.slot->peer, used.slot->options.family, name, room));
}

REPLACE(int, setsockopt, (int fd, int level, int name, const void *value, socklen_t length)) {
    Setting setting = {level, name, value, length};
    Socket *socket = enter_socket(fd);
    return socket ? left_with(set_option(fd, socket, &setting))
                  : REAL(setsockopt)(fd, level, name, value, length);
}

REPLACE(int, getsockopt, (int fd, int level, int name, void *value, socklen_t *length)) {
    Socket *socket = socket_of(fd) && is_ours_to_tell(level, name) ? enter_socket(fd) : NULL;
    Use used;
    if (socket) return left_with(get_option(socket, level, name, value, length));
    if (REAL(getsockopt)(fd, level, name, value, length)) return -1;
    if (level != SOL_SOCKET || name != SO_ERROR || !(used = use(fd)).slot) return 0;
    if (*length) memcpy(value, &used.slot->error, MIN(*length, sizeof(int)));
    used.slot->error = 0;
    settle(used.attachment, used.slot, fd);
    return done_with(used, 0);
}

REPLACE(int, ioctl, (int fd, unsigned long request, ...)) {
    va_list arguments;
    void *argument;
    Use used;
    va_start(arguments, request);
    argument = va_arg(arguments, void *);
    va_end(arguments);
    if ((request == FIONREAD || request == SIOCGSTAMP || request == SIOCGSTAMPNS) &&
        (used = use(fd)).slot)
        return done_with(used, tell_of_datagram(used, fd, request, argument));
    return REAL(ioctl)(fd, request, argument);
}

/* Receiving. */

static ssize_t receive_into(int fd, void *buffer, size_t length, int flags, void *name,
                            socklen_t *room) {
    struct iovec piece = {buffer, length};
    return receive_bare(fd, &piece, 1, flags, name, room);
}

/* read, readv and writev do nothing with no bytes. */
static int has_bytes(const struct iovec *pieces, int count) {
    struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = (size_t)count};
    if (!is_sound(&message)) return 0;
    while (count && !pieces[count - 1].iov_len) count--;
    return count > 0;
}

REPLACE(ssize_t, recv, (int fd, void *buffer, size_t length, int flags)) {
    OURS(fd, receive_into(fd, buffer, length, flags, NULL, NULL));
    return REAL(recv)(fd, buffer, length, flags);
}

REPLACE(ssize_t, recvfrom,
        (int fd, void *buffer, size_t length, int flags, struct sockaddr *name, socklen_t *room)) {
    OURS(fd, receive_into(fd, buffer, length, flags, name, room));
    return REAL(recvfrom)(fd, buffer, length, flags, name, room);
}

REPLACE(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags)) {
    OURS(fd, receive_message(fd, message, flags));
    return REAL(recvmsg)(fd, message, flags);
}

REPLACE(int, recvmmsg,
        (int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)) {
    OURS(fd, is_wild(messages) ? NOT_OURS : receive_many(fd, messages, count, flags, timeout));
    return REAL(recvmmsg)(fd, messages, count, flags, timeout);
}

REPLACE(ssize_t, read, (int fd, void *buffer, size_t length)) {
    OURS(fd, length ? receive_into(fd, buffer, length, 0, NULL, NULL) : 0);
    return REAL(read)(fd, buffer, length);
}

REPLACE(ssize_t, readv, (int fd, const struct iovec *pieces, int count)) {
    OURS(fd, has_bytes(pieces, count) ? receive_bare(fd, pieces, (size_t)count, 0, NULL, NULL)
                                      : NOT_OURS);
    return REAL(readv)(fd, pieces, count);
}

REPLACE(ssize_t, __read_chk, (int fd, void *buffer, size_t length, size_t size)) {
    if (length > size) __chk_fail();
    return our_read(fd, buffer, length);
}

REPLACE(ssize_t, __recv_chk, (int fd, void *buffer, size_t length, size_t size, int flags)) {
    if (length > size) __chk_fail();
    return our_recv(fd, buffer, length, flags);
}

REPLACE(ssize_t, __recvfrom_chk,
        (int fd, void *buffer, size_t length, size_t size, int flags, struct sockaddr *name,
         socklen_t *room)) {
    if (length > size) __chk_fail();
    return our_recvfrom(fd, buffer, length, flags, name, room);
}

/* Sending. */

static ssize_t send_pieces(int fd, const struct iovec *pieces, size_t count, int flags,
                           const void *name, socklen_t length) {
    struct msghdr message = {.msg_name = (void *)name,
                             .msg_namelen = length,
                             .msg_iov = (struct iovec *)pieces,
                             .msg_iovlen = count};
    return name && (!length || length > sizeof(struct sockaddr_storage))
               ? -EINVAL
               : send_message(fd, &message, flags);
}

static ssize_t send_from(int fd, const void *buffer, size_t size, int flags, const void *name,
                         socklen_t length) {
    struct iovec piece = {(void *)buffer, MIN(size, INT_MAX)};
    return send_pieces(fd, &piece, 1, flags, name, length);
}

REPLACE(ssize_t, send, (int fd, const void *buffer, size_t size, int flags)) {
    OURS(fd, send_from(fd, buffer, size, flags, NULL, 0));
    return REAL(send)(fd, buffer, size, flags);
}

REPLACE(ssize_t, sendto,
        (int fd, const void *buffer, size_t size, int flags, const struct sockaddr *name,
         socklen_t length)) {
    OURS(fd, send_from(fd, buffer, size, flags, name, length));
    return REAL(sendto)(fd, buffer, size, flags, name, length);
}

REPLACE(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags)) {
    OURS(fd, is_sound(message) ? send_message(fd, message, flags) : NOT_OURS);
    return REAL(sendmsg)(fd, message, flags);
}

REPLACE(int, sendmmsg, (int fd, struct mmsghdr *messages, unsigned count, int flags)) {
    OURS(fd,
         is_wild(messages) ? NOT_OURS : send_many(fd, messages, MIN(count, MOST_VECTORS), flags));
    return REAL(sendmmsg)(fd, messages, count, flags);
}

REPLACE(ssize_t, write, (int fd, const void *buffer, size_t size)) {
    OURS(fd, send_from(fd, buffer, size, 0, NULL, 0));
    return REAL(write)(fd, buffer, size);
}

REPLACE(ssize_t, writev, (int fd, const struct iovec *pieces, int count)) {
    OURS(fd,
         has_bytes(pieces, count) ? send_pieces(fd, pieces, (size_t)count, 0, NULL, 0) : NOT_OURS);
    return REAL(writev)(fd, pieces, count);
}

static ssize_t refuse_splicing(int fd) {
    Use used = use(fd);
    if (!used.slot) return NOT_OURS;
    done(used);
    return REFUSE(EINVAL, "socket %d: a channel cannot be used with sendfile or splice", fd);
}

REPLACE(ssize_t, sendfile, (int to, int from, off_t *offset, size_t count)) {
    OURS(to, refuse_splicing(to));
    return REAL(sendfile)(to, from, offset, count);
}

REPLACE(ssize_t, sendfile64, (int to, int from, off_t *offset, size_t count)) {
    return our_sendfile(to, from, offset, count);
}

REPLACE(ssize_t, splice,
        (int from, loff_t *at, int to, loff_t *to_at, size_t count, unsigned flags)) {
    OURS(to, refuse_splicing(to));
    OURS(from, refuse_splicing(from));
    return REAL(splice)(from, at, to, to_at, count, flags);
}

/* Closing and duplicating. */

REPLACE(int, close, (int fd)) {
    Socket *socket = entry_of(fd);
    int result;
    if (likely(!socket) || !is_our_process()) return REAL(close)(fd);
    if (thread.is_inside) { /* tiled.h, with one of ours */
        set_entry(fd, NULL);
        return REAL(close)(fd);
    }
    if (socket == HIDDEN) return (int)with_errno(-EBADF);
    enter_registry();
    socket = unlist(fd);
    result = (int)or_errno(REAL(close)(fd));
    let_go(socket);
    return left_with(result);
}

REPLACE(int, fclose, (FILE * file)) {
    int saved_errno = errno, fd = TILED_LOAD(table_end, RELAXED) ? fileno(file) : -1, result;
    Socket *socket;
    errno = saved_errno;
    if (!enter_socket(fd)) return REAL(fclose)(file);
    socket = unlist(fd);
    result = (int)or_errno(REAL(fclose)(file));
    let_go(socket);
    return left_with(result);
}

REPLACE(int, close_range, (unsigned first, unsigned last, int flags)) {
    unsigned end = (unsigned)TILED_LOAD(table_end, RELAXED);
    if (first <= last && !(flags & CLOSE_ON_EXEC_ONLY) && is_our_process())
        for (unsigned fd = first; fd < end && fd <= last; fd++) {
            if (!entry_of((int)fd)) continue;
            if (fd > first && REAL(syscall)(SYS_close_range, first, fd - 1, flags)) return -1;
            if (entry_of((int)fd) != HIDDEN) our_close((int)fd);
            if ((first = fd + 1) > last) return 0;
        }
    return (int)REAL(syscall)(SYS_close_range, first, last, flags);
}

REPLACE(void, closefrom, (int first)) { our_close_range(first < 0 ? 0 : (unsigned)first, ~0u, 0); }

/* `copy` is what the real call returned. It leaves the registry. */
static int list_copy(int fd, int copy) {
    Socket *socket = entry_of(fd);
    int result = (int)or_errno(copy);
    if (copy >= 0 && copy != fd && copy < MAX_FDS) {
        let_go(unlist(copy));
        if (socket && socket != HIDDEN) {
            socket->descriptors++;
            set_entry(copy, socket);
        }
    }
    return left_with(result);
}

/* Whether it has entered the registry, because either descriptor is in the table. */
static int enter_for_copy(int fd, int copy) {
    if (likely(!socket_of(fd) && !socket_of(copy)) || !is_our_process()) return 0;
    enter_registry();
    return 1;
}

REPLACE(int, dup, (int fd)) {
    return enter_for_copy(fd, -1) ? list_copy(fd, REAL(dup)(fd)) : REAL(dup)(fd);
}

static int refuse_hidden(int fd) {
    return (int)with_errno(REFUSE(EBUSY, "descriptor %d is tiled's, and cannot be replaced", fd));
}

REPLACE(int, dup2, (int fd, int copy)) {
    if (entry_of(copy) == HIDDEN && is_our_process()) return refuse_hidden(copy);
    return enter_for_copy(fd, copy) ? list_copy(fd, REAL(dup2)(fd, copy)) : REAL(dup2)(fd, copy);
}

REPLACE(int, dup3, (int fd, int copy, int flags)) {
    if (entry_of(copy) == HIDDEN && is_our_process()) return refuse_hidden(copy);
    return enter_for_copy(fd, copy) ? list_copy(fd, REAL(dup3)(fd, copy, flags))
                                    : REAL(dup3)(fd, copy, flags);
}

static inline int control(int fd, int command, va_list arguments) {
    long argument = va_arg(arguments, long);
    if ((command == F_DUPFD || command == F_DUPFD_CLOEXEC) && enter_for_copy(fd, -1))
        return list_copy(fd, REAL(fcntl)(fd, command, argument));
    return REAL(fcntl)(fd, command, argument);
}

#define REPLACE_FCNTL(name)                                                                        \
    REPLACE(int, name, (int fd, int command, ...)) {                                               \
        va_list arguments;                                                                         \
        int result;                                                                                \
        va_start(arguments, command);                                                              \
        result = control(fd, command, arguments);                                                  \
        va_end(arguments);                                                                         \
        return result;                                                                             \
    }
REPLACE_FCNTL(fcntl)
REPLACE_FCNTL(fcntl64)

/* libuv and others make these few by number. It reads six arguments, as the real one does. */
__attribute__((no_sanitize_address)) REPLACE(long, syscall, (long number, ...)) {
    va_list arguments;
    long a[6];
    va_start(arguments, number);
    for (size_t index = 0; index < COUNT(a); index++) a[index] = va_arg(arguments, long);
    va_end(arguments);
    if (number == SYS_close_range)
        return our_close_range((unsigned)a[0], (unsigned)a[1], (int)a[2]);
    if (number == SYS_close && entry_of((int)a[0])) return our_close((int)a[0]);
    if (number == SYS_dup3) return our_dup3((int)a[0], (int)a[1], (int)a[2]);
    if (number == SYS_sendmmsg)
        return our_sendmmsg((int)a[0], (void *)a[1], (unsigned)a[2], (int)a[3]);
    if (number == SYS_recvmmsg)
        return our_recvmmsg((int)a[0], (void *)a[1], (unsigned)a[2], (int)a[3], (void *)a[4]);
    return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
