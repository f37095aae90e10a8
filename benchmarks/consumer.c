/* The C consumer: adds up the first eight bytes of each packet. */
#include <tiled.h>

static tiled_channel channel;
static tiled_packet packets[4096];

/* Returns why not, or NULL. */
const char *attach(const char *run_dir, const char *name) {
    tiled_options options = tiled_defaults();
    options.run_dir = run_dir;
    return tiled_attach(&channel, name, &options) ? channel.error : NULL;
}

int64_t add_up(int64_t count, int limit) {
    int64_t total = 0;
    while (count > 0) {
        int taken = tiled_recv_batch(&channel, packets, count < limit ? (int)count : limit, 0);
        if (taken <= 0) return -1;
        for (int index = 0; index < taken; index++) {
            int64_t number;
            if (packets[index].length < sizeof number) return -1;
            memcpy(&number, packets[index].payload, sizeof number);
            total += number;
        }
        count -= taken;
    }
    return total;
}

void detach(void) { tiled_close(&channel); }
