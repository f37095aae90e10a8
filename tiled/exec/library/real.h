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

#define EACH_REAL(X)                                                                               \
    X(socket)                                                                                      \
    X(bind)                                                                                        \
    X(connect)                                                                                     \
    X(shutdown)                                                                                    \
    X(getsockname) X(getpeername) X(setsockopt) X(getsockopt) X(recv) X(recvfrom) X(recvmsg)       \
        X(recvmmsg) X(read) X(readv) X(send) X(sendto) X(sendmsg) X(sendmmsg) X(write) X(writev)   \
            X(sendfile) X(splice) X(close) X(fclose) X(dup) X(dup2) X(dup3) X(fcntl) X(ioctl)      \
                X(syscall) X(sigaction) X(signal)

#define DECLARE(name) static __typeof__(name) *real_##name;
EACH_REAL(DECLARE)

/* Another library's constructor may call us before ours has run. */
COLD static void find_real(void) {
#define FIND(name) *(void **)&real_##name = dlsym(RTLD_NEXT, #name);
    EACH_REAL(FIND)
}

#define REAL(name) (likely(real_##name) ? real_##name : (find_real(), real_##name))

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
