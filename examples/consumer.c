/* Answers every datagram with itself, and on Ctrl-C says how many there were.
 *
 *     cc -O2 -I"$(tiled include-dir)" examples/consumer.c -o consumer
 *     ./consumer CHANNEL
 */
#include <tiled.h>

#include <inttypes.h>
#include <signal.h>

enum { BATCH = 256, TIMEOUT_MS = 200 };

static volatile sig_atomic_t is_stopping;

static void stop(int number) { is_stopping = number; }

int main(int argc, char **argv) {
    tiled_channel channel;
    tiled_packet packets[BATCH];
    int64_t answered = 0;
    int result = 0;

    if (argc != 2) {
        fprintf(stderr, "usage: %s CHANNEL\n", argv[0]);
        return 2;
    }
    if (tiled_attach(&channel, argv[1], NULL) < 0) {
        fprintf(stderr, "%s\n", channel.error);
        return 1;
    }
    signal(SIGINT, stop);
    printf("echoing on port %d\n", channel.port);
    fflush(stdout);

    while (!is_stopping && result >= 0) {
        int count = result = tiled_recv_batch(&channel, packets, BATCH, TIMEOUT_MS);
        for (int index = 0; index < count && result >= 0; index++) {
            const tiled_packet *packet = &packets[index];
            /* With TILED_MORE, the next receive hands all the answers to the tile at once. */
            result = tiled_reply(&channel, packet, packet->payload, packet->length, TILED_MORE,
                                 TILED_FOR_EVER);
            answered += result == 0;
        }
    }
    if (!is_stopping) fprintf(stderr, "%s\n", channel.error);
    printf("%" PRId64 " answered, %" PRId64 " lost\n", answered, tiled_lost(&channel));
    tiled_close(&channel);
    return !is_stopping;
}
