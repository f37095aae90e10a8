/* A handler may use a socket, or jump away, so none runs while its thread holds one of our locks.
 */

typedef void (*Handler)(int, siginfo_t *, void *);

static __thread __attribute__((tls_model("initial-exec"))) struct {
    volatile int is_inside;     /* then the calls that we replace go straight to the real ones */
    volatile uint64_t deferred; /* a bit for each signal */
    volatile unsigned signals, interruptions; /* handled; and those of them with no SA_RESTART */
    int cancel_state, saved_errno;
} thread;

static Handler handlers[NSIG];
static int handler_flags[NSIG];
static siginfo_t
    held_signals[NSIG]; /* under a seccomp filter, which may forbid sending them again */

static inline void begin(void) {
    thread.is_inside = 1;
    thread.saved_errno = errno;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &thread.cancel_state);
}

static void run_handler(int number, siginfo_t *info, void *context) {
    thread.signals++;
    thread.interruptions += !(TILED_LOAD(handler_flags[number], RELAXED) & SA_RESTART);
    TILED_LOAD(handlers[number], ACQUIRE)(number, info, context);
}

COLD static void admit_deferred(void) {
    static ucontext_t no_context;
    uint64_t deferred = __atomic_exchange_n(&thread.deferred, 0, __ATOMIC_RELAXED);
    sigset_t set;
    sigemptyset(&set);
    for (; deferred; deferred &= deferred - 1) {
        int number = __builtin_ctzll(deferred) + 1;
        if (__atomic_exchange_n(&held_signals[number].si_signo, 0, __ATOMIC_RELAXED)) {
            siginfo_t info = held_signals[number];
            info.si_signo = number;
            run_handler(number, &info, &no_context);
        } else {
            sigaddset(&set, number);
        }
    }
    if (!sigisemptyset(&set)) pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

static inline void end(void) {
    pthread_setcancelstate(thread.cancel_state, NULL);
    errno = thread.saved_errno;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    thread.is_inside = 0;
    if (unlikely(thread.deferred)) admit_deferred();
}

/* Inside the library it sends the signal to this thread again, and blocks it until `end`. */
static void on_signal(int number, siginfo_t *info, void *context) {
    int saved_errno;
    sigset_t set;
    if (!thread.is_inside) {
        run_handler(number, info, context);
        return;
    }
    __atomic_fetch_or(&thread.deferred, (uint64_t)1 << (number - 1), __ATOMIC_RELAXED);
    if (sandbox.is_filtered) {
        held_signals[number] = *info;
        return;
    }
    saved_errno = errno;
    sigemptyset(&set);
    sigaddset(&set, number);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    sigaddset(&((ucontext_t *)context)->uc_sigmask, number);
    if (TILED_LOAD(handler_flags[number], RELAXED) & SA_RESETHAND) {
        struct sigaction action;
        REAL(sigaction)(number, NULL, &action);
        action.sa_sigaction = on_signal;
        REAL(sigaction)(number, &action, NULL);
    }
    REAL(syscall)(SYS_rt_tgsigqueueinfo, getpid(), REAL(syscall)(SYS_gettid), number, info);
    errno = saved_errno;
}

static int can_wait(int number) {
    return number > 0 && number < NSIG && number != SIGSEGV && number != SIGBUS &&
           number != SIGFPE && number != SIGILL && number != SIGTRAP && number != SIGSYS &&
           number != SIGABRT;
}

/* After EINTR from a handler that was set round the library: whether each such has SA_RESTART. */
COLD static int do_others_restart(void) {
    struct sigaction action;
    for (int number = 1; number < NSIG && !sandbox.is_filtered; number++)
        if (can_wait(number) && !REAL(sigaction)(number, NULL, &action) &&
            action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN &&
            action.sa_sigaction != on_signal && !(action.sa_flags & SA_RESTART))
            return 0;
    return 1;
}

REPLACE(int, sigaction, (int number, const struct sigaction *action, struct sigaction *old)) {
    struct sigaction wrapped;
    Handler before;
    int flags_before, result;
    if (!can_wait(number)) return REAL(sigaction)(number, action, old);
    before = TILED_LOAD(handlers[number], RELAXED);
    flags_before = TILED_LOAD(handler_flags[number], RELAXED);
    if (action && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
        action->sa_sigaction != on_signal) {
        TILED_STORE(handler_flags[number], action->sa_flags, RELAXED);
        TILED_STORE(handlers[number], action->sa_sigaction, RELEASE);
        wrapped = *action;
        wrapped.sa_sigaction = on_signal;
        wrapped.sa_flags |= SA_SIGINFO;
        action = &wrapped;
    }
    result = REAL(sigaction)(number, action, old);
    if (!result && old && old->sa_sigaction == on_signal) {
        old->sa_sigaction = before;
        old->sa_flags &= flags_before | ~SA_SIGINFO;
    }
    return result;
}

/* The real one knows what siginterrupt has asked for, so it sets the action and we wrap that. */
REPLACE(sighandler_t, signal, (int number, sighandler_t handler)) {
    struct sigaction before, after;
    if (our_sigaction(number, NULL, &before) || REAL(signal)(number, handler) == SIG_ERR)
        return SIG_ERR;
    if (!REAL(sigaction)(number, NULL, &after)) our_sigaction(number, &after, NULL);
    return before.sa_handler;
}
