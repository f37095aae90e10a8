/* The C library's own functions, and how ours take their names. */

#define likely(fact) __builtin_expect(!!(fact), 1)
#define unlikely(fact) __builtin_expect(!!(fact), 0)
#define COLD __attribute__((cold, noinline))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* Under another name in C, since the headers' own declarations differ between versions. */
#define REPLACE(type, name, parameters)                                                            \
    __attribute__((visibility("default"))) type our_##name parameters __asm__(#name);              \
    type our_##name parameters

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef SYS_epoll_pwait2
#define SYS_epoll_pwait2 441
#endif

extern void __chk_fail(void) __attribute__((noreturn));

/* clang-format off */
#define EACH_REAL(X)                                                                               \
    X(socket) X(bind) X(connect) X(shutdown) X(getsockname) X(getpeername) X(setsockopt)           \
    X(getsockopt) X(recv) X(recvfrom) X(recvmsg) X(recvmmsg) X(read) X(readv) X(send) X(sendto)    \
    X(sendmsg) X(sendmmsg) X(write) X(writev) X(sendfile) X(splice) X(fdopen) X(close) X(fclose)   \
    X(dup) X(dup2) X(dup3) X(fcntl) X(ioctl) X(syscall) X(prctl) X(sigaction) X(signal) X(poll)    \
    X(ppoll) X(select) X(pselect) X(epoll_ctl) X(epoll_wait) X(epoll_pwait) X(execve) X(execvpe)   \
    X(fexecve) X(posix_spawn) X(posix_spawnp) X(posix_spawn_file_actions_adddup2) X(system) X(popen)
/* clang-format on */

#define DECLARE(name) static __typeof__(name) *real_##name;
EACH_REAL(DECLARE)

/* Another library's constructor may call us before ours has run. */
COLD static void find_real(void) {
#define FIND(name) *(void **)&real_##name = dlsym(RTLD_NEXT, #name);
    EACH_REAL(FIND)
}

#define REAL(name) (likely(real_##name) ? real_##name : (find_real(), real_##name))

/* What a seccomp filter of the program's leaves the library. See seccomp.h. */
static struct {
    int is_filtered, forbids_asking, forbids_rings, forbids_writing;
} sandbox;

/* Our functions return minus an errno, as the kernel's do. */
static inline ssize_t with_errno(ssize_t result) {
    if (likely(result >= 0)) return result;
    errno = (int)-result;
    return -1;
}

static inline ssize_t or_errno(ssize_t result) { return result < 0 ? -errno : result; }

/* The pointers that are known to fault with no system call to try them. */
static inline int is_wild(const void *pointer) {
    return (uintptr_t)pointer < 4096 || (intptr_t)pointer < 0;
}
