/* Ordinary UDP programs on IPv4 sockets, for benchmarks.
 *
 *   drain PORT [SIZE]   reads with recvmmsg; for each line on its input, prints the count and
 *                       the sum of the payloads' first words. Given their size, it takes
 *                       datagrams merged.
 *   follow PORT NAP     reads with recvmmsg, and naps for NAP microseconds once it has caught up.
 *                       For each line on its input, it prints the count, and the median and the
 *                       99th percentile of the delays since the last line, in ns.
 *   trickle HOST PORT SIZE RATE SECONDS [BURST]
 *                       sends single datagrams at random times, each starting with its time.
 *                       Prints how many, and the ns that it spent in the kernel. Half-way, it sends
 *                       BURST more flat out, merged; that is a multiple of 64.
 *   echo PORT           answers on a blocking socket
 *   ping HOST PORT N [PAUSE]
 *                       prints the median and the 99th percentile of N round trips, in ns.
 *                       It sleeps for PAUSE microseconds before each.
 *   flood HOST PORT SIZE RATE SECONDS
 *                       sends merged datagrams at RATE a second (0: flat out); prints how many
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 64, LARGEST = 9216, MERGED_BATCH = 8 };
static char buffers[BATCH][LARGEST + 64];
static _Atomic uint64_t count, sum;

static void check(int failed, const char *what)
{
    if (failed) {
        perror(what);
        exit(1);
    }
}

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int open_socket(const char *host, const char *port)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0), size = 16 << 20;
    struct sockaddr_in place = {AF_INET, htons(atoi(port)), {host ? inet_addr(host) : 0}};
    setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof size);
    check((host ? connect : bind)(fd, (struct sockaddr *)&place, sizeof place), "socket");
    return fd;
}

static void *report(void *unused)
{
    for (char line[16]; fgets(line, sizeof line, stdin); fflush(stdout))
        printf("%lu %lu\n", count, sum);
    exit(0);
}

static void drain(int fd, int size)
{
    struct mmsghdr messages[BATCH];
    struct iovec vectors[BATCH];
    struct sockaddr_in names[BATCH];
    int merges = size > 0, batch = merges ? MERGED_BATCH : BATCH, step = BATCH / batch;
    pthread_t reporter;
    check(setsockopt(fd, SOL_UDP, UDP_GRO, &merges, sizeof merges), "UDP_GRO");
    pthread_create(&reporter, NULL, report, NULL);
    for (int i = 0; i < batch; i++) {
        vectors[i] = (struct iovec){buffers[i * step], step * LARGEST};
        messages[i].msg_hdr = (struct msghdr){&names[i], sizeof names[i], &vectors[i], 1};
    }
    for (;;) {
        int got = recvmmsg(fd, messages, batch, MSG_WAITFORONE, NULL);
        uint64_t words = 0, word, datagrams = 0;
        for (int i = 0; i < got; i++)
            for (unsigned at = 0; at < messages[i].msg_len; at += merges ? size : LARGEST) {
                memcpy(&word, (char *)vectors[i].iov_base + at, sizeof word);
                words += word;
                datagrams++;
            }
        sum += words;
        count += datagrams;
    }
}

static void echo(int fd)
{
    puts("ready");
    fflush(stdout);
    for (;;) {
        struct sockaddr_in from;
        socklen_t length = sizeof from;
        ssize_t got = recvfrom(fd, buffers, LARGEST, 0, (struct sockaddr *)&from, &length);
        sendto(fd, buffers, got, 0, (struct sockaddr *)&from, length);
    }
}

static int by_value(const void *left, const void *right)
{
    return (*(int64_t *)left > *(int64_t *)right) - (*(int64_t *)left < *(int64_t *)right);
}

static void ping(int fd, long trips, int pause)
{
    int64_t *times = calloc(trips, sizeof *times), out[8] = {0}, back[8];
    struct timeval patience = {5, 0};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    for (long trip = 0; trip < trips; trip++) {
        if (pause)
            usleep(pause);
        out[0] = now();
        send(fd, out, sizeof out, 0);
        check(recv(fd, back, sizeof back, 0) != sizeof back || back[0] != out[0], "no answer");
        times[trip] = now() - out[0];
    }
    qsort(times, trips, sizeof *times, by_value);
    printf("%ld %ld\n", times[trips / 2], times[trips * 99 / 100]);
}

enum { DELAYS = 1 << 20 };
static int64_t delays[DELAYS];

static void *report_delays(void *unused)
{
    uint64_t told = 0;
    for (char line[16]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        uint64_t total = count, new = total - told;
        int64_t *sorted = calloc(new + 1, sizeof *sorted);
        for (uint64_t i = 0; i < new; i++)
            sorted[i] = delays[(told + i) % DELAYS];
        qsort(sorted, new, sizeof *sorted, by_value);
        printf("%lu %ld %ld\n", told = total, sorted[new / 2], sorted[new * 99 / 100]);
        free(sorted);
    }
    exit(0);
}

static void follow(int fd, int nap)
{
    struct mmsghdr messages[BATCH];
    struct iovec vectors[BATCH];
    struct sockaddr_in names[BATCH];
    pthread_t reporter;
    pthread_create(&reporter, NULL, report_delays, NULL);
    prctl(PR_SET_TIMERSLACK, 1000);
    memset(delays, 0, sizeof delays);
    for (int i = 0; i < BATCH; i++) {
        vectors[i] = (struct iovec){buffers[i], LARGEST};
        messages[i].msg_hdr = (struct msghdr){&names[i], sizeof names[i], &vectors[i], 1};
    }
    for (;;) {
        int got = recvmmsg(fd, messages, BATCH, MSG_WAITFORONE, NULL);
        int64_t sent, arrived = now();
        for (int i = 0; i < got; i++) {
            memcpy(&sent, buffers[i], sizeof sent);
            delays[(count + i) % DELAYS] = arrived - sent;
        }
        count += got > 0 ? got : 0;
        if (nap && got < BATCH)
            usleep(nap);
    }
}

static long send_burst(int fd, int size, long length)
{
    long sent = 0;
    check(setsockopt(fd, SOL_UDP, UDP_SEGMENT, &size, sizeof size), "UDP_SEGMENT");
    for (; length > 0; length -= BATCH)
        sent += BATCH * (send(fd, buffers, BATCH * size, 0) > 0);
    return sent;
}

static void trickle(int fd, int size, double rate, double seconds, long burst)
{
    long sent = 0;
    int64_t due = now(), end = due + seconds * 1e9, in_kernel = 0, time;
    for (; due < end; due -= log(1 - drand48()) * 1e9 / rate) {
        while ((time = now()) < due)
            ;
        if (time > due + 1000000) /* it was kept from its core, and does not catch up */
            due = time;
        memcpy(buffers, &time, sizeof time);
        sent += send(fd, buffers, size, 0) > 0;
        in_kernel += (time = now() - time) < 1000000 ? time : 0;
        if (burst && end - due < seconds * 1e9 / 2) {
            sent += send_burst(fd, size, burst);
            burst = 0;
        }
    }
    printf("%ld %ld\n", sent, in_kernel);
}

static void flood(int fd, int size, double rate, double seconds)
{
    long sent = 0, merged = 64000 / size < BATCH ? 64000 / size : BATCH;
    check(setsockopt(fd, SOL_UDP, UDP_SEGMENT, &size, sizeof size), "UDP_SEGMENT");
    for (int64_t began = now(), spent; (spent = now() - began) < seconds * 1e9;)
        if (!rate || sent < rate * spent / 1e9)
            sent += merged * (send(fd, buffers, merged * size, 0) > 0);
    printf("%ld\n", sent);
}

int main(int count, char **words)
{
    if (count >= 3 && !strcmp(words[1], "drain"))
        drain(open_socket(NULL, words[2]), count > 3 ? atoi(words[3]) : 0);
    else if (count == 4 && !strcmp(words[1], "follow"))
        follow(open_socket(NULL, words[2]), atoi(words[3]));
    else if (count >= 7 && !strcmp(words[1], "trickle"))
        trickle(open_socket(words[2], words[3]), atoi(words[4]), atof(words[5]), atof(words[6]),
                count > 7 ? atol(words[7]) : 0);
    else if (count == 3 && !strcmp(words[1], "echo"))
        echo(open_socket(NULL, words[2]));
    else if (count >= 5 && !strcmp(words[1], "ping"))
        ping(open_socket(words[2], words[3]), atol(words[4]), count > 5 ? atoi(words[5]) : 0);
    else if (count == 7 && !strcmp(words[1], "flood"))
        flood(open_socket(words[2], words[3]), atoi(words[4]), atof(words[5]), atof(words[6]));
    else
        return 2;
    return 0;
}
