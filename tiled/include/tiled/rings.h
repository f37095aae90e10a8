/* A part of tiled.h: reading rings and writing send rings. Nothing here waits. */

#define TILED_OBSERVER_ROOM (4 << 20)
#define TILED_LONGEST_FRAME ((1 << 16) + 512)
#define TILED_RING_EVERY_NS 100000000 /* a tile that is killed never says that it has parked */
#define TILED_ANNOUNCE_EVERY 64       /* so that the tile can start on a long batch */

struct tiled_state {
    tiled_view *view;
    tiled_view *backlog;              /* of a channel that was remade: its packets come first */
    tiled_view *retired;              /* an earlier one that the last batch may still look into */
    uint8_t *scratch;                 /* an observer's copies */
    uint64_t unreleased, unannounced; /* a bit for each reader, and for each writer */
    int held_back, is_unheard;
    int poller, flag, timer, is_raised, is_ticking, is_watched; /* for tiled_fd */
    int state, reconnect_ms;
    int ended; /* what every call returns, once `state` is TILED_IS_ENDED */
    int64_t lost, upstream_lost, send_drops, down_since, next_try, next_look, ticket;
    tiled_exchange *asking; /* while it resumes */
    char *request, *request_end;
    struct tiled_open_channels *listed_in; /* for the child of a fork to disown */
    struct tiled_state *next;
    char run_dir[TILED_MAX_PATH];
};

static inline tiled_view *tiled_reading(const struct tiled_state *state) {
    return state->backlog ? state->backlog : state->view;
}

static inline int64_t tiled_unread(tiled_reader *reader, int64_t wanted) {
    /* Pairs with the tile's release store: the slots below it, and their chunks, are whole. */
    if (reader->head - reader->cursor < wanted)
        reader->head = TILED_LOAD(reader->ring->head, ACQUIRE);
    return reader->head - reader->cursor;
}

static inline int tiled_has_unread(tiled_view *view) {
    int index;
    for (index = 0; index < view->reader_count; index++)
        if (tiled_unread(&view->readers[index], 1) > 0) return 1;
    return 0;
}

static inline int tiled_is_ready(const struct tiled_state *state) {
    return (state->backlog && tiled_has_unread(state->backlog)) || tiled_has_unread(state->view);
}

TILED_API void tiled_release(tiled_channel *channel) {
    struct tiled_state *state = channel->state;
    if (!state) return;
    for (; state->unreleased; state->unreleased &= state->unreleased - 1) {
        tiled_reader *reader = &tiled_reading(state)->readers[__builtin_ctzll(state->unreleased)];
        TILED_STORE(*reader->release, reader->cursor, RELEASE); /* after our reads of the chunks */
    }
    if (state->retired) {
        tiled_view_free(state->retired);
        state->retired = NULL;
    }
    if (state->backlog && !tiled_has_unread(state->backlog)) {
        tiled_view_free(state->backlog);
        state->backlog = NULL;
    }
}

static inline const struct tiled_slot *tiled_slot_at(const tiled_reader *reader, int64_t sequence) {
    return (const struct tiled_slot *)(reader->ring + 1) + (sequence & reader->mask);
}

static inline void tiled_describe(const tiled_reader *reader, const struct tiled_slot *slot,
                                  tiled_packet *packet) {
    tiled_packet made;
    made.payload = reader->chunks + ((size_t)slot->chunk << TILED_CHUNK_SHIFT) + slot->payload;
    made.timestamp = slot->timestamp;
    made.interface = slot->interface;
    made.length = slot->length;
    made.frame_back = slot->frame_back;
    made.ip_back = slot->ip_back;
    made.flags = slot->flags;
    made.first_tile = reader->first_tile;
    *packet = made;
}

static inline void tiled_take_in_place(tiled_reader *reader, tiled_packet *packets, int count) {
    const tiled_reader fixed = *reader; /* so that the stores below cannot alias it */
    int index;
    for (index = 0; index < count; index++)
        tiled_describe(&fixed, tiled_slot_at(&fixed, fixed.cursor + index), &packets[index]);
    reader->cursor += count;
    packets[0].flags |= reader->after_loss;
    reader->after_loss = 0;
}

/* For an observer, whom no tile waits for. */
static inline int tiled_take_copies(struct tiled_state *state, tiled_reader *reader,
                                    tiled_packet *packets, int limit, size_t *used) {
    int count = 0;
    while (count < limit && reader->cursor < reader->head &&
           *used + TILED_LONGEST_FRAME <= TILED_OBSERVER_ROOM) {
        const struct tiled_slot *slot = tiled_slot_at(reader, reader->cursor);
        tiled_packet *packet = &packets[count];
        int64_t skipped;
        /* The fields are checked before they are used as an address, and again with the bytes. */
        tiled_describe(reader, slot, packet);
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        if (TILED_LOAD(slot->sequence, RELAXED) == reader->cursor) {
            size_t length = (size_t)packet->frame_back + packet->length;
            memcpy(state->scratch + *used, packet->payload - packet->frame_back, length);
            __atomic_thread_fence(__ATOMIC_ACQUIRE); /* pairs with the fence after SLOT_BUSY */
            if (TILED_LOAD(slot->sequence, RELAXED) == reader->cursor) {
                packet->payload = state->scratch + *used + packet->frame_back;
                packet->flags |= reader->after_loss;
                reader->after_loss = 0;
                *used += (length + 63) & ~(size_t)63;
                count++;
                reader->cursor++;
                continue;
            }
        }
        /* Lapped. Go to the oldest packet; if that was too close, an eighth of the ring further. */
        reader->head = TILED_LOAD(reader->ring->head, ACQUIRE);
        skipped = reader->head - reader->mask - 1 - reader->cursor;
        if (count || skipped <= 0) skipped += reader->mask >> 3;
        if (skipped < 1) skipped = 1;
        state->lost += skipped;
        reader->cursor += skipped;
        reader->after_loss = TILED_AFTER_LOSS;
    }
    return count;
}

/* The ring with the oldest packet, and how many of its own come before any other ring's. */
static inline int tiled_oldest_run(tiled_view *view, int limit, int *oldest) {
    int64_t first = INT64_MAX, second = INT64_MAX, most;
    tiled_reader *reader;
    int index, count = 1;
    for (*oldest = -1, index = 0; index < view->reader_count; index++) {
        int64_t time;
        reader = &view->readers[index];
        if (tiled_unread(reader, 1) <= 0) continue;
        time = tiled_slot_at(reader, reader->cursor)->timestamp;
        if (time < first || *oldest < 0) {
            second = first;
            first = time;
            *oldest = index;
        } else if (time < second) {
            second = time;
        }
    }
    if (*oldest < 0) return 0;
    reader = &view->readers[*oldest];
    if ((most = tiled_unread(reader, limit)) > limit) most = limit;
    if (second == INT64_MAX) return (int)most;
    while (count < most && tiled_slot_at(reader, reader->cursor + count)->timestamp <= second)
        count++;
    return count;
}

static inline int tiled_take(struct tiled_state *state, tiled_packet *packets, int limit) {
    tiled_view *view = tiled_reading(state);
    int count = 0, index, taken;
    size_t used = 0;
    while (count < limit && used + TILED_LONGEST_FRAME <= TILED_OBSERVER_ROOM &&
           (taken = tiled_oldest_run(view, limit - count, &index))) {
        if (state->scratch) {
            taken = tiled_take_copies(state, &view->readers[index], packets + count, taken, &used);
        } else {
            tiled_take_in_place(&view->readers[index], packets + count, taken);
            state->unreleased |= (uint64_t)1 << index;
        }
        count += taken;
        if (view->reader_count == 1) break;
    }
    return count;
}

/* Returns whether it is safe to sleep until a doorbell rings. */
static inline int tiled_ask_to_be_woken(tiled_view *view) {
    TILED_STORE(view->control->asleep, TILED_LOAD(view->control->asleep, RELAXED) + 1, RELAXED);
    /* Pairs with the fence between the tile's head and its look at `asleep`. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return !tiled_has_unread(view);
}

/* Sleeps until a tile or the daemon wakes it, unless a packet has come. Returns 0 or -EINTR. */
static inline int tiled_sleep_on_futex(struct tiled_state *state, const struct timespec *patience) {
    int64_t *futex = &state->view->control->futex, ticket = state->ticket % INT32_MAX + 1;
    int result = 0;
    state->ticket = ticket;
    /* Pairs with the fence between the tile's head and its look at the futex. */
    if (__atomic_exchange_n(futex, ticket, __ATOMIC_SEQ_CST) != TILED_HUNG_UP) {
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        if (!tiled_has_unread(state->view) &&
            syscall(SYS_futex, futex, 0 /* FUTEX_WAIT */, ticket, patience) && errno == EINTR)
            result = -EINTR;
    }
    __atomic_compare_exchange_n(futex, &ticket, 0, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return result;
}

static inline int tiled_is_link_local(const uint8_t *host) {
    return host[0] == 0xfe && (host[1] & 0xc0) == 0x80;
}

static inline void tiled_map_ipv4(uint8_t *host, const void *four) {
    host[10] = host[11] = 0xff;
    memcpy(host + 12, four, 4);
}

TILED_API tiled_address tiled_source(const tiled_packet *packet) {
    const uint8_t *ip = packet->payload - packet->ip_back, *udp = packet->payload - 8;
    tiled_address address;
    memset(&address, 0, sizeof address);
    if (packet->flags & TILED_IPV6) {
        memcpy(address.host, ip + 8, 16);
        memcpy(address.local_host, ip + 24, 16);
        if (tiled_is_link_local(address.host) || tiled_is_link_local(address.local_host))
            address.scope = packet->interface;
    } else {
        tiled_map_ipv4(address.host, ip + 12);
        tiled_map_ipv4(address.local_host, ip + 16);
    }
    if (packet->flags & TILED_TO_MANY) memset(address.local_host, 0, 16);
    address.port = (uint16_t)(udp[0] << 8 | udp[1]);
    address.local_port = (uint16_t)(udp[2] << 8 | udp[3]);
    address.first_tile = packet->first_tile;
    return address;
}

TILED_API uint8_t tiled_tos(const tiled_packet *packet) {
    const uint8_t *ip = packet->payload - packet->ip_back;
    return (uint8_t)(packet->flags & TILED_IPV6 ? ip[0] << 4 | ip[1] >> 4 : ip[1]);
}

TILED_API int tiled_set_tos(tiled_address *address, uint8_t tos) {
    uint32_t scope = address->scope & ((1u << TILED_SEND_TOS_SHIFT) - 1);
    if (scope != address->scope && !(address->scope & TILED_SEND_HAS_TOS)) return -EINVAL;
    address->scope = (uint32_t)TILED_SEND_HAS_TOS | (uint32_t)tos << TILED_SEND_TOS_SHIFT | scope;
    return 0;
}

TILED_API int tiled_parse_address(tiled_address *address, const char *host, int port) {
    char plain[INET6_ADDRSTRLEN], *end;
    size_t length = strcspn(host, "%");
    struct in_addr four;
    memset(address, 0, sizeof *address);
    if (length >= sizeof plain || port < 1 || port > 0xffff) return -EINVAL;
    memcpy(plain, host, length);
    plain[length] = 0;
    if (inet_pton(AF_INET, plain, &four) == 1)
        tiled_map_ipv4(address->host, &four);
    else if (inet_pton(AF_INET6, plain, address->host) != 1)
        return -EINVAL;
    if (host[length]) {
        address->scope = (uint32_t)strtoul(host + length + 1, &end, 10);
        if (*end) address->scope = if_nametoindex(host + length + 1);
        if (!address->scope) return -EINVAL;
    }
    address->port = (uint16_t)port;
    return 0;
}

static inline int64_t tiled_record_size(int64_t length) {
    int64_t size = (int64_t)sizeof(struct tiled_record) + length;
    return (size + TILED_SEND_ALIGN - 1) & -TILED_SEND_ALIGN;
}

static inline struct tiled_record *tiled_record_at(const tiled_view *view,
                                                   const tiled_writer *writer, int64_t position) {
    void *record =
        (uint8_t *)(writer->control + 1) + (position & (view->status->send_ring_size - 1));
    return (struct tiled_record *)record;
}

/* As flow_hash in tiled/wire/addresses.py, so that both clients give a peer the same tile. */
static inline uint64_t tiled_flow_hash(const tiled_address *to) {
    const uint64_t a = 0x9e3779b97f4a7c15ull, b = 0x2545f4914f6cdd1dull;
    uint64_t words[2], mixed;
    memcpy(words, to->host, sizeof words);
    mixed = (words[0] * b + words[1]) * a;
    mixed = (mixed ^ mixed >> 32 ^ to->port) * b;
    return (mixed ^ mixed >> 29) * a >> 32;
}

/* One of the tiles of the peer's interface, and the same one for all of a flow. */
static inline int tiled_tile_for(const tiled_view *view, const tiled_address *to) {
    const struct tiled_tile_status *first;
    if (view->writer_count == 1) return 0;
    first = view->writers[to->first_tile % (uint32_t)view->writer_count].status;
    return (int)first->first_sibling + (int)(tiled_flow_hash(to) * (uint64_t)first->siblings >> 32);
}

/* Where to write the payload; NULL if there is no room. No tile sees it before tiled_announce. */
static inline void *tiled_claim(struct tiled_state *state, size_t length, const tiled_address *to) {
    tiled_view *view = state->view;
    int index = tiled_tile_for(view, to);
    tiled_writer *writer = &view->writers[index];
    int64_t end = writer->head + tiled_record_size((int64_t)length);
    struct tiled_record *record = tiled_record_at(view, writer, writer->head);
    if (end > writer->limit) {
        /* Pairs with the tile's release store: it has finished reading those bytes. */
        int64_t tail = TILED_LOAD(writer->status->send_tail, ACQUIRE);
        if (end > (writer->limit = tail + view->status->send_ring_size)) return NULL;
    }
    /* Up to `length`, a record has the layout of an address. */
    memcpy(record, to, offsetof(struct tiled_record, length));
    record->length = (int64_t)length;
    writer->head = end;
    state->unannounced |= (uint64_t)1 << index;
    return record + 1;
}

/* Returns whether there was room. */
static inline int tiled_put(struct tiled_state *state, const void *payload, size_t length,
                            const tiled_address *to) {
    void *room = tiled_claim(state, length, to);
    if (room && length) memcpy(room, payload, length);
    return room != NULL;
}

/* Shows the tiles what was written, and rings for those that have stopped looking. */
static inline void tiled_announce(struct tiled_state *state) {
    uint64_t written;
    int64_t now;
    if (!state->unannounced) return;
    for (written = state->unannounced; written; written &= written - 1) {
        tiled_writer *writer = &state->view->writers[__builtin_ctzll(written)];
        TILED_STORE(writer->control->send_head, writer->head, RELEASE);
    }
    /* Pairs with the fence between the tile's `parked` and its look at the head. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    now = tiled_clock(CLOCK_MONOTONIC_COARSE);
    for (; state->unannounced; state->unannounced &= state->unannounced - 1) {
        tiled_writer *writer = &state->view->writers[__builtin_ctzll(state->unannounced)];
        int64_t ticket = TILED_LOAD(writer->status->parked, RELAXED);
        if (ticket == writer->rang_for && now < writer->ring_by) continue;
        writer->rang_for = ticket;
        writer->ring_by = now + TILED_RING_EVERY_NS;
        if (send(writer->doorbell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN)
            state->is_unheard = 1;
    }
    state->held_back = 0;
}
