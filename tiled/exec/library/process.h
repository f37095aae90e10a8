/* The process's start, its forks and its end. */

static int number_in(const char *variable, int otherwise) {
    const char *text = getenv(variable);
    return text && *text ? atoi(text) : otherwise;
}

static void copy_variable(char *into, size_t room, const char *variable) {
    snprintf(into, room, "%s", getenv(variable) ? getenv(variable) : "");
}

static void before_fork(void) {
    enter_registry();
    EACH_SOCKET(socket) {
        lock(socket);
        if (socket->descriptors) note_shared(socket, descriptor_of(socket));
        unlock_record(socket);
    }
}

static void after_fork(void) {
    EACH_SOCKET(socket) pthread_mutex_unlock(&socket->lock);
    leave_registry();
}

static void after_fork_in_child(void) {
    if (!sandbox.forbids_rings) own_pid = getpid();
    after_fork();
}

static void read_settings(void) {
    const char *ports = getenv("TILED_EXEC_PORTS");
    size_t kept = 0;
    settings.is_verbose = number_in("TILED_EXEC_VERBOSE", 0);
    settings.is_configured_only = number_in("TILED_EXEC_CONFIGURED_ONLY", 0);
    settings.depth = number_in("TILED_EXEC_DEPTH", 1024);
    settings.max_datagram = number_in("TILED_EXEC_MAX_DATAGRAM", LONGEST_IPV4);
    settings.spin_ns = 1000 * (int64_t)number_in("TILED_EXEC_SPIN_US", 0);
    copy_variable(settings.run_dir, sizeof settings.run_dir, "TILED_RUN_DIR");
    copy_variable(settings.abstract_name, sizeof settings.abstract_name, "TILED_EXEC_NAME");
    snprintf(settings.program, sizeof settings.program, "%s", program_invocation_short_name);
    for (char *letter = settings.program; *letter; letter++)
        if (*letter < ' ' || *letter > '~') *letter = '?';
    for (; ports && *ports; ports += strcspn(ports, ","), ports += *ports == ',') {
        uint16_t port = (uint16_t)atoi(ports);
        settings.configured[port / 8] |= (uint8_t)(1 << port % 8);
    }
    for (char **each = environ; each && *each && kept < MOST_VARIABLES; each++)
        if (has_name_of(*each, "LD_PRELOAD=") || has_name_of(*each, "TILED_RUN_DIR=") ||
            !strncmp(*each, "TILED_EXEC_", strlen("TILED_EXEC_")))
            kept += (variables[kept] = strdup(*each)) != NULL;
}

__attribute__((constructor)) static void start(void) {
    int saved_errno = errno;
    find_real();
    read_settings();
    if (number_in("TILED_EXEC_FILTERED", 0)) { /* by a filter that this process cannot read */
        sandbox.is_filtered = sandbox.forbids_asking = sandbox.forbids_rings = 1;
        return;
    }
    own_pid = getpid();
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
    each_descriptor(visit_received, NULL);
    errno = saved_errno;
}

__attribute__((destructor)) static void finish(void) {
    if (thread.is_inside || !TILED_LOAD(listed_count, RELAXED) || sandbox.forbids_asking ||
        !is_our_process())
        return;
    enter_registry();
    EACH_SOCKET(socket) {
        lock(socket);
        if (socket->descriptors) take_leave(socket, descriptor_of(socket));
        unlock(socket);
    }
    leave_registry();
}
