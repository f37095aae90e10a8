/* The process's start, its forks and its end. */

static int number_in(const char *variable, int otherwise) {
    const char *text = getenv(variable);
    return text && *text ? atoi(text) : otherwise;
}

static void before_fork(void) {
    enter_registry();
    for (int fd = 0; fd < table_end; fd++)
        if (entry_of(fd) && entry_of(fd) != HIDDEN) entry_of(fd)->was_forked = 1;
    for (int index = 0; index < attachment_count; index++) {
        Attachment *attachment = attachments[index];
        int *locker = attachment->locker;
        pthread_mutex_lock(&attachment->lock);
        if (!attachment->shared || attachment->is_forked) continue;
        attachment->is_forked = 1;
        if (!socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, locker)) {
            locker[0] = hide(locker[0]);
            locker[1] = hide(locker[1]);
        }
    }
}

static void after_fork(void) {
    for (int index = 0; index < attachment_count; index++)
        pthread_mutex_unlock(&attachments[index]->lock);
    leave_registry();
}

/* The child needs a watcher of its own, since its parent may end. */
static void after_fork_in_child(void) {
    own_pid = getpid();
    close_hidden(&poller);
    for (int index = 0; index < attachment_count; index++) {
        if (!attachments[index]->shared) continue;
        if (poller < 0 && start_watcher())
            say("process %d cannot start a thread, so its sockets may miss wake-ups", own_pid);
        watch_view(attachments[index], EPOLL_CTL_ADD);
    }
    after_fork();
}

__attribute__((constructor)) static void start(void) {
    const char *run_dir = getenv("TILED_RUN_DIR");
    find_real();
    own_pid = getpid();
    settings.is_verbose = number_in("TILED_EXEC_VERBOSE", 0);
    settings.is_configured_only = number_in("TILED_EXEC_CONFIGURED_ONLY", 0);
    settings.depth = number_in("TILED_EXEC_DEPTH", 512);
    settings.max_datagram = number_in("TILED_EXEC_MAX_DATAGRAM", LONGEST_IPV4);
    settings.spin_ns = 1000 * (int64_t)number_in("TILED_EXEC_SPIN_US", 0);
    snprintf(settings.run_dir, sizeof settings.run_dir, "%s", run_dir ? run_dir : "");
    snprintf(settings.program, sizeof settings.program, "%s", program_invocation_short_name);
    for (char *letter = settings.program; *letter; letter++)
        if (*letter < ' ' || *letter > '~') *letter = '?';
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

__attribute__((destructor)) static void finish(void) {
    if (thread.is_inside || !is_our_process() || !TILED_LOAD(attachment_count, ACQUIRE)) return;
    enter_registry();
    for (int index = 0; index < attachment_count; index++)
        if (attachments[index]->shared) await_sends(attachments[index]);
    leave_registry();
}
