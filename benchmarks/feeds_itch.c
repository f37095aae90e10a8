/* Decodes the types of ITCH message that the benchmark sends, each into a table of packed rows. */
#include <stdint.h>
#include <string.h>

typedef struct {
    const uint8_t *start;
    int64_t timestamp, sequence;
    uint16_t length, line, back, stream;
} message;

#define NUMBER(bits)                                         \
    do {                                                     \
        uint##bits##_t value;                                \
        memcpy(&value, from, sizeof value);                  \
        value = __builtin_bswap##bits(value);                \
        memcpy(to, &value, sizeof value);                    \
        from += sizeof value, to += sizeof value;            \
    } while (0)
#define TEXT(bytes) (memcpy(to, from, bytes), from += bytes, to += bytes)
#define ORDER NUMBER(64); TEXT(1); NUMBER(32); TEXT(8); NUMBER(32)

static const uint8_t lengths[128] = {['A'] = 36, ['F'] = 40, ['P'] = 44, ['D'] = 19, ['U'] = 35,
                                     ['E'] = 31, ['C'] = 36, ['X'] = 23, ['I'] = 50, ['L'] = 26};

/* The table of type T starts at tables + T * stride. Returns how many were short or unknown. */
int decode(const message *messages, int count, uint8_t *tables, int stride) {
    uint8_t *ends[128];
    int skipped = 0;
    for (long kind = 0; kind < 128; kind++) ends[kind] = tables + kind * stride;
    for (int64_t index = 0; index < count; index++) {
        const uint8_t *from = messages[index].start;
        unsigned kind = *from++;
        if (kind >= 128 || !lengths[kind] || messages[index].length < lengths[kind]) {
            skipped++;
            continue;
        }
        uint8_t *to = ends[kind];
        uint64_t time;
        memcpy(to, &index, 8), to += 8;
        NUMBER(16); NUMBER(16);
        memcpy(&time, from, 8), time = __builtin_bswap64(time) >> 16, from += 6;
        memcpy(to, &time, 8), to += 8;
        switch (kind) {
        case 'A': ORDER; break;
        case 'F': ORDER; TEXT(4); break;
        case 'P': ORDER; NUMBER(64); break;
        case 'D': NUMBER(64); break;
        case 'U': NUMBER(64); NUMBER(64); NUMBER(32); NUMBER(32); break;
        case 'E': NUMBER(64); NUMBER(32); NUMBER(64); break;
        case 'C': NUMBER(64); NUMBER(32); NUMBER(64); TEXT(1); NUMBER(32); break;
        case 'X': NUMBER(64); NUMBER(32); break;
        case 'I': NUMBER(64); NUMBER(64); TEXT(9); NUMBER(32); NUMBER(32); NUMBER(32); TEXT(2); break;
        case 'L': TEXT(15); break;
        }
        ends[kind] = to;
    }
    return skipped;
}
