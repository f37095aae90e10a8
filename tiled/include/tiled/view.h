/* A part of tiled.h: one attachment to one daemon, with its descriptors and its memory. */

typedef struct {
    const struct tiled_ring *ring;
    const uint8_t *chunks;
    int64_t *release; /* our cursor in the control block; NULL for an observer */
    int64_t cursor, head, mask, dropped_before;
    uint8_t first_tile;
    uint8_t after_loss; /* that flag, if we missed packets and no slot says so */
} tiled_reader;

typedef struct {
    const struct tiled_tile_status *status;
    struct tiled_tile_control *control;
    int64_t head, limit, rang_for, ring_by;
    int doorbell;
} tiled_writer;

typedef struct {
    int link, status_fd, control_fd, is_resumed, is_handed_over;
    char id[64];
    char *reply;
    const struct tiled_consumer_status *status;
    struct tiled_consumer_control *control;
    int reader_count, writer_count, segment_count;
    tiled_reader readers[TILED_MAX_TILES];
    tiled_writer writers[TILED_MAX_TILES];
    tiled_mapping *segments[2 + 2 * TILED_MAX_TILES]; /* the two blocks first */
    tiled_mapping own[2 + 2 * TILED_MAX_TILES];
} tiled_view;

/* All but the status block's, whose lock says that we still need the rings. */
static inline void tiled_view_hang_up(tiled_view *view) {
    while (view->writer_count) close(view->writers[--view->writer_count].doorbell);
    if (view->control_fd >= 0) close(view->control_fd);
    if (view->link >= 0) close(view->link);
    view->link = view->control_fd = -1;
}

static inline void tiled_view_disconnect(tiled_view *view) {
    if (view->status_fd >= 0) {
        flock(view->status_fd, LOCK_UN); /* so that no daemon waits for us */
        close(view->status_fd);
    }
    view->status_fd = -1;
    tiled_view_hang_up(view);
}

static inline void tiled_view_free(tiled_view *view) {
    if (!view) return;
    tiled_view_disconnect(view);
    while (view->segment_count--) tiled_unmap(view->segments[view->segment_count]);
    free(view->reply);
    free(view);
}

static inline int tiled_take_fd(tiled_message *reply, int index) {
    int fd = reply->fds[index];
    reply->fds[index] = -1;
    return fd;
}

/* Maps descriptor `index` of the reply. On a failure it sets `*result`, and does so no more. */
static inline void *tiled_map(tiled_channel *channel, tiled_view *view, const tiled_message *reply,
                              int index, uint32_t kind, int *result) {
    struct tiled_header header;
    struct stat facts;
    tiled_mapping *mapping = &view->own[view->segment_count];
    int fd = index < reply->fd_count ? reply->fds[index] : -1;
    int is_ours = !fstat(fd, &facts);
    if (*result) return NULL;
    is_ours = is_ours && pread(fd, &header, sizeof header, 0) == (ssize_t)sizeof header &&
              header.magic == TILED_MAGIC;
    if (is_ours && header.version != TILED_LAYOUT_VERSION) {
        *result = tiled_fail(channel, EPROTO,
                             "the daemon's shared memory has layout %u, and this program knows "
                             "layout %d. Compile with the tiled.h of the daemon's version.",
                             (unsigned)header.version, TILED_LAYOUT_VERSION);
        return NULL;
    }
    if (!is_ours || header.kind != kind || header.size != facts.st_size) {
        *result = tiled_fail(channel, EPROTO, "the daemon sent memory that is not what is due");
        return NULL;
    }
    mapping = kind == TILED_POOL ? tiled_map_pool(mapping, fd, &facts)
                                 : tiled_map_into(mapping, fd, &facts, kind == TILED_CONTROL);
    if (!mapping) {
        *result = tiled_fail(channel, ENOMEM, "cannot map shared memory: %s", strerror(errno));
        return NULL;
    }
    view->segments[view->segment_count++] = mapping;
    return mapping->memory;
}

static inline void tiled_place_reader(tiled_view *view, tiled_reader *reader, int index) {
    reader->mask = reader->ring->depth - 1;
    if (view->status->has_cursor) {
        const struct tiled_tile_status *mine = view->writers[index].status;
        reader->cursor = TILED_LOAD(mine->cursor, ACQUIRE);
        reader->dropped_before = mine->dropped_before - mine->overwritten;
        reader->release = &view->writers[index].control->cursor;
        if (mine->overwritten) reader->after_loss = TILED_AFTER_LOSS;
        reader->first_tile = (uint8_t)mine->first_sibling;
    } else if (!view->is_handed_over) { /* in a remade channel, an observer starts at 0 */
        reader->cursor = TILED_LOAD(reader->ring->head, ACQUIRE);
        reader->dropped_before = TILED_LOAD(reader->ring->dropped, RELAXED);
    }
    if (view->status->missed) reader->after_loss = TILED_AFTER_LOSS;
    reader->head = reader->cursor;
}

static inline int tiled_view_map(tiled_channel *channel, tiled_view *view, tiled_message *reply) {
    const struct tiled_consumer_status *status;
    int result = 0, next = 2, index;
    status =
        (struct tiled_consumer_status *)tiled_map(channel, view, reply, 0, TILED_STATUS, &result);
    view->control =
        (struct tiled_consumer_control *)tiled_map(channel, view, reply, 1, TILED_CONTROL, &result);
    if (result) return result;
    if (status->tiles > TILED_MAX_TILES || status->rings > TILED_MAX_TILES ||
        next + status->tiles > reply->fd_count)
        return tiled_fail(channel, EPROTO, "the daemon's status block does not fit its reply");
    view->status = status;
    view->status_fd = tiled_take_fd(reply, 0);
    view->control_fd = tiled_take_fd(reply, 1);
    for (index = 0; index < status->tiles; index++) {
        tiled_writer *writer = &view->writers[view->writer_count++];
        void *control = (uint8_t *)(view->control + 1) + index * status->control_stride;
        writer->status = (const struct tiled_tile_status *)(status + 1) + index;
        writer->control = (struct tiled_tile_control *)control;
        writer->head = TILED_LOAD(writer->control->send_head, RELAXED);
        writer->rang_for = -1;
        writer->doorbell = tiled_take_fd(reply, next++);
    }
    for (index = 0; index < status->rings; index++) {
        tiled_reader *reader = &view->readers[view->reader_count++];
        void *memory = tiled_map(channel, view, reply, next++, TILED_RING, &result);
        reader->ring = (const struct tiled_ring *)memory;
        if (!result && !reader->ring->stride)
            memory = tiled_map(channel, view, reply, next++, TILED_POOL, &result);
        if (result) return result;
        reader->chunks = (const uint8_t *)memory;
        tiled_place_reader(view, reader, index);
    }
    return 0;
}

/* Of a daemon's `attached`. It takes over `link`, and what it needs of `reply`. */
static inline int tiled_view_make(tiled_channel *channel, int link, tiled_message *reply,
                                  tiled_view **made) {
    tiled_view *view = (tiled_view *)calloc(1, sizeof *view);
    const char *ports = tiled_json_find(reply->json, "ports");
    int result;
    if (!view) {
        close(link);
        return tiled_fail(channel, ENOMEM, "out of memory");
    }
    view->link = link;
    view->status_fd = view->control_fd = -1;
    view->is_handed_over = *tiled_json_find(reply->json, "handed_over") == 't';
    if ((result = tiled_view_map(channel, view, reply))) {
        tiled_view_free(view);
        return result;
    }
    tiled_json_text(reply->json, "id", view->id, sizeof view->id);
    view->is_resumed = *tiled_json_find(reply->json, "resumed") == 't';
    channel->port = (uint16_t)strtol(ports + (*ports == '['), NULL, 10);
    channel->max_datagram = view->status->max_datagram;
    view->reply = reply->json;
    reply->json = NULL;
    *made = view;
    return 0;
}

/* Ends a request that lacks its closing brace, and has room for more. */
static inline void tiled_close_request(char *end, const tiled_view *earlier) {
    strcpy(tiled_json_quote(end + sprintf(end, ",\"resume\":"), earlier ? earlier->id : NULL), "}");
}

/* Returns the link. `request` lacks its closing brace, and has room for more. `earlier` is a view
 * to resume. The caller frees `reply`, whatever this returns. */
static inline int tiled_ask_to_attach(tiled_channel *channel, char *folder, char *request,
                                      const tiled_view *earlier, tiled_message *reply) {
    char *end = request + strlen(request);
    int result, link = tiled_connect(channel, folder);
    memset(reply, 0, sizeof *reply);
    if (link < 0) return link;
    tiled_close_request(end, earlier);
    result =
        tiled_ask(channel, link, request, earlier ? earlier->control_fd : -1, reply, "attached");
    *end = 0;
    if (result) close(link);
    return result ? result : link;
}

static inline int64_t tiled_view_lost(const tiled_view *view) {
    int64_t lost = TILED_LOAD(view->status->missed, RELAXED);
    int index;
    for (index = 0; index < view->reader_count; index++) {
        const tiled_reader *reader = &view->readers[index];
        lost += TILED_LOAD(reader->ring->dropped, RELAXED) - reader->dropped_before;
    }
    return lost;
}

static inline int64_t tiled_view_send_drops(const tiled_view *view) {
    int64_t drops = 0;
    int index, reason;
    for (index = 0; index < view->writer_count; index++)
        for (reason = 0; reason < TILED_MAX_DROPS; reason++)
            drops += TILED_LOAD(view->writers[index].status->send_dropped[reason], RELAXED);
    return drops;
}

static inline int64_t tiled_view_unsent(const tiled_view *view) {
    int64_t bytes = 0;
    int index;
    for (index = 0; index < view->writer_count; index++) {
        const tiled_writer *writer = &view->writers[index];
        bytes += writer->head - TILED_LOAD(writer->status->send_tail, ACQUIRE);
    }
    return bytes;
}
