/* The receive loop in C: the same queue, checks, look-up, slots and ordering as tiled's.
 * It leaves out what tiled does only for unusual frames, bound addresses and shards. */
#include <arpa/inet.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
enum { BATCH = 64, HEADERS = 42 };
enum { HARDWARE_TIME = 1, TO_MANY = 8, CHECKSUM_GOOD = 1 << 8, UNUSABLE = 3 << 10 };

/* MemoryQueue, from its `chunks` on. */
struct queue { uint8_t **chunks; uint64_t mask, position, length, flags; };
struct frame { uint8_t *chunk, *start; uint32_t length, flags; int64_t timestamp; };
struct slot { _Atomic int64_t sequence; int64_t timestamp; uint64_t place, shape; };
struct producer {
    int64_t head, limit, announced, mask, stride;
    struct slot *slots;
    uint8_t *base;
    struct producer *next, *next_touched;
    _Alignas(64) _Atomic int64_t shown;
};
struct binding { int64_t interface, max_datagram; struct producer *producers; };
struct tile {
    struct queue *queue;
    struct producer *touched;
    int64_t interface, received, published, dropped, bytes, batches[10];
    struct frame frames[BATCH];
    struct binding *ports[1 << 16];
};

static inline uint64_t load64(const uint8_t *at) { uint64_t v; memcpy(&v, at, 8); return v; }
static inline uint32_t load32(const uint8_t *at) { uint32_t v; memcpy(&v, at, 4); return v; }
static inline uint16_t load16(const uint8_t *at) { uint16_t v; memcpy(&v, at, 2); return v; }

static inline uint64_t sum(const uint8_t *at, size_t length)
{
    uint64_t total = 0;
    uint32_t last = 0;
    for (size_t word = 0; word < length / 4; word++)
        total += load32(at + 4 * word);
    if (length & 3)
        memcpy(&last, at + (length & ~3ul), length & 3);
    return total + last;
}

static inline int is_intact(uint64_t total) { return total % 0xffff == 0; }

static inline int is_ordinary_source(const uint8_t *ip)
{
    return ip[12] - 1u < 223 && ip[12] != 127 && load32(ip + 12) != load32(ip + 16);
}

static inline int checksums_hold(const uint8_t *ip, uint32_t udp_length)
{
    uint64_t pseudo = sum(ip + 12, 8) + htons(17) + htons(udp_length);
    return is_intact(sum(ip, 20)) && (!load16(ip + 26) || is_intact(pseudo + sum(ip + 20, udp_length)));
}

static inline void fill_slots(struct producer *producer, struct frame *frames, int count,
                              uint64_t interface, uint64_t flags, int64_t now, int swaps)
{
    int64_t sequence = producer->head, mask = producer->mask;
    struct slot *slots = producer->slots;
    uint8_t *base = producer->base;
    uint64_t shape = (uint64_t)HEADERS << 16 | (uint64_t)HEADERS << 32 | 28ull << 48 | flags << 56;
    for (struct frame *frame = frames; frame < frames + count; frame++, sequence++) {
        struct slot *slot = &slots[sequence & mask];
        uint8_t *chunk = frame->chunk, *start = frame->start;
        uint64_t length = frame->length, held = (uint32_t)slot->place;
        int64_t timestamp = flags & HARDWARE_TIME ? frame->timestamp : now;
        atomic_store_explicit(&slot->sequence, -1, memory_order_relaxed);
        atomic_thread_fence(memory_order_release);
        if (swaps) {
            frame->chunk = base + (held << 6);
            held = (chunk - base) >> 6;
            length |= (start - chunk) << 16;
        } else {
            memcpy(base + (held << 6), start, HEADERS + length);
        }
        slot->timestamp = timestamp;
        slot->place = held | interface << 32;
        slot->shape = shape + length;
        atomic_store_explicit(&slot->sequence, sequence, memory_order_release);
    }
    producer->head = sequence;
}

/* How many frames from here on are sound, and for the same address and port as the first. */
static inline int measure_run(struct tile *tile, struct frame *frames, int limit, uint32_t longest,
                              int verify)
{
    uint64_t addresses = load64(frames->start + 26), bytes = 0;
    uint32_t flags = frames->flags, start = load32(frames->start + 12);
    uint16_t port = load16(frames->start + 36);
    int count = 0;
    for (; count < limit; count++) {
        struct frame *frame = &frames[count];
        const uint8_t *ip = frame->start + 14;
        if (unlikely(frame->flags != flags || load32(ip - 2) != start || load16(ip + 22) != port))
            break;
        if (unlikely(load64(ip + 12) != addresses) &&
            (load32(ip + 16) != addresses >> 32 || !is_ordinary_source(ip)))
            break;
        uint32_t total = ntohs(load16(ip + 2)), udp_length = ntohs(load16(ip + 24));
        if (unlikely((load32(ip + 6) & 0xff00ff3f) != 17 << 24 || udp_length != total - 20 ||
                     total + 14 > frame->length || udp_length - 8 > longest))
            break;
        if (verify && unlikely(!checksums_hold(ip, udp_length)))
            break;
        bytes += frame->length = udp_length - 8;
    }
    tile->bytes += bytes;
    return count;
}

static inline int take_run(struct tile *tile, struct frame *frames, int limit, int64_t now)
{
    struct binding *binding = tile->ports[ntohs(load16(frames->start + 36))];
    if (unlikely(!binding || (binding->interface && binding->interface != tile->interface) ||
                 frames->start[30] >> 4 == 0xe || !is_ordinary_source(frames->start + 14) ||
                 (load32(frames->start + 12) & 0xffffff) != 0x450008))
        return 0;
    int count = frames->flags & CHECKSUM_GOOD
                    ? measure_run(tile, frames, limit, binding->max_datagram, 0)
                    : measure_run(tile, frames, limit, binding->max_datagram, 1);
    uint64_t flags = (frames->flags & HARDWARE_TIME) | (frames->start[0] & 1) * TO_MANY;
    int most = 0;
    for (struct producer *producer = binding->producers; producer && count; producer = producer->next) {
        if (unlikely(producer->limit - producer->head < count))
            continue;
        if (producer->head == producer->announced) {
            producer->next_touched = tile->touched;
            tile->touched = producer;
        }
        if (producer->stride)
            fill_slots(producer, frames, count, tile->interface, flags, now, 0);
        else
            fill_slots(producer, frames, count, tile->interface, flags, now, 1);
        most = count;
    }
    tile->published += most;
    return count;
}

static void receive_batch(struct tile *tile)
{
    struct queue *queue = tile->queue, was = *queue;
    for (int i = 0; i < BATCH; i++) {
        struct frame *frame = &tile->frames[i];
        frame->chunk = frame->start = was.chunks[(was.position + i) & was.mask];
        __builtin_prefetch(frame->start);
        frame->length = was.length;
        frame->flags = was.flags;
    }
    tile->received += BATCH;
    tile->batches[6]++;
    struct timespec clock;
    clock_gettime(CLOCK_REALTIME, &clock);
    int64_t now = clock.tv_sec * 1000000000 + clock.tv_nsec;

    for (int i = 0, taken; i < BATCH; i += taken ? taken : 1) {
        struct frame *frame = &tile->frames[i];
        taken = frame->flags & UNUSABLE ? 0 : take_run(tile, frame, BATCH - i, now);
        tile->dropped += !taken;
    }

    for (struct producer *producer = tile->touched; producer; producer = producer->next_touched) {
        producer->announced = producer->head;
        atomic_store_explicit(&producer->shown, producer->head, memory_order_release);
    }
    tile->touched = NULL;
    atomic_thread_fence(memory_order_seq_cst);
    for (int i = 0; i < BATCH; i++)
        was.chunks[(was.position + i) & was.mask] = tile->frames[i].chunk;
    queue->position += BATCH;
}

struct tile *peer_open(struct queue *queue, int port, int64_t max_datagram)
{
    struct tile *tile = calloc(1, sizeof *tile);
    tile->queue = queue;
    tile->interface = 1;
    tile->ports[port] = calloc(1, sizeof(struct binding));
    tile->ports[port]->max_datagram = max_datagram;
    return tile;
}

/* The ring that swaps is added first, and so is served last. */
void peer_add_ring(struct tile *tile, int port, struct slot *slots, int64_t depth, uint8_t *base,
                   int64_t stride)
{
    struct producer *producer = aligned_alloc(64, sizeof *producer);
    *producer = (struct producer){.limit = INT64_MAX, .mask = depth - 1, .stride = stride,
                              .slots = slots, .base = base, .next = tile->ports[port]->producers};
    tile->ports[port]->producers = producer;
}

int64_t peer_run(struct tile *tile, int64_t batches)
{
    int64_t before = tile->published;
    while (batches--)
        receive_batch(tile);
    return tile->published - before;
}
