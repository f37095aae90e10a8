/* concurrent PORT NAMESPACE: threads, signals and forks on a shared socket on that port, with
 * clients on the host in NAMESPACE. It ends with 0 if all was as on the kernel. Built with
 * _FORTIFY_SOURCE, so that its calls are the checked ones. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(fact)                                                                                \
    ((fact) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #fact), _exit(1)))
#define READERS 3
#define PACKETS 3000
#define WINDOW 50
#define HOST "192.0.2.1"
#define PEER "192.0.2.2"

static int server, client, from_handler, port, home, away;
static volatile size_t four = 4; /* so that the compiler leaves the check to the C library */
static unsigned *seen;
static sigjmp_buf jump;

/* One on this host, or on the peer. `to` is a port of the other. */
static int socket_at(int is_peer, int own_port, int to) {
    struct sockaddr_in name = {AF_INET, htons(own_port), {inet_addr(is_peer ? PEER : HOST)}, {0}};
    int fd;
    CHECK(!setns(is_peer ? away : home, CLONE_NEWNET));
    fd = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(!setns(home, CLONE_NEWNET));
    CHECK(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    CHECK(!own_port || !bind(fd, (struct sockaddr *)&name, sizeof name));
    name = (struct sockaddr_in){AF_INET, htons(to), {inet_addr(is_peer ? HOST : PEER)}, {0}};
    CHECK(!to || !connect(fd, (struct sockaddr *)&name, sizeof name));
    return fd;
}

static void put(int fd, int number) { CHECK(write(fd, &number, 4) == 4); }

static int get(int fd) {
    int number;
    CHECK((four % 2 ? 0 : fd % 2 ? read(fd, &number, four) : recv(fd, &number, four, 0)) == 4);
    return number;
}

static void *echo(void *unused) {
    for (;;) {
        struct sockaddr_in from;
        socklen_t length = sizeof from;
        int number;
        CHECK(recvfrom(server, &number, four, 0, (struct sockaddr *)&from, &length) == 4);
        if (number < 0) return unused;
        __atomic_fetch_add(&seen[number], 1, __ATOMIC_RELAXED);
        CHECK(sendto(server, &number, 4, 0, (struct sockaddr *)&from, length) == 4);
    }
}

/* Each reader takes one of the last, so all of them must have been woken. */
static void each_packet_is_read_once(void) {
    for (int number = 0; number < PACKETS + WINDOW; number++) {
        if (number < PACKETS) put(client, number);
        if (number >= WINDOW) get(client);
    }
    for (int number = 0; number < PACKETS; number++)
        CHECK(__atomic_exchange_n(&seen[number], 0, __ATOMIC_RELAXED) == 1);
    usleep(50000);
    for (int reader = 0; reader < READERS; reader++) put(client, -1);
}

static void threads(void) {
    pthread_t readers[READERS];
    void *result;
    for (int index = 0; index < READERS; index++)
        CHECK(!pthread_create(&readers[index], NULL, echo, NULL));
    each_packet_is_read_once();
    for (int index = 0; index < READERS; index++) CHECK(!pthread_join(readers[index], NULL));
    CHECK(!pthread_create(readers, NULL, echo, NULL));
    usleep(20000);
    CHECK(!pthread_cancel(*readers) && !pthread_join(*readers, &result) &&
          result == PTHREAD_CANCELED);
}

static void *get_from(void *fd) { return (void *)(long)get(*(int *)fd); }

/* It sends enough for the library to want a ring, which the thread in the kernel would not see. */
static void a_reader_may_wait_before_the_first_send(void) {
    struct sockaddr_in to = {AF_INET, htons(9500), {inet_addr(PEER)}, {0}};
    int fd = socket_at(0, 0, 0), peer = socket_at(1, 9500, 0), number;
    socklen_t length = sizeof to;
    pthread_t reader;
    void *result;
    CHECK(!pthread_create(&reader, NULL, get_from, &fd));
    usleep(20000);
    for (int count = 0; count < 40; count++)
        CHECK(sendto(fd, &(int){77}, 4, 0, (struct sockaddr *)&to, sizeof to) == 4);
    CHECK(!poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0));
    CHECK(recvfrom(peer, &number, 4, 0, (struct sockaddr *)&to, &length) == 4);
    CHECK(sendto(peer, &number, 4, 0, (struct sockaddr *)&to, length) == 4);
    CHECK(!pthread_join(reader, &result) && result == (void *)77);
    CHECK(!close(fd) && !close(peer));
}

static void nothing(int number) { (void)number; }
static void jump_away(int number) { siglongjmp(jump, number); }

static void send_one(int number) {
    int saved = errno;
    CHECK(!getsockname(server, &(struct sockaddr){0}, &(socklen_t){16}));
    if (from_handler < 100 && send(client, &number, 4, MSG_DONTWAIT) == 4)
        __atomic_fetch_add(&from_handler, 1, __ATOMIC_RELAXED);
    errno = saved;
}

static void alarm_in(int microseconds, int again, void (*handler)(int), int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags}, back;
    CHECK(!sigaction(SIGALRM, &action, NULL) && !sigaction(SIGALRM, NULL, &back));
    CHECK(back.sa_handler == handler && !(back.sa_flags & SA_SIGINFO));
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, again}, {0, microseconds}}, NULL));
}

static void signals(void) {
    int number, count = 0;
    alarm_in(20000, 20000, nothing, 0);
    CHECK(recv(server, &number, 4, 0) < 0 && errno == EINTR);
    alarm_in(20000, 0, send_one, SA_RESTART);
    CHECK(get(server) == SIGALRM);
    if (!sigsetjmp(jump, 1)) {
        alarm_in(20000, 0, jump_away, 0);
        get(server);
        CHECK(!"a packet");
    }
    /* The handler uses the socket that the thread is forever inside a call on. */
    from_handler = 0;
    alarm_in(300, 300, send_one, SA_RESTART);
    while (count < 100) {
        for (int call = 0; call < 1000; call++)
            CHECK(!getsockname(server, &(struct sockaddr){0}, &(socklen_t){16}));
        while (count < 100 && recv(server, &number, 4, MSG_DONTWAIT) == 4) count++;
    }
    alarm_in(0, 0, nothing, 0);
    while (count++ < __atomic_load_n(&from_handler, __ATOMIC_RELAXED)) get(server);
    CHECK(signal(SIGALRM, SIG_DFL) == nothing);
}

static void a_time_out(void) {
    struct timeval patience = {0, 30000}, before, after;
    int number;
    CHECK(!setsockopt(server, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience));
    gettimeofday(&before, NULL);
    CHECK(recv(server, &number, 4, 0) < 0 && errno == EAGAIN);
    gettimeofday(&after, NULL);
    CHECK((after.tv_sec - before.tv_sec) * 1000000 + after.tv_usec - before.tv_usec >= 25000);
    CHECK(!setsockopt(server, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 0}, sizeof patience));
}

/* It is registered before it binds, and each packet gives an edge even if the last is unread. */
static void edges(void) {
    struct sockaddr_in name = {AF_INET, htons(port + 1), {0}, {0}};
    struct epoll_event event = {EPOLLIN | EPOLLET, {0}};
    int poller = epoll_create1(0), fd = socket(AF_INET, SOCK_DGRAM, 0),
        sender = socket_at(1, 0, port + 1);
    CHECK(!epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event) &&
          !bind(fd, (struct sockaddr *)&name, sizeof name));
    for (int round = 0; round < 3; round++) {
        for (int number = 0; number < 3; number++) {
            put(sender, number);
            CHECK(epoll_wait(poller, &event, 1, 20000) == 1);
        }
        for (int number = 0; number < 3; number++) CHECK(get(fd) == number);
        CHECK(!epoll_wait(poller, &event, 1, 20));
    }
    CHECK(!close(fd) && !close(sender) && !close(poller));
}

static void a_closed_port_refuses(void) {
    int number, fd = socket_at(0, port + 1, 9300);
    put(fd, 1);
    CHECK(recv(fd, &number, 4, 0) < 0 && errno == ECONNREFUSED);
    CHECK(recv(fd, &number, 4, MSG_DONTWAIT) < 0 && errno == EAGAIN);
    CHECK(!close(fd));
}

static void await_children(int count) {
    for (int status; count--;) CHECK(wait(&status) > 0 && !status);
}

static void forks(void) {
    int own;
    for (int index = 0; index < READERS; index++)
        if (!fork()) _exit(echo(NULL) != NULL);
    each_packet_is_read_once();
    await_children(READERS);
    /* A child's socket for one peer gets that peer's packets, and only for as long as it lasts. */
    own = socket_at(1, 9400, port);
    if (!fork()) {
        int connected = socket_at(0, port, 9400);
        put(connected, 1);
        CHECK(get(connected) == 2 && !close(connected));
        _exit(0);
    }
    CHECK(get(own) == 1);
    put(own, 2);
    await_children(1);
    put(own, 3);
    CHECK(get(server) == 3);
    /* As a daemon does, with all that it does not know. */
    closefrom(own + 1);
    for (int fd = own + 1; fd < 4000; fd++) close(fd);
    put(own, 4);
    CHECK(poll(&(struct pollfd){server, POLLIN, 0}, 1, 20000) == 1 && get(server) == 4);
}

int main(int count, char **words) {
    CHECK(count == 3);
    port = atoi(words[1]);
    home = open("/proc/self/ns/net", O_RDONLY);
    away = open(words[2], O_RDONLY);
    seen = mmap(NULL, PACKETS * sizeof *seen, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                -1, 0);
    server = socket_at(0, port, 0);
    client = socket_at(1, 0, port);
    threads();
    a_reader_may_wait_before_the_first_send();
#ifndef __SANITIZE_THREAD__ /* it holds back a signal until a blocking call has returned */
    signals();
#endif
    a_time_out();
    edges();
    a_closed_port_refuses();
    forks();
    return 0;
}
