/* Stands in for the virtual NIC between two timings, so that a driver's caches stay warm.
 *
 * It keeps the completions that the model wrote for one lap of frames, and writes them again
 * further round the queue. The frames are those that earlier laps left in the buffers.
 */
#include <arpa/inet.h>
#include <infiniband/mlx5dv.h>

enum { LAP = 1024, COMPRESSED = 3 << 2, MINIS_IN_A_SLOT = 8, MULTI_PACKET = 0x29 };

struct receives {
    struct mlx5_cqe64 *entries;
    int64_t count, has_strides, produced;
};

struct sends {
    struct mlx5_cqe64 *entries;
    struct mlx5_wqe_data_seg *segments;
    __be32 *record;
    int64_t count, blocks, produced, consumed;
};

static struct mlx5_cqe64 kept[LAP];

static int frames_of(const struct mlx5_cqe64 *entry)
{
    return (entry->op_own & COMPRESSED) == COMPRESSED ? ntohl(entry->byte_cnt) : 1;
}

static struct mlx5_cqe64 *slot(const struct receives *queue, int ahead)
{
    return &queue->entries[(queue->produced + ahead) & (queue->count - 1)];
}

static int owner(const struct receives *queue, int ahead)
{
    return !!((queue->produced + ahead) & queue->count);
}

/* Call it before the driver reads a lap. Returns 0 while the model has not written all of it. */
int keep_receives(struct receives *queue)
{
    for (int at = 0; at < LAP; at += frames_of(slot(queue, at))) {
        int op_own = __atomic_load_n(&slot(queue, at)->op_own, __ATOMIC_ACQUIRE);
        if (op_own >> 4 != MLX5_CQE_RESP_SEND || (op_own & MLX5_CQE_OWNER_MASK) != owner(queue, at))
            return 0;
    }
    for (int at = 0; at < LAP; at++)
        kept[at] = *slot(queue, at);
    queue->produced += LAP;
    return 1;
}

/* As a card does, it writes only a session's title and its arrays of mini entries. */
void replay_receives(struct receives *queue)
{
    for (int at = 0, frames; at < LAP; at += frames) {
        struct mlx5_cqe64 *title = &kept[at];
        frames = frames_of(title);
        if (!queue->has_strides) /* with them, this is the stride's index, the same on each lap */
            title->wqe_counter = htons(queue->produced + at);
        title->op_own = (title->op_own & ~MLX5_CQE_OWNER_MASK) | owner(queue, at);
        *slot(queue, at) = *title;
        for (int minis = 1; minis < frames; minis = (minis + MINIS_IN_A_SLOT) & -MINIS_IN_A_SLOT)
            *slot(queue, at + minis) = kept[at + minis];
    }
    queue->produced += LAP;
}

/* A multi-packet request has two segments, and then each frame's address or its bytes. */
static int frames_in_request(const struct sends *queue, int segments)
{
    int frames = 0;
    for (int at = 2; at < segments; frames++) {
        uint32_t size = ntohl(queue->segments[(4 * queue->consumed + at) % (4 * queue->blocks)].byte_count);
        at += size & MLX5_INLINE_SEG ? ((size & ~MLX5_INLINE_SEG) + 4 + 15) / 16 : 1;
    }
    return frames;
}

/* Returns how many frames were posted since the last call. It completes them, unless the model does. */
int follow_sends(struct sends *queue, int completes)
{
    int frames = 0;
    while ((queue->consumed ^ ntohl(*queue->record)) & 0xffff) {
        struct mlx5_wqe_ctrl_seg *request = (void *)&queue->segments[4 * (queue->consumed % queue->blocks)];
        int segments = ntohl(request->qpn_ds) & 0x3f, opcode = ntohl(request->opmod_idx_opcode) & 0xff;
        frames += opcode == MULTI_PACKET ? frames_in_request(queue, segments) : opcode == MLX5_OPCODE_SEND;
        if (request->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
            struct mlx5_cqe64 *entry = &queue->entries[queue->produced & (queue->count - 1)];
            if (completes) {
                entry->wqe_counter = htons(queue->consumed);
                entry->op_own = MLX5_CQE_REQ << 4 | !!(queue->produced & queue->count);
            }
            queue->produced++;
        }
        queue->consumed += (segments + 3) / 4;
    }
    return frames;
}
