/* A client of the tiled daemon, for C99 and C++11 with GCC or Clang. There is nothing to link:
 *
 *     cc -I"$(tiled include-dir)" consumer.c
 *
 * Functions that can fail return minus an errno, and leave the cause and the cure in
 * `channel->error`. A time-out is in milliseconds: 0 polls, and TILED_FOR_EVER waits. A signal ends
 * a wait with -EINTR. One thread uses a channel at a time. In the child of a fork it is closed.
 */
#ifndef TILED_H
#define TILED_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#ifndef MAP_POPULATE
#error "include tiled.h before other headers, or compile with -D_GNU_SOURCE"
#endif

#include "tiled/layout.h"
#include "tiled/states.h"

/* Define this as nothing in one file, to get functions that another language can link to. */
#ifndef TILED_API
#define TILED_API static inline
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define TILED_FOR_EVER (-1)
#define TILED_NO_SHARD (-1)
#define TILED_MORE 1 /* may be held back until a send without this flag, a receive or a flush */

typedef enum { TILED_CONSUMER, TILED_OBSERVER, TILED_SENDER } tiled_role;

typedef struct {
    const char *run_dir; /* NULL: TILED_RUN_DIR, else the usual */
    const char *name;    /* resume where this name stopped */
    int shard;
    tiled_role role;
    int timeout_ms;   /* how long to wait for a daemon now */
    int reconnect_ms; /* and in an outage, before -ECONNRESET */
} tiled_options;

/* Its bytes are valid until the next tiled_recv_batch, tiled_release or tiled_close. */
typedef struct {
    const uint8_t *payload;
    int64_t timestamp; /* nanoseconds since the epoch */
    uint32_t interface;
    uint16_t length;
    uint16_t frame_back; /* the Ethernet header is at payload - frame_back */
    uint8_t ip_back;     /* and the IP header at payload - ip_back */
    uint8_t flags;       /* TILED_ and HARDWARE_TIME, KERNEL_PATH, IPV6, TO_MANY or AFTER_LOSS */
    uint8_t first_tile;  /* of the interface that it came in on */
} tiled_packet;

/* A peer, and our end. Hosts are in network order, IPv4 as ::ffff:a.b.c.d; ports are numbers. */
typedef struct {
    uint8_t host[16];
    uint8_t local_host[16]; /* zeros: the route's address */
    uint16_t port;
    uint16_t local_port; /* 0: the channel's first port */
    uint32_t scope;      /* the interface of a link-local host */
    uint32_t first_tile;
} tiled_address;

typedef struct {
    char error[512];
    int64_t max_datagram;
    int64_t outages;
    uint16_t port; /* the channel's first */
    struct tiled_state *state;
} tiled_channel;

TILED_API tiled_options tiled_defaults(void);

/* `options` may be NULL. After a failure there is nothing to close. */
TILED_API int tiled_attach(tiled_channel *channel, const char *name, const tiled_options *options);

/* Opens a channel of one's own, gone when it is closed. Port 0 picks a free one. `keys` is NULL, or
 * those of a [[channel]] as a JSON object. Of `options`, the name, shard and role do not apply. */
TILED_API int tiled_bind(tiled_channel *channel, int port, const char *keys,
                         const tiled_options *options);

/* For a channel from tiled_bind. `group` is as in the key `groups`, such as "239.1.1.1:17000". */
TILED_API int tiled_join(tiled_channel *channel, const char *group);
TILED_API int tiled_leave(tiled_channel *channel, const char *group);

/* Sends what was accepted, releases the last batch, and detaches. */
TILED_API void tiled_close(tiled_channel *channel);

/* Releases the last batch. Returns up to `limit` packets, oldest first, as soon as there is one; 0
 * on time-out. */
TILED_API int tiled_recv_batch(tiled_channel *channel, tiled_packet *packets, int limit,
                               int timeout_ms);

/* Releases the last batch early. */
TILED_API void tiled_release(tiled_channel *channel);

/* Returns 1 once a packet waits, and 0 on time-out. It releases nothing. */
TILED_API int tiled_wait(tiled_channel *channel, int timeout_ms);

/* The same for several channels. Returns how many have packets, and sets ready[i] to 1 for those and
 * to 0 for the rest. After a failure it is 1 for the channel that has the `error`. */
TILED_API int tiled_wait_any(tiled_channel *const *channels, int count, uint8_t *ready,
                             int timeout_ms);

/* A descriptor for poll or epoll, the same until tiled_close. It is readable while packets wait, and
 * sometimes without: for an observer and in an outage, every few milliseconds. Whenever it is,
 * call tiled_recv_batch with no time-out. Do not read it or close it. */
TILED_API int tiled_fd(tiled_channel *channel);

/* Sending to it answers from where the packet came to. */
TILED_API tiled_address tiled_source(const tiled_packet *packet);

/* IPv4's TOS byte or IPv6's traffic class: the DSCP, above two bits of ECN. */
TILED_API uint8_t tiled_tos(const tiled_packet *packet);

/* What is sent to `address` from now on has this TOS byte, in place of the channel's dscp. It is kept
 * in the high bits of `scope`. Returns 0, or -EINVAL if the scope needs those. */
TILED_API int tiled_set_tos(tiled_address *address, uint8_t tos);

/* From a numeric host, such as "192.0.2.1" or "fe80::1%eth0". Returns 0 or -EINVAL. */
TILED_API int tiled_parse_address(tiled_address *address, const char *host, int port);

/* Copies one datagram to the send ring. Returns 0, or -ETIMEDOUT if that stayed full. */
TILED_API int tiled_send(tiled_channel *channel, const void *payload, size_t length,
                         const tiled_address *to, int flags, int timeout_ms);

TILED_API int tiled_reply(tiled_channel *channel, const tiled_packet *packet, const void *payload,
                          size_t length, int flags, int timeout_ms);

/* Waits until the tiles have sent or dropped all that was accepted. */
TILED_API int tiled_flush(tiled_channel *channel, int timeout_ms);

/* Packets that this consumer missed. */
TILED_API int64_t tiled_lost(const tiled_channel *channel);

/* Packets lost before the tiles that serve it, since it attached. It may lag by 2 s. */
TILED_API int64_t tiled_upstream_lost(const tiled_channel *channel);

/* Datagrams that were accepted and could not be sent, or drew an ICMP error. */
TILED_API int64_t tiled_send_drops(const tiled_channel *channel);

/* The rest is private. Each part builds on those before it. */
#include "tiled/control.h"

#include "tiled/mapping.h"

#include "tiled/view.h"

#include "tiled/rings.h"

#include "tiled/readiness.h"

#include "tiled/connection.h"

#include "tiled/channel.h"

#include "tiled/forks.h"

#include "tiled/opening.h"

#ifdef __cplusplus
}
#endif
#endif
