/* Which socket gets each packet, and keeping each socket's bell true.
 *
 * The sole socket of an attachment reads the rings in place. With several, packets are first sorted
 * into their queues. While any socket's bell is down, the tiles have been asked to wake the
 * watcher. The caller holds the attachment's lock.
 */

#define PREFETCH_AHEAD 4
#define PREFETCH_BYTES 1536 /* the CPU's own prefetcher sees the rest coming */

static void ring_bell(Slot *slot) {
    Place place = {ringer_place.host, 0, slot->bell_port};
    Name name;
    socklen_t length = name_of(&place, AF_INET, &name);
    REAL(sendto)(ringer, "", 1, MSG_DONTWAIT, &name.any, length);
    slot->is_up = 1;
    slot->is_fresh = 0;
}

static void silence(int fd) {
    struct mmsghdr bells[8];
    memset(bells, 0, sizeof bells);
    while (REAL(recvmmsg)(fd, bells, COUNT(bells), MSG_DONTWAIT, NULL) == (int)COUNT(bells)) {
    }
}

static inline void count_discarded(Attachment *attachment) {
    int64_t *count = &view_of(attachment)->control->discarded;
    TILED_STORE(*count, *count + 1, RELAXED);
}

/* For a channel on one address, the kernel path does not ask where a packet came in. */
static uint32_t home_device(Attachment *attachment) {
    const Host *host = &attachment->next.destination;
    if (attachment->home_device == UNSET)
        attachment->home_device = host->s6_addr[12] == IN_LOOPBACKNET ? 1 : device_with(host);
    return (uint32_t)attachment->home_device;
}

/* Describes the oldest packet of the rings in `attachment->next`. */
static inline int read_ring(Attachment *attachment) {
    tiled_view *view = view_of(attachment);
    Datagram *next = &attachment->next;
    const uint8_t *ip, *udp;
    tiled_reader *reader;
    tiled_packet packet;
    if (!tiled_oldest_run(view, 1, &attachment->next_reader)) return 0;
    reader = &view->readers[attachment->next_reader];
    if (reader->head - reader->cursor > PREFETCH_AHEAD) {
        tiled_describe(reader, tiled_slot_at(reader, reader->cursor + PREFETCH_AHEAD), &packet);
        for (int at = -packet.ip_back; at < MIN(packet.length + 63, PREFETCH_BYTES); at += 64)
            __builtin_prefetch(packet.payload + at);
    }
    tiled_describe(reader, tiled_slot_at(reader, reader->cursor), &packet);
    ip = packet.payload - packet.ip_back;
    udp = packet.payload - 8;
    if (packet.flags & TILED_IPV6) {
        memcpy(&next->source, ip + 8, sizeof(Host));
        memcpy(&next->destination, ip + 24, sizeof(Host));
        next->ttl = ip[7];
    } else {
        next->source = host_of_ipv4(ip + 12);
        next->destination = host_of_ipv4(ip + 16);
        next->ttl = ip[8];
    }
    next->payload = packet.payload;
    next->timestamp = packet.timestamp;
    next->interface = likely(packet.interface) ? packet.interface : home_device(attachment);
    next->length = packet.length;
    next->source_port = (uint16_t)(udp[0] << 8 | udp[1]);
    next->destination_port = (uint16_t)(udp[2] << 8 | udp[3]);
    next->tos = tiled_tos(&packet);
    next->flags = packet.flags;
    return 1;
}

static inline void release_next(Attachment *attachment) {
    tiled_reader *reader = &view_of(attachment)->readers[attachment->next_reader];
    attachment->has_next = 0;
    TILED_STORE(*reader->release, ++reader->cursor, RELEASE); /* after our reads of the chunk */
}

/* As in the kernel, a socket also hears groups that it has not joined, unless it said not to. */
static int hears_group(const Attachment *attachment, const Slot *slot, const Datagram *datagram) {
    const Shared *shared = attachment->shared;
    const Options *options = &slot->options;
    int hears = is_ipv4(&datagram->destination) ? options->multicast_all4 : options->multicast_all6;
    if (hears && !slot->has_sources) return 1;
    for (const Membership *each = shared->memberships;
         each < shared->memberships + shared->membership_count; each++) {
        if (each->slot != index_of(attachment, slot) ||
            (uint32_t)each->device != datagram->interface ||
            !is_same(&each->group, &datagram->destination))
            continue;
        if (is_any(&each->source) || is_same(&each->source, &datagram->source)) return 1;
        hears = 0;
    }
    return hears;
}

static inline int wants(const Attachment *attachment, const Slot *slot, const Datagram *datagram) {
    if (slot->local.port != datagram->destination_port ||
        !covers(&slot->local.host, slot->options.v6only, &datagram->destination))
        return 0;
    if (slot->peer.port &&
        (slot->peer.port != datagram->source_port || !is_same(&slot->peer.host, &datagram->source)))
        return 0;
    if (slot->options.device && (uint32_t)slot->options.device != datagram->interface) return 0;
    return !is_group(&datagram->destination) || hears_group(attachment, slot, datagram);
}

/* The kernel's choice: the most specific; then by flow among SO_REUSEPORT's; else the newest. */
static uint64_t claim_of(const Slot *slot, const Datagram *datagram) {
    uint64_t rank = (uint64_t)slot->made;
    int score = 8 * !is_any(&slot->local.host) + 4 * (slot->peer.port != 0) +
                2 * (slot->options.device != 0) + (slot->options.family == AF_INET);
    if (slot->options.reuse_port) {
        tiled_address flow = {.port = datagram->source_port};
        memcpy(flow.host, &datagram->source, sizeof flow.host);
        flow.host[0] ^= (uint8_t)rank;
        flow.host[1] ^= (uint8_t)(rank >> 8);
        rank = tiled_flow_hash(&flow);
    }
    return (uint64_t)(score + 1) << 56 | rank;
}

static inline int64_t queued_size(int length) {
    return (int64_t)sizeof(Datagram) + ((length + 7) & ~7);
}

/* Its last record may run past the end. Memory is used only once a queue is. */
static uint8_t *queue_of(Attachment *attachment, const Slot *slot) {
    const int64_t stride = QUEUE_SIZE + (128 << 10), start = index_of(attachment, slot) * stride;
    uint8_t **queue = &attachment->queues[index_of(attachment, slot)];
    void *memory;
    if (likely(*queue)) return *queue;
    if (attachment->shared->queues_size < start + stride) {
        if (ftruncate(attachment->queues_fd, start + stride)) return NULL;
        attachment->shared->queues_size = start + stride;
    }
    memory = mmap(NULL, (size_t)stride, PROT_READ | PROT_WRITE, MAP_SHARED, attachment->queues_fd,
                  start);
    return *queue = memory == MAP_FAILED ? NULL : memory;
}

static void unmap_queues(Attachment *attachment) {
    for (uint8_t **queue = attachment->queues; queue < attachment->queues + MAX_SLOTS; queue++) {
        if (*queue) munmap(*queue, QUEUE_SIZE + (128 << 10));
        *queue = NULL;
    }
}

static void enqueue(Attachment *attachment, Slot *slot, const Datagram *datagram) {
    uint8_t *queue = queue_of(attachment, slot);
    Datagram *record;
    if (!queue || slot->head + queued_size(datagram->length) - slot->tail > QUEUE_SIZE) {
        slot->dropped++;
        count_discarded(attachment);
        return;
    }
    record = (Datagram *)(void *)(queue + slot->head % QUEUE_SIZE);
    *record = *datagram;
    memcpy(record + 1, datagram->payload, datagram->length);
    slot->head += queued_size(datagram->length);
    slot->is_fresh = 1;
}

/* Empties the rings into the queues. Also before any change to who wants what. */
static void sort(Attachment *attachment) {
    const Datagram *next = &attachment->next;
    for (; read_ring(attachment); release_next(attachment)) {
        Slot *best = NULL;
        uint64_t highest = 0, claim;
        EACH_SLOT(slot, attachment) {
            if (!wants(attachment, slot, next)) continue;
            if (next->flags & TILED_TO_MANY) enqueue(attachment, slot, next);
            if ((claim = claim_of(slot, next)) > highest) highest = claim, best = slot;
        }
        if (!best)
            count_discarded(attachment);
        else if (!(next->flags & TILED_TO_MANY))
            enqueue(attachment, best, next);
    }
}

static inline int is_sole(const Attachment *attachment) {
    return attachment->shared->used_count == 1;
}

/* The socket's next datagram, or NULL. It stays the next until `consume`. */
static inline const Datagram *next_for(Attachment *attachment, Slot *slot) {
    uint8_t *queue;
    Datagram *record;
    if (likely(slot->head == slot->tail)) {
        if (likely(is_sole(attachment))) {
            while (!attachment->has_next) {
                if (!read_ring(attachment)) return NULL;
                if (likely(attachment->has_next = wants(attachment, slot, &attachment->next)))
                    break;
                count_discarded(attachment);
                release_next(attachment);
            }
            return &attachment->next;
        }
        sort(attachment);
    }
    if (slot->head == slot->tail || !(queue = queue_of(attachment, slot))) return NULL;
    record = (Datagram *)(void *)(queue + slot->tail % QUEUE_SIZE);
    record->payload = (uint8_t *)(record + 1);
    return record;
}

static inline void consume(Attachment *attachment, Slot *slot, const Datagram *datagram) {
    if (likely(datagram == &attachment->next))
        release_next(attachment);
    else if ((slot->tail += queued_size(datagram->length)) == slot->head)
        slot->tail = slot->head = slot->is_fresh = 0;
}

static inline int has_news(Attachment *attachment, Slot *slot) {
    return slot->error || next_for(attachment, slot);
}

/* Rings for the sockets that have news, and asks the tiles for a wake-up if any has none. */
static void tend(Attachment *attachment) {
    do {
        if (!is_sole(attachment)) sort(attachment);
        EACH_SLOT(slot, attachment) {
            if (!has_news(attachment, slot)) continue;
            if (!slot->is_up || slot->is_fresh) ring_bell(slot);
            if (is_sole(attachment)) return;
        }
    } while (!tiled_ask_to_be_woken(view_of(attachment)));
}

/* After the program has read from `fd`, or has found nothing there. */
static inline void settle(Attachment *attachment, Slot *slot, int fd) {
    if (likely(has_news(attachment, slot))) {
        /* Each bell wakes one. A sleeper that was cancelled or killed is counted for ever. */
        if (unlikely(slot->nudges < slot->sleepers)) slot->nudges++, ring_bell(slot);
    } else if (slot->is_up) {
        silence(fd);
        slot->is_up = slot->nudges = 0;
        tend(attachment);
    }
}

/* Gives new ICMP errors to a connected socket. The tiles do not say whose they are, so only to one
 * that is alone. */
static void note_errors(Attachment *attachment) {
    const tiled_view *view = view_of(attachment);
    Shared *shared = attachment->shared;
    int64_t refused = 0, too_big = 0;
    int error;
    for (const tiled_writer *each = view->writers; each < view->writers + view->writer_count;
         each++) {
        refused += TILED_LOAD(each->status->send_dropped[TILED_PORT_UNREACHABLE], RELAXED);
        too_big += TILED_LOAD(each->status->send_dropped[TILED_PATH_MTU], RELAXED);
    }
    error = refused > shared->refused ? ECONNREFUSED : too_big > shared->too_big ? EMSGSIZE : 0;
    shared->refused = refused;
    shared->too_big = too_big;
    if (!error || !is_sole(attachment)) return;
    EACH_SLOT(slot, attachment) {
        if (!slot->peer.port || !slot->last_sent_to_peer) continue;
        if (error == EMSGSIZE) slot->version = ++shared->versions;
        if (error == ECONNREFUSED || slot->options.discovers4 != IP_PMTUDISC_DONT)
            slot->error = error;
    }
}
