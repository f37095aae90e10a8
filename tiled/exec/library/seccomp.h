/* A program that installs a seccomp filter has not reckoned with our system calls. Its own sockets
 * go back to the kernel first. Stand-ins cannot, so the filter is run here on the calls that they
 * need. */

#if defined(__x86_64__)
#define OWN_ARCH AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define OWN_ARCH AUDIT_ARCH_AARCH64
#else
#define OWN_ARCH 0
#endif
#define ANY_FD 1000

typedef struct {
    int number;
    uint32_t arguments[4];
} Call;

static const Call FOR_SAYING[] = {{SYS_write, {STDERR_FILENO}}};
static const Call FOR_RINGS[] = {
    {SYS_read, {ANY_FD}},
    {SYS_write, {ANY_FD}},
    {SYS_recvfrom, {ANY_FD}},
    {SYS_sendto, {ANY_FD}},
    {SYS_ppoll, {0}},
    {SYS_close, {ANY_FD}},
    {SYS_getpid, {0}},
    {SYS_munmap, {0}},
    {SYS_fcntl, {ANY_FD, F_GETFL}},
    {SYS_getsockopt, {ANY_FD, SOL_SOCKET, SO_RCVTIMEO}},
};
static const Call FOR_ASKING[] = {
    {SYS_socket, {AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK}},
    {SYS_socket, {AF_INET, SOCK_DGRAM | SOCK_CLOEXEC}},
    {SYS_socket, {AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC}},
    {SYS_socket, {AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC}},
    {SYS_setsockopt, {ANY_FD, SOL_SOCKET, SO_ATTACH_FILTER}},
    {SYS_setsockopt, {ANY_FD, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT}},
    {SYS_getsockopt, {ANY_FD, SOL_SOCKET, SO_PEERCRED}},
    {SYS_fcntl, {ANY_FD, F_DUPFD_CLOEXEC}},
    {SYS_mmap, {0, 0, PROT_READ | PROT_WRITE, MAP_SHARED}},
    {SYS_bind, {ANY_FD}},
    {SYS_connect, {ANY_FD}},
    {SYS_shutdown, {ANY_FD}},
    {SYS_sendmsg, {ANY_FD}},
    {SYS_recvmsg, {ANY_FD}},
    {SYS_getsockname, {ANY_FD}},
    {SYS_getpeername, {ANY_FD}},
    {SYS_pread64, {ANY_FD}},
    {SYS_ftruncate, {ANY_FD}},
    {SYS_newfstatat, {ANY_FD}},
    {SYS_fstat, {ANY_FD}},
    {SYS_getdents64, {ANY_FD}},
    {SYS_openat, {0}},
    {SYS_prlimit64, {0}},
    {SYS_memfd_create, {0}},
    {SYS_eventfd2, {0}},
    {SYS_epoll_create1, {0}},
    {SYS_epoll_ctl, {ANY_FD}},
    {SYS_geteuid, {0}},
    {SYS_clock_nanosleep, {0}},
    {SYS_ioctl, {ANY_FD, SIOCGIFINDEX}},
#ifdef SYS_poll
    {SYS_poll, {0}},
    {SYS_access, {0}},
#endif
};

/* An instruction that is not known here counts as a refusal. */
static int allows(const struct sock_fprog *program, const Call *call) {
    const uint32_t *given = call->arguments;
    struct seccomp_data data = {
        call->number, OWN_ARCH, 0, {given[0], given[1], given[2], given[3]}};
    uint32_t value = 0;
    for (unsigned at = 0; at < program->len; at++) {
        const struct sock_filter *step = &program->filter[at];
        uint32_t action = step->k & SECCOMP_RET_ACTION_FULL;
        switch (step->code) {
        case BPF_LD | BPF_W | BPF_ABS:
            if (step->k > sizeof data - sizeof value) return 0;
            memcpy(&value, (const char *)&data + step->k, sizeof value);
            break;
        case BPF_ALU | BPF_AND | BPF_K:
            value &= step->k;
            break;
        case BPF_JMP | BPF_JA:
            at += MIN(step->k, program->len);
            break;
        case BPF_JMP | BPF_JEQ | BPF_K:
            at += value == step->k ? step->jt : step->jf;
            break;
        case BPF_JMP | BPF_JGT | BPF_K:
            at += value > step->k ? step->jt : step->jf;
            break;
        case BPF_JMP | BPF_JGE | BPF_K:
            at += value >= step->k ? step->jt : step->jf;
            break;
        case BPF_JMP | BPF_JSET | BPF_K:
            at += value & step->k ? step->jt : step->jf;
            break;
        case BPF_RET | BPF_K:
            return action == SECCOMP_RET_ALLOW || action == SECCOMP_RET_LOG;
        default:
            return 0;
        }
    }
    return 0;
}

static int allows_all(const struct sock_fprog *program, const Call *calls, size_t count) {
    while (program && count && allows(program, &calls[count - 1])) count--;
    return !count;
}

/* The library forgets it. The daemon counts what its ring still holds. The caller holds `registry`.
 */
static void abandon(Socket *socket, const char *reason) {
    int fd;
    lock(socket);
    if ((fd = descriptor_of(socket)) >= 0) hand_back(socket, fd, reason);
    for (Watch *each = socket->watches; each && !socket->is_shared; each = each->next)
        control_bell(each, EPOLL_CTL_DEL);
    unlock(socket);
    for (fd = 0; fd < table_end; fd++)
        if (entry_of(fd) == socket) let_go(unlist(fd, 0));
}

/* `program` is NULL for the strict mode. */
static void before_filter(const struct sock_fprog *program) {
    int has_rings = allows_all(program, FOR_RINGS, COUNT(FOR_RINGS));
    if (thread.is_inside) return;
    enter_registry();
    if (!sandbox.forbids_rings && is_our_process()) {
        EACH_SOCKET(each) {
            if (each->descriptors && !each->port)
                abandon(each, "the program has installed a seccomp filter");
            else if (each->descriptors && !has_rings)
                say("port %u stops working: the program's seccomp filter forbids system calls that "
                    "a socket on a configured channel needs",
                    each->port);
        }
        sandbox.is_filtered = 1;
        sandbox.forbids_writing |= !allows_all(program, FOR_SAYING, COUNT(FOR_SAYING));
        sandbox.forbids_rings |= !has_rings;
        sandbox.forbids_asking |= !has_rings || !allows_all(program, FOR_ASKING, COUNT(FOR_ASKING));
    }
    leave_registry();
}

/* Libraries probe for seccomp with calls that must fail, and those change nothing. */
static void note_seccomp(long is_strict, long flags, const struct sock_fprog *program) {
    if (is_strict ? !flags && !program : !is_wild(program) && !is_wild(program->filter))
        before_filter(program);
}
