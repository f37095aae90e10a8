/* dpdk_peer EAL-OPTIONS -- DESCRIPTORS STRIDES FIRST_PORT: DPDK's mlx5 driver, with a rule for 16 ports.
 * It answers each line on its input with a number. A time is in nanoseconds, or -1 if a frame was missing.
 *
 *   keep 0 0             1 once the model has written a lap's completions, which it then keeps
 *   classify REPLAYS 0   the time to take a lap's frames, check them, and put each in its port's rte_ring
 *   echo REPLAYS 0       the time to take a lap's frames, swap their ends, and send them back
 *   send REPLAYS SIZE    the time to post frames whose buffers hold them already
 *
 * With REPLAYS, it is the median of so many laps, for which mlx5_replay.c does the card's part.
 */
#include <dlfcn.h>
#include <rte_ethdev.h>
#include <rte_flow.h>
#include <rte_ring.h>
#include <time.h>

#include "mlx5_replay.c"

enum { BURST = 64, SEND_DEPTH = 1024, SENDS = 768, CHANNELS = 16 };
static struct receives receives;
static struct sends sends;
static struct rte_mempool *pool, *send_pool;
static struct channel { struct rte_ring *ring; unsigned count; void *staged[BURST]; } channels[CHANNELS], *by_port[65536];

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* The driver asks libmlx5 where its queues are, and so tells us. */
int mlx5dv_init_obj(struct mlx5dv_obj *object, uint64_t kinds)
{
    __typeof__(&mlx5dv_init_obj) real = dlsym(dlopen("libmlx5.so.1", RTLD_NOW), "mlx5dv_init_obj");
    int error = real(object, kinds);
    if (error || !(kinds & MLX5DV_OBJ_CQ))
        return error;
    struct mlx5dv_cq *cq = object->cq.out;
    if (kinds & MLX5DV_OBJ_QP) {
        struct mlx5dv_qp *qp = object->qp.out;
        sends = (struct sends){cq->buf, qp->sq.buf, &qp->dbrec[MLX5_SND_DBR], cq->cqe_cnt, qp->sq.wqe_cnt};
    } else {
        receives.entries = cq->buf;
        receives.count = cq->cqe_cnt;
    }
    return 0;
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

static int64_t classify(int replays)
{
    struct rte_mbuf *frames[BURST];
    if (replays)
        replay_receives(&receives);
    int64_t began = now(), elapsed;
    for (int count, idle = 0, wanted = LAP; wanted; wanted -= count) {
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

static int64_t send_frames(int replays, int length)
{
    struct rte_mbuf *frames[BURST];
    int64_t began = now();
    for (int wanted = SENDS; wanted; wanted -= BURST) {
        if (rte_mempool_get_bulk(send_pool, (void **)frames, BURST))
            return -1;
        for (int index = 0; index < BURST; index++)
            frames[index]->pkt_len = frames[index]->data_len = length;
        if (rte_eth_tx_burst(0, 0, frames, BURST) != BURST)
            return -1;
    }
    int64_t elapsed = now() - began;
    return follow_sends(&sends, replays) == SENDS ? elapsed : -1;
}

static inline void swap(char *one, int size)
{
    char kept[6];
    memcpy(kept, one, size);
    memcpy(one, one + size, size);
    memcpy(one + size, kept, size);
}

/* In two halves, between which the card's part is done. */
static int64_t echo(void)
{
    struct rte_mbuf *frames[BURST];
    int64_t elapsed = 0;
    replay_receives(&receives);
    for (int half = 0; half < 2; half++) {
        int64_t began = now();
        for (int count, idle = 0, wanted = LAP / 2; wanted; wanted -= count) {
            if (!(count = rte_eth_rx_burst(0, 0, frames, RTE_MIN(wanted, BURST))) && ++idle > 100)
                return -1;
            for (int index = 0; index < count; index++)
                rte_prefetch0(rte_pktmbuf_mtod(frames[index], void *));
            for (int index = 0; index < count; index++) {
                char *frame = rte_pktmbuf_mtod(frames[index], char *);
                swap(frame, 6), swap(frame + 26, 4), swap(frame + 34, 2);
            }
            if (rte_eth_tx_burst(0, 0, frames, count) != count)
                return -1;
        }
        elapsed += now() - began;
        if (follow_sends(&sends, 1) != LAP / 2)
            return -1;
    }
    return elapsed;
}

static int by_value(const void *left, const void *right)
{
    return (*(int64_t *)left > *(int64_t *)right) - (*(int64_t *)left < *(int64_t *)right);
}

/* Of so many replayed laps, or of one that the model serves. */
static int64_t median_lap(char work, int replays, int length)
{
    int laps = replays ?: 1;
    int64_t times[laps];
    for (int lap = 0; lap < laps; lap++)
        if ((times[lap] = work == 's' ? send_frames(replays, length) : work == 'e' ? echo() : classify(replays)) < 0)
            return -1;
    qsort(times, laps, sizeof *times, by_value);
    return times[laps / 2];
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
        channels[index].ring = rte_ring_create(name, index ? LAP : 2 * LAP, 0, RING_F_SP_ENQ | RING_F_SC_DEQ);
        by_port[first + index] = &channels[index];
    }
    return !rte_flow_create(0, &(struct rte_flow_attr){.ingress = 1}, pattern, actions, &(struct rte_flow_error){0});
}

int main(int count, char **words)
{
    struct rte_eth_conf settings = {.rxmode.offloads = RTE_ETH_RX_OFFLOAD_CHECKSUM};
    struct rte_eth_dev_info can;
    int first = atoi(words[count - 1]), descriptors = atoi(words[count - 3]), size;
    char word[16];
    receives.has_strides = atoi(words[count - 2]);
    if (rte_eal_init(count - 4, words) < 0 || rte_eth_dev_info_get(0, &can))
        return 1;
    settings.txmode.offloads = can.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;
    pool = rte_pktmbuf_pool_create("in", descriptors + LAP + 1023, 512, 0, RTE_MBUF_DEFAULT_BUF_SIZE, 0);
    send_pool = rte_pktmbuf_pool_create("out", SEND_DEPTH + 1023, 512, 0, RTE_MBUF_DEFAULT_BUF_SIZE, 0);
    if (!pool || !send_pool || rte_flow_isolate(0, 1, &(struct rte_flow_error){0}) ||
        rte_eth_dev_configure(0, 1, 1, &settings) || rte_eth_rx_queue_setup(0, 0, descriptors, 0, NULL, pool) ||
        rte_eth_tx_queue_setup(0, 0, SEND_DEPTH, 0, NULL) || rte_eth_dev_start(0) || steer(first))
        return 1;
    for (puts("ready"); !fflush(stdout) && scanf("%15s %d %d", word, &count, &size) == 3;)
        printf("%ld\n", *word == 'k' ? keep_receives(&receives) : median_lap(*word, count, size));
    return 0;
}
