/* A program that knows nothing of tiled. For each line on its input it prints nanoseconds of CPU:
 *
 *   recvfrom N   for each of N datagrams that wait on port 9000, or -1 if there are fewer
 *   other N      for each of N reads of a descriptor that is no socket
 *
 * Given an argument, it has a second thread, which does nothing, and takes port 9001.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static double cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static void *idle(void *unused) { return pause() ? unused : NULL; }

int main(int words, char **unused) {
    pthread_t thread;
    if (words > 1) pthread_create(&thread, NULL, idle, unused);
    struct sockaddr_in name = {AF_INET, htons(9000 + (words > 1)), {0}, {0}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0), zero = open("/dev/zero", O_RDONLY), count;
    char word[16], buffer[2048];
    setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &(int){16 << 20}, sizeof(int));
    if (bind(fd, (struct sockaddr *)&name, sizeof name)) return 1;
    for (puts("ready"); !fflush(stdout) && scanf("%15s %d", word, &count) == 2;) {
        int is_other = !strcmp(word, "other");
        double began = cpu_ns();
        ssize_t got = 1;
        for (int left = count; left && got > 0; left--) {
            socklen_t length = sizeof name;
            got = is_other ? read(zero, buffer, 1)
                           : recvfrom(fd, buffer, sizeof buffer, MSG_DONTWAIT, (void *)&name, &length);
        }
        if (is_other && got <= 0) return 1;
        printf("%f\n", got > 0 ? (cpu_ns() - began) / count : -1);
    }
    return 0;
}
