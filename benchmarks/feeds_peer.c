/* A MoldUDP64 handler for two lines, as one would write it for that format alone. */
#include <tiled.h>

enum { BATCH = 1024, AHEAD = 6, HELD = 4096, MESSAGES = 4096, HEADER = 20, HOLD_NS = 100000000 };

typedef struct {
    tiled_channel channel;
    tiled_packet packets[BATCH];
    int next, count;
} line;

typedef struct {
    const uint8_t *start;
    int64_t timestamp, sequence;
    int length;
} message;

typedef struct {
    int64_t timestamp, sequence;
    int length;
    uint8_t bytes[1472];
} held_packet;

static line lines[2];
static message messages[MESSAGES + 1472];
static held_packet held[HELD];
static int message_count, held_count;
static int64_t expected = 1, total;
static uint8_t session[10] = "SESSION001";

static unsigned be16(const uint8_t *at) { return (unsigned)at[0] << 8 | at[1]; }

static int64_t be64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return (int64_t)__builtin_bswap64(word);
}

static void consume(void) {
    for (int index = 0; index < message_count; index++) total += messages[index].length;
    message_count = 0;
}

static void split(const uint8_t *packet, int length, int64_t sequence, int64_t timestamp) {
    const uint8_t *at = packet + HEADER, *end = packet + length;
    int64_t after = sequence + be16(packet + 18);
    int count = message_count;
    if (after <= expected) return;
    for (; sequence < after; sequence++) {
        if (at + 2 > end || at + 2 + be16(at) > end) return;
        if (sequence >= expected)
            messages[count++] = (message){at + 2, timestamp, sequence, (int)be16(at)};
        at += 2 + be16(at);
    }
    message_count = count;
    expected = after;
}

static void serve_held(int64_t now) {
    while (held_count) {
        held_packet *lowest = held;
        for (int index = 1; index < held_count; index++)
            if (held[index].sequence < lowest->sequence) lowest = &held[index];
        if (lowest->sequence > expected) {
            if (now - lowest->timestamp < HOLD_NS && held_count < HELD) return;
            expected = lowest->sequence;
        }
        split(lowest->bytes, lowest->length, lowest->sequence, lowest->timestamp);
        consume();
        if (lowest != &held[--held_count]) *lowest = held[held_count];
    }
}

static const tiled_packet *peek(line *from) {
    if (from->next == from->count) {
        consume(); /* the messages point into the batch */
        from->next = 0;
        from->count = tiled_recv_batch(&from->channel, from->packets, BATCH, 0);
    }
    return from->next < from->count ? &from->packets[from->next] : NULL;
}

int open_lines(const char *run_dir, const char *a, const char *b) {
    tiled_options options = tiled_defaults();
    options.run_dir = run_dir;
    return tiled_attach(&lines[0].channel, a, &options) |
           tiled_attach(&lines[1].channel, b, &options);
}

/* Returns the bytes of the messages in the backlog. */
int drain(int wanted) {
    for (total = 0; total < wanted;) {
        const tiled_packet *a = peek(&lines[0]), *b = peek(&lines[1]);
        int is_b = !a || (b && b->timestamp < a->timestamp);
        const tiled_packet *packet = is_b ? b : a;
        if (!packet) break;
        if (++lines[is_b].next + AHEAD < lines[is_b].count)
            for (int at = 0; at < 256; at += 64)
                __builtin_prefetch(packet[AHEAD].payload + (at < packet[AHEAD].length ? at : 0));
        if (packet->length < HEADER || memcmp(packet->payload, session, sizeof session)) continue;
        int64_t sequence = be64(packet->payload + 10);
        if (sequence <= expected) {
            split(packet->payload, packet->length, sequence, packet->timestamp);
        } else {
            held_packet *kept = &held[held_count++];
            kept->timestamp = packet->timestamp;
            kept->sequence = sequence;
            memcpy(kept->bytes, packet->payload, (size_t)(kept->length = packet->length));
        }
        serve_held(packet->timestamp);
        if (message_count >= MESSAGES) consume();
    }
    return (int)total;
}
