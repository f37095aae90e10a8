/* Keeps the processes that share an attachment on one view of it, across forks and outages.
 *
 * The process that gets a new reply from the daemon leaves it, with its descriptors, in a socket
 * pair that all of them have: the *locker*. Each of the others peeks at it there.
 */

#define LINK_EVENT TILED_MAX_TILES /* in place of a tile's number */

static void watch_fd(const Attachment *attachment, int operation, int fd, int what) {
    struct epoll_event event = {EPOLLIN | EPOLLET,
                                {.u64 = (uint64_t)attachment->index << 8 | (uint64_t)what}};
    epoll_ctl(poller, operation, fd, &event);
}

static void watch_view(const Attachment *attachment, int operation) {
    const tiled_view *view = view_of(attachment);
    if (!view) return;
    watch_fd(attachment, operation, view->link, LINK_EVENT);
    for (int tile = 0; tile < view->writer_count; tile++)
        watch_fd(attachment, operation, view->writers[tile].doorbell, tile);
}

/* Each call leaves its positions in the control block, where the next process finds them. */
static void load_positions(Attachment *attachment) {
    tiled_view *view = view_of(attachment);
    attachment->has_next = 0;
    for (tiled_reader *each = view->readers; each < view->readers + view->reader_count; each++)
        each->cursor = TILED_LOAD(*each->release, RELAXED);
    for (tiled_writer *each = view->writers; each < view->writers + view->writer_count; each++)
        each->head = TILED_LOAD(each->control->send_head, RELAXED);
}

/* Takes over `link`. Only the process that asked the daemon carries the old view's business over.
 */
static int use_reply(Attachment *attachment, int link, tiled_message *reply, int has_asked) {
    tiled_view *view = NULL, *old = view_of(attachment);
    int result;
    for (int index = 0; index < reply->fd_count; index++)
        reply->fds[index] = hide(reply->fds[index]);
    if ((result = tiled_view_make(&attachment->channel, hide(link), reply, &view))) return result;
    watch_view(attachment, EPOLL_CTL_DEL);
    if (old && has_asked) {
        if (!view->is_resumed) sort(attachment);
        tiled_move_to(&attachment->state, view,
                      view->is_resumed ? TILED_DO_RECONNECT : TILED_DO_START_AFRESH);
        tiled_release(&attachment->channel);
    } else {
        tiled_view_free(old);
        attachment->state.view = view;
    }
    if (has_asked)
        for (tiled_reader *each = view->readers; each < view->readers + view->reader_count; each++)
            TILED_STORE(*each->release, each->cursor, RELEASE);
    load_positions(attachment);
    attachment->is_down = attachment->has_complained = 0;
    watch_view(attachment, EPOLL_CTL_ADD);
    return 0;
}

static int leave_in_locker(Attachment *attachment, int link, const tiled_message *reply) {
    size_t size = (size_t)reply->fd_count * sizeof(int);
    struct iovec json = {reply->json, strlen(reply->json)};
    tiled_rights rights = {{0}};
    struct msghdr message = {.msg_iov = &json,
                             .msg_iovlen = 1,
                             .msg_control = rights.bytes,
                             .msg_controllen = CMSG_SPACE(size + sizeof link)};
    struct cmsghdr *control = (struct cmsghdr *)(void *)rights.bytes;
    *control = (struct cmsghdr){CMSG_LEN(size + sizeof link), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(control), reply->fds, size);
    memcpy(CMSG_DATA(control) + size, &link, sizeof link);
    REAL(recv)(attachment->locker[0], NULL, 0, MSG_DONTWAIT);
    if (REAL(sendmsg)(attachment->locker[1], &message, MSG_DONTWAIT) < 0)
        return tiled_fail(&attachment->channel, errno, "cannot tell forked processes: %m");
    attachment->generation = ++attachment->shared->generation;
    return 0;
}

COLD static void follow_locker(Attachment *attachment) {
    tiled_message reply = {.json = calloc(TILED_MAX_REPLY + 1, 1)};
    struct iovec json = {reply.json, TILED_MAX_REPLY};
    tiled_rights rights = {{0}};
    struct msghdr message = {.msg_iov = &json,
                             .msg_iovlen = 1,
                             .msg_control = rights.bytes,
                             .msg_controllen = sizeof rights};
    struct cmsghdr *control = (struct cmsghdr *)(void *)rights.bytes;
    int flags = MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC, link = -1;
    if (reply.json && REAL(recvmsg)(attachment->locker[0], &message, flags) > 0 &&
        control->cmsg_len > CMSG_LEN(0)) {
        reply.fd_count = (int)((control->cmsg_len - CMSG_LEN(0)) / sizeof(int)) - 1;
        memcpy(reply.fds, CMSG_DATA(control), (size_t)reply.fd_count * sizeof(int));
        memcpy(&link, CMSG_DATA(control) + (size_t)reply.fd_count * sizeof(int), sizeof link);
    }
    if (link >= 0 && message.msg_flags & MSG_CTRUNC)
        REAL(close)(link);
    else if (link >= 0 && !use_reply(attachment, link, &reply, 0))
        attachment->generation = attachment->shared->generation;
    tiled_message_free(&reply);
}

/* A process that died with one of these has left nothing half done that matters to the others. */
static int take_shared(pthread_mutex_t *mutex, int (*how)(pthread_mutex_t *)) {
    int result = how(mutex);
    return result == EOWNERDEAD ? pthread_mutex_consistent(mutex) : result;
}

/* A waiter that is woken as its process ends can take the wake-up with it, so none waits long. */
static int lock_patiently(pthread_mutex_t *mutex) {
    int result = pthread_mutex_trylock(mutex);
    while (result == EBUSY || result == ETIMEDOUT) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        if ((until.tv_nsec += 10 * TILED_MS) >= SECOND) until.tv_sec++, until.tv_nsec -= SECOND;
        result = pthread_mutex_timedlock(mutex, &until);
    }
    return result;
}

static inline void lock(Attachment *attachment) {
    pthread_mutex_lock(&attachment->lock);
    if (likely(!attachment->is_forked)) return;
    take_shared(&attachment->shared->lock, lock_patiently);
    if (unlikely(attachment->generation != attachment->shared->generation))
        follow_locker(attachment);
    load_positions(attachment);
}

static inline void unlock(Attachment *attachment) {
    if (unlikely(attachment->is_forked)) pthread_mutex_unlock(&attachment->shared->lock);
    pthread_mutex_unlock(&attachment->lock);
}

typedef struct {
    Attachment *attachment;
    Slot *slot;
} Use;

/* Locks the attachment of a socket that is taken. Both are NULL for any other descriptor. */
static inline Use use(int fd) {
    Socket *found = socket_of(fd);
    Attachment *attachment = found ? TILED_LOAD(found->attachment, ACQUIRE) : NULL;
    if (likely(attachment)) {
        begin();
        lock(attachment);
        if (likely(entry_of(fd) == found && TILED_LOAD(found->attachment, RELAXED) == attachment))
            return (Use){attachment, found->slot};
        unlock(attachment);
        end();
    }
    return (Use){NULL, NULL};
}

static inline void done(Use used) {
    unlock(used.attachment);
    end();
}
