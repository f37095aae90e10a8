/* Sockets that go to another process, and those that come from one.
 *
 * The other process may not have the library, so it counts as a stranger, and the daemon steers
 * nothing, until it has used the socket through the library. The caller holds no lock.
 */

#define MOST_VARIABLES 16

static char *variables[MOST_VARIABLES + 1]; /* those that `tiled exec` set */
static int spawns_stand_ins;

static ino_t inode_of(int fd) {
    struct stat facts;
    return !fstat(fd, &facts) && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

static Socket *socket_with(ino_t inode) {
    EACH_SOCKET(each) {
        if (inode && each->inode == inode) return each;
    }
    return NULL;
}

/* Lists a descriptor from another process, if it is a UDP socket. The caller holds `registry`. */
static void meet(int fd) {
    ino_t inode = fd < MAX_FDS ? inode_of(fd) : 0;
    Socket *socket;
    uint16_t port;
    int family;
    if (!inode || get_int(fd, SOL_SOCKET, SO_PROTOCOL) != IPPROTO_UDP) return;
    family = get_int(fd, SOL_SOCKET, SO_DOMAIN);
    if ((family != AF_INET && family != AF_INET6) || get_int(fd, SOL_SOCKET, SO_TYPE) != SOCK_DGRAM)
        return;
    if (!(port = port_stood_in_for(fd)) && fd == STDIN_FILENO) return; /* stdio may read it */
    let_go(unlist(fd, 0));
    if ((socket = socket_with(inode)))
        list_copy(socket, fd);
    else if (!(socket = list_socket(fd, family, inode)))
        return;
    pthread_mutex_lock(&socket->lock);
    socket->is_shared = 1;
    TILED_STORE(socket->port, port, RELAXED);
    TILED_STORE(socket->is_stranger, 1, RELAXED);
    pthread_mutex_unlock(&socket->lock);
}

/* The caller holds the socket's lock. */
static void note_shared(Socket *socket, int fd) {
    socket->is_shared = 1;
    if (sandbox.forbids_asking) return;
    if (socket->is_stranger) adopt(socket, fd); /* or two processes would answer for one stranger */
    if (!socket->port && !socket->is_served && !end_of(fd, 0).port)
        TILED_STORE(socket->is_stranger, 1, RELAXED); /* the other may make it a stand-in */
}

/* `change` is 1 before it goes, and -1 if it did not. Returns whether it is a stand-in. */
static int count_stranger(Socket *socket, int fd, int change) {
    int is_stand_in;
    begin();
    lock(socket);
    if (!socket->is_shared) lock_record(socket);
    note_shared(socket, fd);
    if (socket->is_served && !socket->port) {
        int was_steered = !why_held_back(socket);
        socket->shared->strangers += change;
        if (was_steered != !why_held_back(socket)) show(socket, fd, TO_UPDATE);
    }
    is_stand_in = socket->port != 0;
    done(socket);
    return is_stand_in;
}

typedef void (*Visit)(int fd, int *note);

static void each_passed(const struct msghdr *message, Visit visit, int *note) {
    const char *at = message->msg_control, *end = at + message->msg_controllen;
    struct cmsghdr header;
    if (is_wild(at) || message->msg_controllen > INT_MAX) return;
    for (; at + sizeof header <= end; at += CMSG_ALIGN(header.cmsg_len)) {
        memcpy(&header, at, sizeof header);
        if (header.cmsg_len < sizeof header || header.cmsg_len > (size_t)(end - at)) return;
        if (header.cmsg_level != SOL_SOCKET || header.cmsg_type != SCM_RIGHTS) continue;
        for (size_t within = CMSG_LEN(0); within + sizeof(int) <= header.cmsg_len;
             within += sizeof(int)) {
            int fd;
            memcpy(&fd, at + within, sizeof fd);
            visit(fd, note);
        }
    }
}

static void visit_sent(int fd, int *change) {
    Socket *socket = socket_of(fd);
    if (socket) count_stranger(socket, fd, *change);
}

static void visit_received(int fd, int *unused) {
    (void)unused;
    if (sandbox.forbids_asking) return;
    enter_registry();
    if (is_our_process()) meet(fd);
    leave_registry();
}

static inline void note_sent(const struct msghdr *message, int change) {
    if (!is_wild(message) && unlikely(message->msg_controllen) && !thread.is_inside)
        each_passed(message, visit_sent, &change);
}

static inline void note_received(const struct msghdr *message) {
    if (unlikely(message->msg_controllen) && !thread.is_inside)
        each_passed(message, visit_received, NULL);
}

/* It allocates nothing, and believes no table, so that the child of vfork can call it. */
static void each_descriptor(Visit visit, int *note) {
    _Alignas(struct dirent64) char entries[2048];
    int folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int end = TILED_LOAD(table_end, RELAXED);
    long length;
    for (int fd = 0; folder < 0 && (fd < FD_SETSIZE || fd < end); fd++) visit(fd, note);
    if (folder < 0) return;
    while ((length = REAL(syscall)(SYS_getdents64, folder, entries, sizeof entries)) > 0)
        for (char *at = entries; at < entries + length;) {
            const struct dirent64 *entry = (const struct dirent64 *)(void *)at;
            if (*entry->d_name != '.') visit(atoi(entry->d_name), note);
            at += entry->d_reclen;
        }
    REAL(close)(folder);
}

typedef struct {
    int change, has_stand_ins;
} Leaving;

static void visit_kept(int fd, int *note) {
    Leaving *leaving = (Leaving *)note;
    Socket *socket;
    if (REAL(fcntl)(fd, F_GETFD)) return;
    enter_registry();
    socket = socket_with(inode_of(fd));
    leave_registry();
    if (socket) leaving->has_stand_ins |= count_stranger(socket, fd, leaving->change);
}

/* For the sockets that outlast an exec. Returns whether any is a stand-in. */
static int count_heirs(int change) {
    Leaving leaving = {change, 0};
    int saved_errno = errno;
    if (TILED_LOAD(listed_count, RELAXED) && !thread.is_inside && !sandbox.forbids_asking)
        each_descriptor(visit_kept, &leaving.change);
    errno = saved_errno;
    return leaving.has_stand_ins;
}

static size_t count_words(char *const *words) {
    size_t count = 0;
    while (words && words[count]) count++;
    return count;
}

static int has_name_of(const char *variable, const char *other) {
    return !strncmp(variable, other, strcspn(other, "=") + 1);
}

/* A stand-in is of no use without the library, so a program that inherits one gets the library even
 * if its parent has cleared the environment. `room` is for MOST_VARIABLES + 2 more than `given`. */
static char *const *environment_for(char *const *given, char **room, int has_stand_ins) {
    char **end = room;
    if (!has_stand_ins && !sandbox.forbids_asking) return given;
    if (sandbox.forbids_asking) *end++ = (char *)"TILED_EXEC_FILTERED=1";
    for (size_t index = 0; given && given[index]; index++) *end++ = given[index];
    for (char **ours = variables; has_stand_ins && *ours; ours++) {
        char **same = room;
        while (same < end && !has_name_of(*same, *ours)) same++;
        if (same == end) *end++ = *ours;
    }
    *end = NULL;
    return room;
}

/* The body of a function that starts a program. `call` uses `environment`. */
#define START(given, may_start, call, has_failed)                                                  \
    char *room[count_words(given) + MOST_VARIABLES + 2];                                           \
    int counts = (may_start), has_stand_ins = counts && count_heirs(1);                            \
    char *const *environment = environment_for(given, room, has_stand_ins);                        \
    int result = (call);                                                                           \
    if (counts && (has_failed)) count_heirs(-1);                                                   \
    return result

/* A search of PATH tries many that are not there. */
static int may_exist(const char *path) {
    return TILED_LOAD(listed_count, RELAXED) && !sandbox.forbids_asking && !access(path, F_OK);
}

REPLACE(int, execve, (const char *path, char *const *words, char *const *given)) {
    START(given, may_exist(path), REAL(execve)(path, words, environment), 1);
}

REPLACE(int, execvpe, (const char *file, char *const *words, char *const *given)) {
    START(given, 1, REAL(execvpe)(file, words, environment), 1);
}

REPLACE(int, fexecve, (int fd, char *const *words, char *const *given)) {
    START(given, 1, REAL(fexecve)(fd, words, environment), 1);
}

REPLACE(int, execveat,
        (int folder, const char *path, char *const *words, char *const *given, int flags)) {
    START(given, 1, (int)REAL(syscall)(SYS_execveat, folder, path, words, environment, flags), 1);
}

REPLACE(int, execv, (const char *path, char *const *words)) {
    return our_execve(path, words, environ);
}

REPLACE(int, execvp, (const char *file, char *const *words)) {
    return our_execvpe(file, words, environ);
}

#define REPLACE_EXECL(name, target, given)                                                         \
    REPLACE(int, name, (const char *path, const char *first, ...)) {                               \
        va_list arguments;                                                                         \
        size_t count = 1;                                                                          \
        va_start(arguments, first);                                                                \
        while (first && va_arg(arguments, char *)) count++;                                        \
        va_end(arguments);                                                                         \
        char *words[count + 1], *const *environment;                                               \
        words[0] = (char *)first;                                                                  \
        va_start(arguments, first);                                                                \
        for (size_t index = 1; first && index <= count; index++)                                   \
            words[index] = va_arg(arguments, char *);                                              \
        environment = (given);                                                                     \
        va_end(arguments);                                                                         \
        return target(path, words, environment);                                                   \
    }
REPLACE_EXECL(execl, our_execve, environ)
REPLACE_EXECL(execlp, our_execvpe, environ)
REPLACE_EXECL(execle, our_execve, va_arg(arguments, char **))

#define REPLACE_SPAWN(name)                                                                        \
    REPLACE(int, name,                                                                             \
            (pid_t * pid, const char *path, const posix_spawn_file_actions_t *actions,             \
             const posix_spawnattr_t *attributes, char *const *words, char *const *given)) {       \
        START(given, 1,                                                                            \
              REAL(name)(pid, path, actions, attributes, words,                                    \
                         actions && TILED_LOAD(spawns_stand_ins, RELAXED)                          \
                             ? environment_for(given, room, 1)                                     \
                             : environment),                                                       \
              result);                                                                             \
    }
REPLACE_SPAWN(posix_spawn)
REPLACE_SPAWN(posix_spawnp)

REPLACE(int, posix_spawn_file_actions_adddup2,
        (posix_spawn_file_actions_t * actions, int fd, int copy)) {
    Socket *socket = socket_of(fd);
    if (socket && count_stranger(socket, fd, 1)) TILED_STORE(spawns_stand_ins, 1, RELAXED);
    return REAL(posix_spawn_file_actions_adddup2)(actions, fd, copy);
}

REPLACE(int, system, (const char *command)) {
    count_heirs(1);
    return REAL(system)(command);
}

REPLACE(FILE *, popen, (const char *command, const char *mode)) {
    count_heirs(1);
    return REAL(popen)(command, mode);
}
