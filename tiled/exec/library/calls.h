/* The other functions that the library replaces. Each looks in the table, and most often goes
 * straight on. */

#define CLOSE_ON_EXEC_ONLY 4 /* CLOSE_RANGE_CLOEXEC */

static int done_with(Socket *socket, int result) {
    done(socket);
    return (int)with_errno(result);
}

static int left_with(int result) {
    leave_registry();
    return (int)with_errno(result);
}

/* For what only the kernel can do with a socket. Returns minus an errno if that cannot be. */
static int leave_to_kernel(int fd, const char *reason) {
    Socket *socket = use(fd);
    int result = socket ? hand_back(socket, fd, reason) : 0;
    if (socket) done(socket);
    return result;
}

static inline int is_stand_in(int fd) {
    Socket *socket = use(fd);
    int has_port = socket && socket->port;
    if (socket) done(socket);
    return has_port;
}

/* Making sockets, and naming their ends. */

REPLACE(int, socket, (int family, int type, int protocol)) {
    int fd = REAL(socket)(family, type, protocol);
    if (fd >= 0 && fd < MAX_FDS && (family == AF_INET || family == AF_INET6) &&
        (type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK)) == SOCK_DGRAM &&
        (!protocol || protocol == IPPROTO_UDP) && !thread.is_inside && !sandbox.forbids_asking &&
        is_our_process()) {
        enter_registry();
        let_go(unlist(fd, 0));
        list_socket(fd, family, inode_of(fd));
        leave_registry();
    }
    return fd;
}

REPLACE(int, bind, (int fd, const struct sockaddr *name, socklen_t length)) {
    Socket *socket = use(fd);
    int result;
    if (socket) return done_with(socket, bind_socket(socket, fd, name, length));
    result = REAL(bind)(fd, name, length);
    if (result && errno == EADDRINUSE && sandbox.forbids_asking &&
        (is_whole_name(name, length, AF_INET) || is_whole_name(name, length, AF_INET6)) &&
        was_configured(place_of(name, length).port))
        return (int)with_errno(REFUSE(EPERM,
                                      "socket %d cannot have a configured channel's port: the "
                                      "program's seccomp filter forbids asking the daemon",
                                      fd));
    return result;
}

REPLACE(int, connect, (int fd, const struct sockaddr *name, socklen_t length)) {
    Socket *socket = use(fd);
    if (!socket) return REAL(connect)(fd, name, length);
    return done_with(socket, connect_socket(socket, fd, name, length));
}

REPLACE(int, shutdown, (int fd, int how)) {
    Socket *socket = use(fd);
    int result;
    if (!socket) return REAL(shutdown)(fd, how);
    if (socket->port) return done_with(socket, shut_stand_in(socket, fd, how));
    result = (int)or_errno(REAL(shutdown)(fd, how));
    socket->shared->cannot_send |= how == SHUT_WR || how == SHUT_RDWR; /* it may yet stand in */
    socket->shared->cannot_receive |= how == SHUT_RD || how == SHUT_RDWR;
    if (socket->is_served) settle(socket);
    return done_with(socket, result);
}

REPLACE(int, getsockname, (int fd, struct sockaddr *name, socklen_t *room)) {
    Socket *socket = use(fd);
    const Shared *shared = socket ? socket->shared : NULL;
    if (!socket) return REAL(getsockname)(fd, name, room);
    if (!socket->port) return done_with(socket, (int)or_errno(REAL(getsockname)(fd, name, room)));
    if (!socket->is_served) return done_with(socket, -ENETDOWN);
    return done_with(socket, give_name(&shared->local, shared->options.family, name, room));
}

REPLACE(int, setsockopt, (int fd, int level, int name, const void *value, socklen_t length)) {
    Socket *socket = use(fd);
    if (!socket) return REAL(setsockopt)(fd, level, name, value, length);
    return done_with(socket, set_option(fd, socket, &(Setting){level, name, value, length}));
}

REPLACE(int, getsockopt, (int fd, int level, int name, void *value, socklen_t *length)) {
    Socket *socket;
    if (REAL(getsockopt)(fd, level, name, value, length)) return -1;
    if (level != SOL_SOCKET || name != SO_ERROR || !(socket = use(fd))) return 0;
    note_errors(socket);
    if (is_cut_off(socket)) socket->shared->error = ENETDOWN;
    if (*length && socket->shared->error)
        memcpy(value, &socket->shared->error, MIN(*length, sizeof(int)));
    socket->shared->error = socket->shared->is_settled = 0;
    return done_with(socket, 0);
}

REPLACE(int, ioctl, (int fd, unsigned long request, ...)) {
    va_list arguments;
    void *argument;
    Socket *socket;
    int result = 0;
    va_start(arguments, request);
    argument = va_arg(arguments, void *);
    va_end(arguments);
    if (likely(!socket_of(fd)) || is_wild(argument)) return REAL(ioctl)(fd, request, argument);
    if (request == FIOASYNC && *(int *)argument)
        result = leave_to_kernel(fd, "it is to raise SIGIO");
    if (result) return (int)with_errno(result);
    if ((request == FIONREAD || request == SIOCGSTAMP || request == SIOCGSTAMPNS) &&
        (socket = use(fd))) {
        result = tell_of_datagram(socket, fd, request, argument);
        done(socket);
        if (result != NOT_OURS) return (int)with_errno(result);
    }
    return REAL(ioctl)(fd, request, argument);
}

/* Receiving. */

/* The body of a function that receives. `ours` may give NOT_OURS, and leave it to `real`. */
#define RECEIVE(fd, ours, real)                                                                    \
    do {                                                                                           \
        Socket *listed = socket_of(fd);                                                            \
        ssize_t outcome;                                                                           \
        if (likely(!listed)) return real;                                                          \
        if (enter_kernel(listed, fd)) {                                                            \
            outcome = real;                                                                        \
            leave_kernel(listed);                                                                  \
            return outcome;                                                                        \
        }                                                                                          \
        return likely((outcome = (ours)) != NOT_OURS) ? with_errno(outcome) : real;                \
    } while (0)

static ssize_t receive_into(int fd, void *buffer, size_t length, int flags, void *name,
                            socklen_t *room) {
    struct iovec piece = {buffer, MIN(length, INT_MAX)};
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
    RECEIVE(fd, receive_into(fd, buffer, length, flags, NULL, NULL),
            REAL(recv)(fd, buffer, length, flags));
}

REPLACE(ssize_t, recvfrom,
        (int fd, void *buffer, size_t length, int flags, struct sockaddr *name, socklen_t *room)) {
    RECEIVE(fd, receive_into(fd, buffer, length, flags, name, room),
            REAL(recvfrom)(fd, buffer, length, flags, name, room));
}

static inline ssize_t noting_recvmsg(int fd, struct msghdr *message, int flags) {
    ssize_t result = REAL(recvmsg)(fd, message, flags);
    if (result >= 0) note_received(message);
    return result;
}

REPLACE(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags)) {
    RECEIVE(fd, receive_message(fd, message, flags), noting_recvmsg(fd, message, flags));
}

static inline int noting_recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags,
                                  struct timespec *timeout) {
    int result = REAL(recvmmsg)(fd, messages, count, flags, timeout);
    for (int index = 0; index < result; index++) note_received(&messages[index].msg_hdr);
    return result;
}

REPLACE(int, recvmmsg,
        (int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)) {
    RECEIVE(fd, is_wild(messages) ? NOT_OURS : receive_many(fd, messages, count, flags, timeout),
            noting_recvmmsg(fd, messages, count, flags, timeout));
}

REPLACE(ssize_t, read, (int fd, void *buffer, size_t length)) {
    RECEIVE(fd, length ? receive_into(fd, buffer, length, 0, NULL, NULL) : 0,
            REAL(read)(fd, buffer, length));
}

REPLACE(ssize_t, readv, (int fd, const struct iovec *pieces, int count)) {
    RECEIVE(fd,
            has_bytes(pieces, count) ? receive_bare(fd, pieces, (size_t)count, 0, NULL, NULL)
                                     : NOT_OURS,
            REAL(readv)(fd, pieces, count));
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

/* Returns from the caller if `fd` is a stand-in, unless the real call must refuse it. */
#define SEND(fd, expression)                                                                       \
    do {                                                                                           \
        Socket *listed = socket_of(fd);                                                            \
        ssize_t outcome;                                                                           \
        if (likely(!listed)) break;                                                                \
        if (!TILED_LOAD(listed->port, RELAXED) && !TILED_LOAD(listed->is_stranger, RELAXED))       \
            count_call(listed, fd);                                                                \
        else if (likely((outcome = (expression)) != NOT_OURS))                                     \
            return with_errno(outcome);                                                            \
    } while (0)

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
    SEND(fd, send_from(fd, buffer, size, flags, NULL, 0));
    return REAL(send)(fd, buffer, size, flags);
}

REPLACE(ssize_t, sendto,
        (int fd, const void *buffer, size_t size, int flags, const struct sockaddr *name,
         socklen_t length)) {
    SEND(fd, send_from(fd, buffer, size, flags, name, length));
    return REAL(sendto)(fd, buffer, size, flags, name, length);
}

REPLACE(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags)) {
    ssize_t result;
    SEND(fd, is_sound(message) ? send_message(fd, message, flags) : NOT_OURS);
    if (likely(!TILED_LOAD(listed_count, RELAXED))) return REAL(sendmsg)(fd, message, flags);
    note_sent(message, 1);
    if ((result = REAL(sendmsg)(fd, message, flags)) < 0) note_sent(message, -1);
    return result;
}

REPLACE(int, sendmmsg, (int fd, struct mmsghdr *messages, unsigned count, int flags)) {
    SEND(fd,
         is_wild(messages) ? NOT_OURS : send_many(fd, messages, MIN(count, MOST_VECTORS), flags));
    if (TILED_LOAD(listed_count, RELAXED) && !socket_of(fd) && !is_wild(messages))
        for (unsigned index = 0; index < MIN(count, MOST_VECTORS); index++)
            note_sent(&messages[index].msg_hdr, 1);
    return REAL(sendmmsg)(fd, messages, count, flags);
}

REPLACE(ssize_t, write, (int fd, const void *buffer, size_t size)) {
    SEND(fd, send_from(fd, buffer, size, 0, NULL, 0));
    return REAL(write)(fd, buffer, size);
}

REPLACE(ssize_t, writev, (int fd, const struct iovec *pieces, int count)) {
    SEND(fd,
         has_bytes(pieces, count) ? send_pieces(fd, pieces, (size_t)count, 0, NULL, 0) : NOT_OURS);
    return REAL(writev)(fd, pieces, count);
}

/* What reads or writes round the library. Only a stand-in minds such writing. */

static int allow_splicing(int from, int to) {
    const char *reason = "the program uses sendfile or splice on it";
    return !leave_to_kernel(from, reason) && !(is_stand_in(to) && leave_to_kernel(to, reason));
}

REPLACE(ssize_t, sendfile, (int to, int from, off_t *offset, size_t count)) {
    return allow_splicing(from, to) ? REAL(sendfile)(to, from, offset, count) : with_errno(-EINVAL);
}

REPLACE(ssize_t, sendfile64, (int to, int from, off_t *offset, size_t count)) {
    return our_sendfile(to, from, offset, count);
}

REPLACE(ssize_t, splice,
        (int from, loff_t *at, int to, loff_t *to_at, size_t count, unsigned flags)) {
    return allow_splicing(from, to) ? REAL(splice)(from, at, to, to_at, count, flags)
                                    : with_errno(-EINVAL);
}

REPLACE(FILE *, fdopen, (int fd, const char *mode)) {
    int result = 0;
    if (socket_of(fd) && (is_stand_in(fd) || strpbrk(mode, "r+")))
        result = leave_to_kernel(fd, "the program uses stdio on it");
    return with_errno(result) ? NULL : REAL(fdopen)(fd, mode);
}

/* Closing and duplicating. */

REPLACE(int, close, (int fd)) {
    Socket *socket = entry_of(fd);
    int result;
    if (likely(!socket) || sandbox.forbids_rings || !is_our_process()) return REAL(close)(fd);
    if (thread.is_inside) return REAL(close)(fd);
    if (socket == HIDDEN) return (int)with_errno(-EBADF);
    enter_registry();
    socket = unlist(fd, 1);
    result = (int)or_errno(REAL(close)(fd));
    let_go(socket);
    return left_with(result);
}

REPLACE(int, fclose, (FILE * file)) {
    int saved_errno = errno, fd = TILED_LOAD(listed_count, RELAXED) ? fileno(file) : -1, result;
    Socket *socket;
    errno = saved_errno;
    if (!socket_of(fd) || sandbox.forbids_rings || !is_our_process()) return REAL(fclose)(file);
    enter_registry();
    socket = unlist(fd, 1);
    result = (int)or_errno(REAL(fclose)(file));
    let_go(socket);
    return left_with(result);
}

static int close_many(unsigned first, unsigned last, int flags) {
    unsigned end = (unsigned)TILED_LOAD(table_end, RELAXED);
    if (first <= last && !(flags & CLOSE_ON_EXEC_ONLY) && !sandbox.forbids_rings &&
        is_our_process())
        for (unsigned fd = first; fd < end && fd <= last; fd++) {
            if (!entry_of((int)fd)) continue;
            if (fd > first && REAL(syscall)(SYS_close_range, first, fd - 1, flags)) return -1;
            if (entry_of((int)fd) != HIDDEN) our_close((int)fd);
            if ((first = fd + 1) > last) return 0;
        }
    return (int)REAL(syscall)(SYS_close_range, first, last, flags);
}

REPLACE(int, close_range, (unsigned first, unsigned last, int flags)) {
    int result;
    is_closing_many = 1;
    result = close_many(first, last, flags);
    is_closing_many = 0;
    if (must_tell) {
        begin();
        tell_if_due();
        end();
    }
    return result;
}

REPLACE(void, closefrom, (int first)) { our_close_range(first < 0 ? 0 : (unsigned)first, ~0u, 0); }

/* `copy` is what the real call returned. It leaves the registry. */
static int note_copy(int fd, int copy) {
    Socket *socket = entry_of(fd);
    int result = (int)or_errno(copy);
    if (copy >= 0 && copy != fd && copy < MAX_FDS) {
        let_go(unlist(copy, 0));
        if (is_socket(socket)) list_copy(socket, copy);
    }
    leave_registry();
    if (copy == STDIN_FILENO && !is_stand_in(copy))
        leave_to_kernel(copy, "it is the program's standard input");
    else if (copy >= 0 && copy <= STDERR_FILENO && is_stand_in(copy) && !is_stand_in(STDERR_FILENO))
        (void)REFUSE(0, "socket %d is on a configured channel, where stdio cannot use it", copy);
    return (int)with_errno(result);
}

/* Whether it has entered the registry, because either descriptor is in the table. */
static int enter_for_copy(int fd, int copy) {
    if (likely(!socket_of(fd) && !entry_of(copy)) || thread.is_inside || sandbox.forbids_rings ||
        !is_our_process())
        return 0;
    enter_registry();
    return 1;
}

REPLACE(int, dup, (int fd)) {
    return enter_for_copy(fd, -1) ? note_copy(fd, REAL(dup)(fd)) : REAL(dup)(fd);
}

static int is_in_the_way(int fd) {
    return entry_of(fd) == HIDDEN && !sandbox.forbids_rings && is_our_process() &&
           with_errno(REFUSE(EBUSY, "descriptor %d is tiled's, and cannot be replaced", fd));
}

REPLACE(int, dup2, (int fd, int copy)) {
    if (is_in_the_way(copy)) return -1;
    return enter_for_copy(fd, copy) ? note_copy(fd, REAL(dup2)(fd, copy)) : REAL(dup2)(fd, copy);
}

REPLACE(int, dup3, (int fd, int copy, int flags)) {
    if (is_in_the_way(copy)) return -1;
    return enter_for_copy(fd, copy) ? note_copy(fd, REAL(dup3)(fd, copy, flags))
                                    : REAL(dup3)(fd, copy, flags);
}

static inline int control(int fd, int command, va_list arguments) {
    long argument = va_arg(arguments, long);
    if ((command == F_DUPFD || command == F_DUPFD_CLOEXEC) && enter_for_copy(fd, -1))
        return note_copy(fd, REAL(fcntl)(fd, command, argument));
    if (command == F_SETFL && argument & O_ASYNC &&
        with_errno(leave_to_kernel(fd, "it is to raise SIGIO")))
        return -1;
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

/* These two read all the arguments that there may be, as the real ones do. */

__attribute__((no_sanitize_address)) REPLACE(int, prctl, (int option, ...)) {
    va_list arguments;
    long a[4];
    va_start(arguments, option);
    for (int index = 0; index < 4; index++) a[index] = va_arg(arguments, long);
    va_end(arguments);
    if (option == PR_SET_SECCOMP && a[0] == SECCOMP_MODE_STRICT) note_seccomp(1, 0, NULL);
    if (option == PR_SET_SECCOMP && a[0] == SECCOMP_MODE_FILTER) note_seccomp(0, 0, (void *)a[1]);
    return REAL(prctl)(option, a[0], a[1], a[2], a[3]);
}

/* libuv, libseccomp and others make these few by number. */
__attribute__((no_sanitize_address)) REPLACE(long, syscall, (long number, ...)) {
    va_list arguments;
    long a[6];
    va_start(arguments, number);
    for (int index = 0; index < 6; index++) a[index] = va_arg(arguments, long);
    va_end(arguments);
    switch (number) {
    case SYS_close:
        if (entry_of((int)a[0])) return our_close((int)a[0]);
        break;
    case SYS_close_range:
        return our_close_range((unsigned)a[0], (unsigned)a[1], (int)a[2]);
    case SYS_dup3:
        return our_dup3((int)a[0], (int)a[1], (int)a[2]);
    case SYS_sendmmsg:
        return our_sendmmsg((int)a[0], (void *)a[1], (unsigned)a[2], (int)a[3]);
    case SYS_recvmmsg:
        return our_recvmmsg((int)a[0], (void *)a[1], (unsigned)a[2], (int)a[3], (void *)a[4]);
    case SYS_epoll_ctl:
        return our_epoll_ctl((int)a[0], (int)a[1], (int)a[2], (void *)a[3]);
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
        return our_epoll_wait((int)a[0], (void *)a[1], (int)a[2], (int)a[3]);
#endif
    case SYS_epoll_pwait:
        return our_epoll_pwait((int)a[0], (void *)a[1], (int)a[2], (int)a[3], (void *)a[4]);
    case SYS_epoll_pwait2:
        return our_epoll_pwait2((int)a[0], (void *)a[1], (int)a[2], (void *)a[3], (void *)a[4]);
    case SYS_seccomp:
        if (a[0] == SECCOMP_SET_MODE_STRICT || a[0] == SECCOMP_SET_MODE_FILTER)
            note_seccomp(a[0] == SECCOMP_SET_MODE_STRICT, a[1], (void *)a[2]);
    }
    return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
