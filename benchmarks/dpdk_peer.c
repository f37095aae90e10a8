/* dpdk_peer EAL-OPTIONS -- DESCRIPTORS FIRST_PORT: DPDK's mlx5 driver, with a rule for 16 ports. For each line
 * on its input it prints the nanoseconds that the work took, or -1 if a packet was missing.
 *
 *   receive N 0    takes N frames, adds up their lengths and gives the buffers back
 *   classify N 0   takes N frames, checks them, and puts each in its port's rte_ring
 *   send N SIZE    posts N frames whose buffers hold them already
 */
#include <rte_ethdev.h>
#include <rte_flow.h>
#include <rte_ring.h>
#include <time.h>

enum { BURST = 64, DEPTH = 4096, SEND_DEPTH = 1024, CHANNELS = 16, AHEAD = 8 };
static struct rte_mempool *pool, *send_pool;
static struct channel { struct rte_ring *ring; unsigned count; void *staged[BURST]; } channels[CHANNELS], *by_port[65536];

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int64_t receive(int wanted)
{
    struct rte_mbuf *frames[BURST];
    int64_t began = now(), bytes = 0;
    for (int count, idle = 0; wanted; wanted -= count) {
        if (!(count = rte_eth_rx_burst(0, 0, frames, BURST)) && ++idle > 100)
            return -1;
        for (int index = 0; index < count; index++)
            bytes += frames[index]->data_len;
        rte_pktmbuf_free_bulk(frames, count);
    }
    return bytes ? now() - began : -1;
}

static uint32_t load16(const char *at) { return rte_be_to_cpu_16(*(const unaligned_uint16_t *)at); }
static uint32_t load32(const char *at) { return rte_be_to_cpu_32(*(const unaligned_uint32_t *)at); }

/* The checks that a tile makes. */
static inline struct channel *channel_of(const struct rte_mbuf *buffer)
{
    const char *frame = rte_pktmbuf_mtod(buffer, const char *);
    uint32_t total = load16(frame + 16), source = load32(frame + 26);
    if (!(buffer->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_GOOD) || load32(frame + 12) >> 8 != 0x080045 ||
        (load32(frame + 20) & 0x3fff00ff) != IPPROTO_UDP || load16(frame + 38) != total - 20 ||
        total < 28 || total + 14 > buffer->data_len || (source >> 24) - 1 >= 223 ||
        source >> 24 == 127 || source == load32(frame + 30))
        return NULL;
    return by_port[load16(frame + 36)];
}

static int64_t classify(int wanted)
{
    struct rte_mbuf *frames[BURST];
    int64_t began = now(), elapsed;
    for (int count, idle = 0; wanted; wanted -= count) {
        if (!(count = rte_eth_rx_burst(0, 0, frames, BURST)) && ++idle > 100)
            return -1;
        for (int index = 0; index < count; index++)
            rte_prefetch0(rte_pktmbuf_mtod(frames[index], void *));
        for (int index = 0; index < count; index++) {
            struct channel *channel = channel_of(frames[index]);
            if (!channel)
                return -1;
            channel->staged[channel->count++] = frames[index];
        }
        for (struct channel *each = channels; each < channels + CHANNELS; each++) {
            if (each->count && !rte_ring_sp_enqueue_bulk(each->ring, each->staged, each->count, NULL))
                return -1;
            each->count = 0;
        }
    }
    elapsed = now() - began;
    for (struct channel *each = channels; each < channels + CHANNELS; each++) /* the consumers' work */
        for (unsigned count; (count = rte_ring_sc_dequeue_burst(each->ring, (void **)frames, BURST, NULL));)
            rte_pktmbuf_free_bulk(frames, count);
    return elapsed;
}

static int64_t send_frames(int wanted, int length)
{
    struct rte_mbuf *frames[BURST];
    int64_t began = now();
    for (; wanted; wanted -= BURST) {
        if (rte_mempool_get_bulk(send_pool, (void **)frames, BURST))
            return -1;
        for (int index = 0; index < BURST; index++)
            frames[index]->pkt_len = frames[index]->data_len = length;
        if (rte_eth_tx_burst(0, 0, frames, BURST) != BURST)
            return -1;
    }
    return now() - began;
}

static int steer(int first)
{
    struct rte_flow_item_udp ports = {.hdr.dst_port = rte_cpu_to_be_16(first)};
    struct rte_flow_item_udp mask = {.hdr.dst_port = rte_cpu_to_be_16(0x10000 - CHANNELS)};
    struct rte_flow_item pattern[] = {{RTE_FLOW_ITEM_TYPE_ETH}, {RTE_FLOW_ITEM_TYPE_IPV4},
                                      {RTE_FLOW_ITEM_TYPE_UDP, &ports, NULL, &mask}, {RTE_FLOW_ITEM_TYPE_END}};
    struct rte_flow_action actions[] = {{RTE_FLOW_ACTION_TYPE_QUEUE, &(struct rte_flow_action_queue){0}},
                                        {RTE_FLOW_ACTION_TYPE_END}};
    for (int index = 0; index < CHANNELS; index++) {
        char name[] = {'a' + index, 0};
        channels[index].ring = rte_ring_create(name, 1024, 0, RING_F_SP_ENQ | RING_F_SC_DEQ);
        by_port[first + index] = &channels[index];
    }
    return !rte_flow_create(0, &(struct rte_flow_attr){.ingress = 1}, pattern, actions, &(struct rte_flow_error){0});
}

int main(int count, char **words)
{
    struct rte_eth_conf settings = {.rxmode.offloads = RTE_ETH_RX_OFFLOAD_CHECKSUM};
    struct rte_eth_dev_info can;
    int first = atoi(words[count - 1]), descriptors = atoi(words[count - 2]), size;
    char word[16];
    if (rte_eal_init(count - 3, words) < 0 || rte_eth_dev_info_get(0, &can))
        return 1;
    settings.txmode.offloads = can.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;
    pool = rte_pktmbuf_pool_create("in", 2 * DEPTH + 1023, 512, 0, RTE_MBUF_DEFAULT_BUF_SIZE, 0);
    send_pool = rte_pktmbuf_pool_create("out", SEND_DEPTH + 1023, 512, 0, RTE_MBUF_DEFAULT_BUF_SIZE, 0);
    if (!pool || !send_pool || rte_flow_isolate(0, 1, &(struct rte_flow_error){0}) ||
        rte_eth_dev_configure(0, 1, 1, &settings) || rte_eth_rx_queue_setup(0, 0, descriptors, 0, NULL, pool) ||
        rte_eth_tx_queue_setup(0, 0, SEND_DEPTH, 0, NULL) || rte_eth_dev_start(0) || steer(first))
        return 1;
    for (puts("ready"); !fflush(stdout) && scanf("%15s %d %d", word, &count, &size) == 3;)
        printf("%ld\n", *word == 'r' ? receive(count) : *word == 'c' ? classify(count) : send_frames(count, size));
    return 0;
}
