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
enum { BATCH = 64, PREFETCH = 8, HEADERS = 42 };
enum { HARDWARE_TIME = 1, TO_MANY = 8, CHECKSUM_GOOD = 1 << 8, UNUSABLE = 3 << 10 };

struct queue { int64_t state[2]; uint8_t **chunks; uint64_t mask, position, length, flags; };
struct frame { uint8_t *chunk, *start; uint32_t length, flags; int64_t timestamp; };
struct slot {
    _Atomic int64_t sequence;
    int64_t timestamp;
    uint32_t chunk, interface;
    uint16_t length, payload, frame_back;
    uint8_t ip_back, flags;
};
struct outlet {
    int64_t head, limit, announced, mask, stride;
    struct slot *slots;
    uint8_t *base;
    struct outlet *next, *next_touched;
    _Alignas(64) _Atomic int64_t shown;
};
struct binding { int64_t interface, max_datagram; struct outlet *outlets; };
struct tile {
    struct queue *queue;
    struct outlet *touched;
    int64_t interface, received, published, dropped, bytes, batches[10];
    struct frame frames[BATCH + PREFETCH];
    struct binding *ports[1 << 16];
};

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

static inline int is_intact(uint64_t total)
{
    total = (total & 0xffffffff) + (total >> 32);
    for (int round = 0; round < 3; round++)
        total = (total & 0xffff) + (total >> 16);
    return total == 0xffff;
}

static inline int checksums_hold(const uint8_t *ip, uint32_t udp_length)
{
    uint64_t pseudo = sum(ip + 12, 8) + htons(17) + htons(udp_length);
    return is_intact(sum(ip, 20)) && (!load16(ip + 26) || is_intact(pseudo + sum(ip + 20, udp_length)));
}

static inline void publish(struct tile *tile, struct outlet *outlet, struct frame *frame,
                           uint32_t length, int64_t now)
{
    int64_t sequence = outlet->head++;
    if (sequence == outlet->announced) {
        outlet->next_touched = tile->touched;
        tile->touched = outlet;
    }
    struct slot *slot = &outlet->slots[sequence & outlet->mask];
    uint8_t *held = outlet->base + ((uint64_t)slot->chunk << 6), *start = frame->start;
    uint8_t flags = (frame->flags & HARDWARE_TIME) | (start[0] & 1) * TO_MANY;
    atomic_store_explicit(&slot->sequence, -1, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    if (outlet->stride) {
        memcpy(held, start, HEADERS + length);
        slot->payload = HEADERS;
    } else {
        slot->chunk = (frame->chunk - outlet->base) >> 6;
        slot->payload = start + HEADERS - frame->chunk;
        frame->chunk = held;
    }
    slot->timestamp = flags & HARDWARE_TIME ? frame->timestamp : now;
    slot->interface = tile->interface;
    slot->length = length;
    slot->frame_back = HEADERS;
    slot->ip_back = 28;
    slot->flags = flags;
    atomic_store_explicit(&slot->sequence, sequence, memory_order_release);
}

static void receive_batch(struct tile *tile)
{
    struct queue *queue = tile->queue, was = *queue;
    for (int i = 0; i < BATCH; i++) {
        struct frame *frame = &tile->frames[i];
        frame->chunk = frame->start = was.chunks[(was.position + i) & was.mask];
        frame->length = was.length;
        frame->flags = was.flags;
    }
    tile->received += BATCH;
    tile->batches[6]++;
    struct timespec clock;
    clock_gettime(CLOCK_REALTIME, &clock);
    int64_t now = clock.tv_sec * 1000000000 + clock.tv_nsec, delivered = 0, bytes = 0;

    for (int i = 0; i < PREFETCH; i++)
        __builtin_prefetch(tile->frames[i].start);
    for (int i = 0; i < BATCH; i++) {
        struct frame *frame = &tile->frames[i];
        __builtin_prefetch(tile->frames[i + PREFETCH].start);
        const uint8_t *ip = frame->start + 14;
        uint32_t total = ntohs(load16(ip + 2)), udp_length = ntohs(load16(ip + 24));
        uint32_t odd = (frame->flags & UNUSABLE) | ((load32(ip - 2) & 0xffffff) ^ 0x450008) |
                       ((load32(ip + 6) & 0xff00ff3f) ^ (17 << 24)) | (udp_length ^ (total - 20));
        if (unlikely(odd || udp_length < 8 || total + 14 > frame->length || ip[12] - 1u >= 223 ||
                     ip[12] == 127 || load32(ip + 12) == load32(ip + 16) || ip[16] >> 4 == 0xe))
            continue;
        struct binding *binding = tile->ports[ntohs(load16(ip + 22))];
        if (unlikely(!binding || (binding->interface && binding->interface != tile->interface) ||
                     udp_length - 8 > binding->max_datagram))
            continue;
        if (!(frame->flags & CHECKSUM_GOOD) && !checksums_hold(ip, udp_length))
            continue;
        int taken = 0;
        for (struct outlet *outlet = binding->outlets; outlet; outlet = outlet->next)
            if (likely(outlet->head < outlet->limit)) {
                publish(tile, outlet, frame, udp_length - 8, now);
                taken = 1;
            }
        delivered += taken;
        bytes += udp_length - 8;
    }

    for (struct outlet *outlet = tile->touched; outlet; outlet = outlet->next_touched) {
        outlet->announced = outlet->head;
        atomic_store_explicit(&outlet->shown, outlet->head, memory_order_release);
    }
    tile->touched = NULL;
    tile->published += delivered;
    tile->dropped += BATCH - delivered;
    tile->bytes += bytes;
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
    struct outlet *outlet = aligned_alloc(64, sizeof *outlet);
    *outlet = (struct outlet){.limit = INT64_MAX, .mask = depth - 1, .stride = stride,
                              .slots = slots, .base = base, .next = tile->ports[port]->outlets};
    tile->ports[port]->outlets = outlet;
}

int64_t peer_run(struct tile *tile, int64_t batches)
{
    int64_t before = tile->published;
    while (batches--)
        receive_batch(tile);
    return tile->published - before;
}
