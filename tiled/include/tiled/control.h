/* A part of tiled.h: finding the daemon, and asking it one thing. See docs/protocol.md. */

#define TILED_ANSWER_SECONDS 30
#define TILED_MAX_REPLY (1 << 20)
#define TILED_MAX_FDS (2 + 3 * TILED_MAX_TILES)
#define TILED_MAX_PATH 4096
#define TILED_MS INT64_C(1000000)

typedef struct {
    char *json;
    int fds[TILED_MAX_FDS];
    int fd_count;
} tiled_message;

__attribute__((format(printf, 3, 4), cold, unused)) static int
tiled_fail(tiled_channel *channel, int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(channel->error, sizeof channel->error, format, arguments);
    va_end(arguments);
    return -code;
}

static inline int64_t tiled_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t tiled_now(void) { return tiled_clock(CLOCK_MONOTONIC); }

/* Returns the socket. */
static inline int tiled_connect_in(const char *folder, int must_be_ours) {
    struct sockaddr_un address;
    struct stat facts;
    int directory = -1, link, result;
    if (stat(folder, &facts)) return -errno;
    if (must_be_ours && facts.st_uid != geteuid()) return -ENOENT; /* anyone can make that folder */
    memset(&address, 0, sizeof address);
    address.sun_family = AF_UNIX;
    if ((size_t)snprintf(address.sun_path, sizeof address.sun_path, "%s/control", folder) >=
        sizeof address.sun_path) {
        if ((directory = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0) return -errno;
        snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/control", directory);
    }
    result = link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (link < 0 || connect(link, (struct sockaddr *)&address, sizeof address)) {
        result = -errno;
        if (link >= 0) close(link);
    }
    if (directory >= 0) close(directory);
    return result;
}

/* If `folder` is empty, it looks in the usual places and notes there where it found a daemon. */
static inline int tiled_connect(tiled_channel *channel, char folder[TILED_MAX_PATH]) {
    char own[TILED_MAX_PATH];
    const char *runtime = getenv("XDG_RUNTIME_DIR"), *temporary = getenv("TMPDIR");
    const char *tried = *folder ? folder : "/run/tiled";
    int link = -ENOENT;
    *own = 0;
    if (!*folder && geteuid()) {
        int is_private = !runtime || !*runtime || access(runtime, W_OK);
        if (!temporary || !*temporary) temporary = "/tmp";
        if (is_private)
            snprintf(own, sizeof own, "%s/tiled-%u", temporary, (unsigned)geteuid());
        else
            snprintf(own, sizeof own, "%s/tiled", runtime);
        if ((link = tiled_connect_in(own, is_private)) >= 0) tried = own;
    }
    if (link < 0) link = tiled_connect_in(tried, 0);
    if (link >= 0) {
        if (tried != folder) strcpy(folder, tried);
        return link;
    }
    if (link == -EACCES)
        return tiled_fail(channel, EACCES, "user %u may not enter %s. Let that user search it.",
                          (unsigned)geteuid(), tried);
    if (link != -ENOENT && link != -ENOTDIR && link != -ECONNREFUSED && link != -EAGAIN)
        return tiled_fail(channel, -link, "cannot connect in %s: %s", tried, strerror(-link));
    return tiled_fail(channel, ECONNREFUSED,
                      "no tiled daemon is running in %s%s%s. Start one, or set TILED_RUN_DIR.", own,
                      *own ? " or " : "", tried);
}

/* Needs room for six bytes for each of `text`, and five more. Returns the end. */
static inline char *tiled_json_quote(char *out, const char *text) {
    if (!text) return out + sprintf(out, "null");
    for (*out++ = '"'; *text; text++) {
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
            out += sprintf(out, "\\u%04x", (unsigned)*text);
        else
            *out++ = *text;
    }
    return out + sprintf(out, "\"");
}

/* Where the value of one of an object's own keys starts; "" if it has no such key. */
static inline const char *tiled_json_find(const char *json, const char *key) {
    int depth = 0;
    for (; *json; json++) {
        const char *start = json + 1, *after;
        depth += (*json == '{' || *json == '[') - (*json == '}' || *json == ']');
        if (*json != '"') continue;
        for (json++; *json != '"'; json++)
            if (!*json || (*json == '\\' && !*++json)) return "";
        after = json + 1 + strspn(json + 1, " \t\r\n");
        if (depth == 1 && *after == ':' && (size_t)(json - start) == strlen(key) &&
            !memcmp(start, key, strlen(key)))
            return after + 1 + strspn(after + 1, " \t\r\n");
    }
    return "";
}

/* The length of the object that starts there; 0 if none does. */
static inline size_t tiled_json_object(const char *json) {
    const char *at = json;
    int depth = 0, is_text = 0;
    if (*json != '{') return 0;
    for (; *at; at++) {
        if (is_text && *at == '\\' && at[1])
            at++;
        else if (*at == '"')
            is_text = !is_text;
        else if (!is_text && !(depth += (*at == '{') - (*at == '}')))
            return (size_t)(at + 1 - json);
    }
    return 0;
}

/* Control characters, which is all that the daemon escapes by number, become spaces. */
static inline void tiled_json_text(const char *json, const char *key, char *out, size_t room) {
    const char *at = tiled_json_find(json, key);
    if (*at == '"') {
        for (at++; *at && *at != '"' && room > 1; at++, room--) {
            int is_escaped = *at == '\\' && at[1];
            at += is_escaped;
            *out++ = is_escaped && !strchr("\"\\/", *at) ? ' ' : *at;
            if (is_escaped && *at == 'u') at += strnlen(at + 1, 4);
        }
    }
    *out = 0;
}

typedef union {
    char bytes[CMSG_SPACE(TILED_FDS_AT_ONCE * sizeof(int))];
    size_t alignment;
} tiled_rights;

/* One request and its reply, which go on a piece at a time. Nothing but tiled_exchange_wait waits.
 */
typedef struct {
    int link, fd;        /* `fd` goes along unless it is -1 */
    const char *request; /* the caller's, until the exchange is over */
    uint32_t sending[2], receiving[2];
    size_t sent, received;
    int is_receiving;
    tiled_message reply;
} tiled_exchange;

/* Sends or receives once. Descriptors that come are added to `into`. Returns minus an errno, or how
 * many bytes. */
static inline ssize_t tiled_transfer(int link, void *data, size_t length, int fd,
                                     tiled_message *into) {
    tiled_rights rights;
    struct iovec piece = {data, length};
    struct msghdr message;
    struct cmsghdr *control;
    ssize_t done;
    size_t at;
    memset(&message, 0, sizeof message);
    memset(&rights, 0, sizeof rights);
    message.msg_iov = &piece;
    message.msg_iovlen = 1;
    if (into || fd >= 0) {
        message.msg_control = rights.bytes;
        message.msg_controllen = into ? sizeof rights : CMSG_SPACE(sizeof fd);
    }
    if (fd >= 0 && (control = CMSG_FIRSTHDR(&message))) {
        control->cmsg_level = SOL_SOCKET;
        control->cmsg_type = SCM_RIGHTS;
        control->cmsg_len = CMSG_LEN(sizeof fd);
        memcpy(CMSG_DATA(control), &fd, sizeof fd);
    }
    done = into ? recvmsg(link, &message, MSG_CMSG_CLOEXEC) : sendmsg(link, &message, MSG_NOSIGNAL);
    if (done <= 0) return done ? -errno : -ECONNRESET;
    if (into && (control = CMSG_FIRSTHDR(&message)) && control->cmsg_type == SCM_RIGHTS) {
        for (at = 0; at < control->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
            int received;
            memcpy(&received, CMSG_DATA(control) + at, sizeof received);
            if (into->fd_count < TILED_MAX_FDS)
                into->fds[into->fd_count++] = received;
            else
                close(received);
        }
    }
    return done;
}

static inline void tiled_message_free(tiled_message *message) {
    while (message->fd_count--)
        if (message->fds[message->fd_count] >= 0) close(message->fds[message->fd_count]);
    free(message->json);
}

static inline int tiled_refusal(tiled_channel *channel, const char *json) {
    static const struct {
        const char *name;
        int code;
    } known[] = {{"UnknownChannel", ENOENT}, {"AccessDenied", EACCES},  {"InUse", EBUSY},
                 {"ConfigError", EINVAL},    {"ResourceError", ENOMEM}, {"ChannelClosed", EAGAIN}};
    char name[32];
    size_t index;
    tiled_json_text(json, "error", name, sizeof name);
    tiled_json_text(json, "message", channel->error, sizeof channel->error);
    for (index = 0; index < sizeof known / sizeof *known; index++)
        if (!strcmp(name, known[index].name)) return -known[index].code;
    return -EPROTO;
}

static inline void tiled_exchange_begin(tiled_exchange *exchange, int link, const char *request,
                                        int fd) {
    memset(exchange, 0, sizeof *exchange);
    exchange->link = link;
    exchange->fd = fd;
    exchange->request = request;
    exchange->sending[0] = (uint32_t)strlen(request);
    exchange->sending[1] = fd >= 0;
}

/* Returns whether it is over. A failure shows in the reply: the daemon may have said why. */
static inline int tiled_exchange_send(tiled_exchange *exchange) {
    const size_t frame = sizeof exchange->sending, end = frame + exchange->sending[0];
    char carrier = 0;
    while (exchange->sent < end + exchange->sending[1]) {
        size_t at = exchange->sent;
        uintptr_t from = at < frame ? (uintptr_t)exchange->sending + at
                         : at < end ? (uintptr_t)exchange->request + at - frame
                                    : (uintptr_t)&carrier;
        size_t length = at < frame ? frame - at : at < end ? end - at : 1;
        ssize_t done = tiled_transfer(exchange->link, (void *)from, length,
                                      at < end ? -1 : exchange->fd, NULL);
        if (done < 0) return done != -EAGAIN;
        exchange->sent += (size_t)done;
    }
    return 1;
}

static inline int tiled_exchange_receive(tiled_channel *channel, tiled_exchange *exchange) {
    const size_t frame = sizeof exchange->receiving;
    tiled_message *reply = &exchange->reply;
    for (;;) {
        size_t at = exchange->received, end = frame + exchange->receiving[0], length = 1;
        size_t carriers = (exchange->receiving[1] + TILED_FDS_AT_ONCE - 1u) / TILED_FDS_AT_ONCE;
        char carrier, *into = &carrier;
        ssize_t done;
        if (at < frame) {
            into = (char *)exchange->receiving + at, length = frame - at;
        } else if (exchange->receiving[0] > TILED_MAX_REPLY ||
                   exchange->receiving[1] > TILED_MAX_FDS) {
            return tiled_fail(channel, EPROTO, "the daemon's reply is not a control message");
        } else if (!reply->json && !(reply->json = (char *)calloc(end - frame + 1, 1))) {
            return tiled_fail(channel, ENOMEM, "out of memory");
        } else if (at < end) {
            into = reply->json + at - frame, length = end - at;
        } else if (at == end + carriers) {
            return 0;
        }
        if ((done = tiled_transfer(exchange->link, into, length, -1, reply)) == -EAGAIN)
            return -EINPROGRESS;
        if (done < 0)
            return tiled_fail(channel, ECONNREFUSED, "the daemon hung up: it is stopping.");
        exchange->received += (size_t)done;
    }
}

/* Returns -EINPROGRESS until the reply is whole, and then 0 if it has the expected type. */
static inline int tiled_exchange_poll(tiled_channel *channel, tiled_exchange *exchange,
                                      const char *expected) {
    const tiled_message *reply = &exchange->reply;
    char type[16];
    int result;
    if (!exchange->is_receiving && !(exchange->is_receiving = tiled_exchange_send(exchange)))
        return -EINPROGRESS;
    if ((result = tiled_exchange_receive(channel, exchange))) return result;
    if ((uint32_t)reply->fd_count != exchange->receiving[1])
        return tiled_fail(channel, EMFILE, "too few descriptors came. Raise ulimit -n.");
    if (strtol(tiled_json_find(reply->json, "version"), NULL, 10) != TILED_PROTOCOL_VERSION)
        return tiled_fail(channel, EPROTO,
                          "the daemon speaks another control protocol. "
                          "Compile with the tiled.h of its version.");
    tiled_json_text(reply->json, "type", type, sizeof type);
    return strcmp(type, expected) ? tiled_refusal(channel, reply->json) : 0;
}

/* As tiled_exchange_poll, having waited until the reply is whole or until `deadline`. */
static inline int tiled_exchange_wait(tiled_channel *channel, tiled_exchange *exchange,
                                      const char *expected, int64_t deadline) {
    int result;
    int64_t left;
    while ((result = tiled_exchange_poll(channel, exchange, expected)) == -EINPROGRESS &&
           (left = deadline - tiled_now()) > 0) {
        struct pollfd link = {exchange->link, POLLOUT, 0};
        if (exchange->is_receiving) link.events = POLLIN;
        poll(&link, 1, (int)(left / TILED_MS) + 1);
    }
    return result;
}

/* `fd` goes along unless it is -1. The caller frees `reply`, whatever this returns. */
static inline int tiled_ask(tiled_channel *channel, int link, const char *request, int fd,
                            tiled_message *reply, const char *expected) {
    tiled_exchange exchange;
    int result;
    tiled_exchange_begin(&exchange, link, request, fd);
    result = tiled_exchange_wait(channel, &exchange, expected,
                                 tiled_now() + 1000 * TILED_MS * TILED_ANSWER_SECONDS);
    *reply = exchange.reply;
    if (result != -EINPROGRESS) return result;
    return tiled_fail(channel, ETIMEDOUT, "the daemon gave no answer. See its log.");
}
