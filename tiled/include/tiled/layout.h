/* A part of tiled.h, written from tiled/abi/layout.py. See docs/protocol.md. */

#define TILED_MAGIC (0x64656c6974)
#define TILED_LAYOUT_VERSION (2)
#define TILED_POOL (0)
#define TILED_RING (1)
#define TILED_STATUS (2)
#define TILED_CONTROL (3)
#define TILED_CHUNK_SHIFT (6)
#define TILED_SLOT_BUSY (-1)
#define TILED_HARDWARE_TIME (1)
#define TILED_KERNEL_PATH (2)
#define TILED_IPV6 (4)
#define TILED_TO_MANY (8)
#define TILED_SENT (16)
#define TILED_AFTER_LOSS (32)
#define TILED_MAX_DROPS (16)
#define TILED_SEND_ALIGN (16)
#define TILED_SEND_OVERRUN (65792)
#define TILED_HUNG_UP (-1)
#define TILED_SEND_HAS_TOS (0x80000000)
#define TILED_SEND_TOS_SHIFT (23)
#define TILED_PORT_UNREACHABLE (8)
#define TILED_PATH_MTU (9)
#define TILED_PROTOCOL_VERSION (2)
#define TILED_FDS_AT_ONCE (200)
#define TILED_MAX_TILES (64)

struct tiled_header {
    int64_t magic;
    uint32_t version;
    uint32_t kind;
    int64_t size;
    int64_t label_length;
    uint8_t pad32[32];
};

struct tiled_ring {
    struct tiled_header header;
    int64_t depth;
    int64_t stride;
    uint8_t pad80[48];
    int64_t head;
    uint8_t pad136[56];
    int64_t dropped;
    int64_t loss_due;
    uint8_t pad208[48];
};

struct tiled_slot {
    int64_t sequence;
    int64_t timestamp;
    uint32_t chunk;
    uint32_t interface;
    uint16_t length;
    uint16_t payload;
    uint16_t frame_back;
    uint8_t ip_back;
    uint8_t flags;
};

struct tiled_consumer_status {
    struct tiled_header header;
    int64_t tiles;
    int64_t rings;
    int64_t has_cursor;
    int64_t max_datagram;
    int64_t send_ring_size;
    int64_t control_stride;
    int64_t upstream_lost;
    int64_t missed;
    int64_t missed_booked;
    uint8_t pad136[56];
};

struct tiled_tile_status {
    int64_t first_sibling;
    int64_t siblings;
    int64_t placed;
    int64_t cursor;
    int64_t dropped_before;
    int64_t overwritten;
    uint8_t pad48[16];
    int64_t parked;
    uint8_t pad72[56];
    int64_t send_tail;
    int64_t send_taken;
    uint8_t pad144[48];
    int64_t send_dropped[16];
};

struct tiled_consumer_control {
    struct tiled_header header;
    int64_t asleep;
    int64_t futex;
    uint8_t pad80[48];
};

struct tiled_tile_control {
    int64_t cursor;
    int64_t ring_at;
    int64_t wake_at;
    uint8_t pad24[40];
    int64_t send_head;
    uint8_t pad72[56];
};

struct tiled_record {
    int64_t destination_high;
    int64_t destination_low;
    int64_t source_high;
    int64_t source_low;
    uint16_t destination_port;
    uint16_t source_port;
    uint32_t interface;
    int64_t length;
};
