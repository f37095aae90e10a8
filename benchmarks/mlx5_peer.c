/* The tile's work for each packet, in C over libmlx5: its classic calls, with request lists built
 * beforehand, or its extended ones. It works in batches, and asks for one completion in each. Each
 * timed function returns nanoseconds, or -1 if a packet was missing. */
#include <arpa/inet.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BATCH = 64, HEADERS = 42, AHEAD = 8, HUGE_PAGE = 2 << 20 };

struct slot { int64_t sequence, timestamp; uint32_t chunk, interface; uint64_t shape; };
struct ring { int64_t head, limit, mask, max_datagram, announced; struct slot *slots; };
struct record { uint64_t key[5]; int64_t length; char payload[]; };

struct peer {
    struct ibv_qp *qp;
    struct ibv_qp_ex *extended; /* NULL for the classic calls */
    struct ibv_cq *received, *sent;
    char *pool, *buffers;
    int64_t depth, stride, posted, packets, bytes;
    uint64_t spare;
    struct ring ring, *by_port[65536];
    uint64_t key[5];
    char template[64];
    struct ibv_wc done[BATCH + AHEAD];
    struct ibv_recv_wr receives[BATCH];
    struct ibv_send_wr sends[BATCH];
    struct ibv_sge to_fill[BATCH], to_send[BATCH];
};

static int64_t now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void post_receives(struct peer *peer, int count)
{
    struct ibv_recv_wr *refused, *last = &peer->receives[count - 1];
    last->next = NULL;
    if (ibv_post_recv(peer->qp, peer->receives, &refused))
        abort();
    last->next = last + 1;
}

static void give_chunk(struct peer *peer, int index, uint64_t chunk)
{
    peer->receives[index].wr_id = peer->to_fill[index].addr = chunk;
}

/* For both sides' pools, as the daemon's are by default. */
void *huge_pages(size_t size)
{
    size = (size + HUGE_PAGE - 1) & -HUGE_PAGE;
    void *start = aligned_alloc(HUGE_PAGE, size);
    madvise(start, size, MADV_HUGEPAGE);
    return memset(start, 0, size);
}

struct peer *peer_open(int64_t depth, int64_t stride, int64_t port, const char *template,
                       int64_t extended)
{
    struct peer *peer = calloc(1, sizeof *peer);
    struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
    struct ibv_pd *domain = ibv_alloc_pd(context);
    size_t size = (3 * depth + 1) * stride;
    peer->pool = huge_pages(size);
    peer->buffers = peer->pool + 2 * depth * stride;
    peer->spare = (uint64_t)peer->pool + 3 * depth * stride;
    peer->depth = depth;
    peer->stride = stride;
    memcpy(peer->template, template, HEADERS);
    uint32_t key = ibv_reg_mr(domain, peer->pool, size, IBV_ACCESS_LOCAL_WRITE)->lkey;

    peer->received = ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){
        .cqe = depth - 1, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN}));
    peer->sent = ibv_create_cq(context, depth - 1, NULL, NULL, 0);
    peer->qp = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .send_cq = peer->sent, .recv_cq = peer->received, .cap = {depth, depth, 1, 1},
        .qp_type = IBV_QPT_RAW_PACKET, .pd = domain, .send_ops_flags = IBV_QP_EX_WITH_SEND,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0)});
    peer->extended = extended ? ibv_qp_to_qp_ex(peer->qp) : NULL;
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        ibv_modify_qp(peer->qp, &(struct ibv_qp_attr){.qp_state = state, .port_num = 1},
                      IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0));

    for (int index = 0; index < BATCH; index++) {
        peer->to_fill[index] = peer->to_send[index] = (struct ibv_sge){0, stride, key};
        peer->receives[index] = (struct ibv_recv_wr){
            .next = &peer->receives[index + 1], .sg_list = &peer->to_fill[index], .num_sge = 1};
        peer->sends[index] = (struct ibv_send_wr){
            .next = &peer->sends[index + 1], .sg_list = &peer->to_send[index], .num_sge = 1,
            .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_IP_CSUM};
    }
    peer->sends[BATCH - 1].next = NULL;
    peer->sends[BATCH - 1].send_flags |= IBV_SEND_SIGNALED;

    peer->ring = (struct ring){0, INT64_MAX, depth - 1, stride, 0, calloc(depth, sizeof(struct slot))};
    peer->by_port[port] = &peer->ring;
    for (int64_t index = 0; index < depth; index++) {
        peer->ring.slots[index].chunk = (depth + index) * stride / 64;
        give_chunk(peer, 0, (uint64_t)peer->pool + index * stride);
        post_receives(peer, 1);
    }
    struct { struct ibv_flow_attr head; struct ibv_flow_spec_tcp_udp udp; } rule = {
        {.size = sizeof rule, .num_of_specs = 1, .port = 1},
        {IBV_FLOW_SPEC_UDP, sizeof rule.udp, {.dst_port = htons(port)}, {.dst_port = 0xffff}}};
    return ibv_create_flow(peer->qp, &rule.head) ? peer : NULL;
}

static uint32_t load16(const char *at) { uint16_t word; memcpy(&word, at, 2); return ntohs(word); }
static uint32_t load32(const char *at) { uint32_t word; memcpy(&word, at, 4); return ntohl(word); }
static void store16(char *at, uint16_t word) { word = htons(word); memcpy(at, &word, 2); }

/* Validate, find the channel, and swap the chunk into its ring. Returns the chunk that is free. */
static inline uint64_t publish(struct peer *peer, const struct ibv_wc *done, int64_t time)
{
    char *frame = (char *)done->wr_id;
    int64_t total = load16(frame + 16), length = total - 28;
    uint32_t source = load32(frame + 26);
    if (done->status || !(done->wc_flags & IBV_WC_IP_CSUM_OK) || load32(frame + 12) >> 8 != 0x080045 ||
        (load32(frame + 20) & 0x3fff00ff) != IPPROTO_UDP || load16(frame + 38) != total - 20 ||
        length < 0 || total + 14 > done->byte_len || (source >> 24) - 1 >= 223 ||
        source >> 24 == 127 || source == load32(frame + 30))
        return done->wr_id;
    struct ring *ring = peer->by_port[load16(frame + 36)];
    if (!ring || length > ring->max_datagram || ring->head >= ring->limit)
        return done->wr_id;
    int64_t sequence = ring->head++;
    struct slot *slot = &ring->slots[sequence & ring->mask];
    uint64_t evicted = (uint64_t)peer->pool + 64 * (uint64_t)slot->chunk;
    __atomic_store_n(&slot->sequence, -1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    slot->timestamp = time;
    slot->chunk = (frame - peer->pool) / 64;
    slot->interface = 2;
    slot->shape = length | HEADERS << 16 | (uint64_t)HEADERS << 32 | 28UL << 48 |
                  (uint64_t)(frame[0] & 1) << 56;
    __atomic_store_n(&slot->sequence, sequence, __ATOMIC_RELEASE);
    peer->packets++;
    peer->bytes += length;
    return evicted;
}

static inline int poll_receives(struct peer *peer)
{
    struct ibv_cq_ex *queue = (struct ibv_cq_ex *)peer->received;
    int count = 0;
    if (!peer->extended)
        return ibv_poll_cq(peer->received, BATCH, peer->done);
    if (ibv_start_poll(queue, &(struct ibv_poll_cq_attr){0}))
        return 0;
    do {
        struct ibv_wc *done = &peer->done[count];
        done->wr_id = queue->wr_id, done->status = queue->status;
        done->byte_len = ibv_wc_read_byte_len(queue), done->wc_flags = ibv_wc_read_wc_flags(queue);
    } while (++count < BATCH && !ibv_next_poll(queue));
    ibv_end_poll(queue);
    return count;
}

int64_t receive_to_ring(struct peer *peer)
{
    int64_t before = peer->packets, began = now(CLOCK_MONOTONIC);
    for (int count; (count = poll_receives(peer)) > 0;) {
        int64_t time = now(CLOCK_REALTIME);
        for (int index = 0; index < AHEAD; index++)
            __builtin_prefetch((void *)peer->done[index].wr_id);
        for (int index = 0; index < count; index++) {
            __builtin_prefetch((void *)peer->done[index + AHEAD].wr_id);
            give_chunk(peer, index, publish(peer, &peer->done[index], time));
        }
        __atomic_store_n(&peer->ring.announced, peer->ring.head, __ATOMIC_RELEASE);
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        post_receives(peer, count);
    }
    return peer->packets - before == peer->depth ? now(CLOCK_MONOTONIC) - began : -1;
}

/* The queues alone: add up the lengths, and give the card another chunk for each. */
int64_t receive_only(struct peer *peer)
{
    int64_t packets = 0, bytes = 0, began = now(CLOCK_MONOTONIC);
    uint64_t spare = peer->spare;
    for (int count; (count = poll_receives(peer)) > 0; packets += count) {
        for (int index = 0; index < count; index++) {
            bytes += peer->done[index].byte_len;
            give_chunk(peer, index, spare);
            spare = peer->done[index].wr_id;
        }
        post_receives(peer, count);
    }
    peer->spare = spare;
    return packets == peer->depth && bytes ? now(CLOCK_MONOTONIC) - began : -1;
}

static inline char *next_buffer(struct peer *peer, int index, int64_t length)
{
    char *frame = peer->buffers + (peer->posted++ & (peer->depth - 1)) * peer->stride;
    peer->to_send[index].addr = (uint64_t)frame;
    peer->to_send[index].length = length;
    return frame;
}

static inline void post_sends(struct peer *peer)
{
    struct ibv_send_wr *refused;
    if (peer->extended) {
        ibv_wr_start(peer->extended);
        for (int index = 0; index < BATCH; index++) {
            const struct ibv_sge *frame = &peer->to_send[index];
            peer->extended->wr_flags = peer->sends[index].send_flags;
            ibv_wr_send(peer->extended);
            ibv_wr_set_sge(peer->extended, frame->lkey, frame->addr, frame->length);
        }
    }
    if (peer->extended ? ibv_wr_complete(peer->extended) : ibv_post_send(peer->qp, peer->sends, &refused))
        abort();
    ibv_poll_cq(peer->sent, 1, peer->done);
}

/* `count` records of one flow, in a ring that they do not fill. */
int64_t ring_to_send(struct peer *peer, const char *ring, int64_t count)
{
    int64_t began = now(CLOCK_MONOTONIC);
    memcpy(peer->key, ring, sizeof peer->key);
    for (int64_t sent = 0; sent < count; sent += BATCH) {
        for (int index = 0; index < BATCH; index++) {
            const struct record *record = (const struct record *)ring;
            int64_t length = __atomic_load_n(&record->length, __ATOMIC_RELAXED);
            if ((uint64_t)length > (uint64_t)peer->stride - HEADERS ||
                memcmp(record->key, peer->key, sizeof peer->key))
                return -1;
            char *frame = next_buffer(peer, index, HEADERS + length);
            memcpy(frame, peer->template, 64);
            if (length <= 64)
                memcpy(frame + HEADERS, record->payload, 64);
            else
                memcpy(frame + HEADERS, record->payload, length);
            store16(frame + 16, 28 + length);
            store16(frame + 38, 8 + length);
            peer->bytes += length;
            ring += (sizeof *record + length + 15) & -16;
        }
        post_sends(peer);
    }
    return now(CLOCK_MONOTONIC) - began;
}

/* The queues alone: the buffers hold their frames already. */
int64_t send_only(struct peer *peer, int64_t length, int64_t count)
{
    int64_t began = now(CLOCK_MONOTONIC);
    for (int64_t sent = 0; sent < count; sent += BATCH) {
        for (int index = 0; index < BATCH; index++)
            next_buffer(peer, index, length);
        post_sends(peer);
    }
    return now(CLOCK_MONOTONIC) - began;
}

int64_t complete_sends(struct peer *peer, int64_t count)
{
    int64_t began = now(CLOCK_MONOTONIC);
    int found = ibv_poll_cq(peer->sent, BATCH, peer->done);
    int64_t elapsed = now(CLOCK_MONOTONIC) - began;
    return found == count / BATCH && !peer->done[found - 1].status ? elapsed : -1;
}

/* Both sides' queues are refilled here, between two timings, from what the model left in them. */
struct replay {
    struct mlx5_cqe64 *received, *sent;
    char *requests;
    __be32 *record;
    int64_t depth, consumed, produced, blocks;
};

void peer_replay(struct peer *peer, struct replay *replay)
{
    struct mlx5dv_cq received = {0}, sent = {0};
    struct mlx5dv_qp qp = {0};
    mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {peer->received, &received}}, MLX5DV_OBJ_CQ);
    mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {peer->sent, &sent}, .qp = {peer->qp, &qp}},
                    MLX5DV_OBJ_CQ | MLX5DV_OBJ_QP);
    *replay = (struct replay){received.buf, sent.buf, qp.sq.buf, &qp.dbrec[MLX5_SND_DBR],
                              peer->depth, peer->posted, ntohl(sent.dbrec[0]), qp.sq.wqe_cnt};
}

/* The same frames again: every chunk holds one by now. */
void replay_receives(struct replay *replay)
{
    for (struct mlx5_cqe64 *entry = replay->received; entry < replay->received + replay->depth; entry++) {
        entry->wqe_counter = htons(ntohs(entry->wqe_counter) + replay->depth);
        entry->op_own ^= MLX5_CQE_OWNER_MASK;
    }
}

/* Complete all that the record names. Returns how many frames that was. */
int64_t replay_sends(struct replay *replay)
{
    int64_t frames = 0, mask = replay->depth - 1;
    for (; (replay->consumed & 0xffff) != ntohl(*replay->record); frames++) {
        struct mlx5_wqe_ctrl_seg *request = (void *)(replay->requests + 64 * (replay->consumed % replay->blocks));
        if (request->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
            struct mlx5_cqe64 *entry = &replay->sent[replay->produced & mask];
            *entry = replay->sent[0];
            entry->wqe_counter = htons(replay->consumed);
            entry->op_own = MLX5_CQE_REQ << 4 | !!(replay->produced++ & replay->depth);
        }
        replay->consumed += ((ntohl(request->qpn_ds) & 0x3f) + 3) / 4;
    }
    return frames;
}
