/* A part of tiled.h: finding the daemon, and asking it one thing. See docs/protocol.md. */

#define TILED_ANSWER_SECONDS 30
#define TILED_MAX_REPLY (1 << 20)
#define TILED_MAX_FDS (2 + 3 * TILED_MAX_TILES)
#define TILED_MAX_PATH 4096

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

/* Returns the socket. */
static inline int tiled_connect_in(const char *folder, int must_be_ours) {
    struct sockaddr_un address;
    struct timeval patience = {TILED_ANSWER_SECONDS, 0};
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
    result = link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (link < 0 || setsockopt(link, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) ||
        setsockopt(link, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) ||
        connect(link, (struct sockaddr *)&address, sizeof address)) {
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

/* Sends or receives exactly `length` bytes. Received descriptors are added to `into`. */
static inline int tiled_transfer(int link, void *data, size_t length, int fd, tiled_message *into) {
    while (length) {
        tiled_rights rights;
        struct iovec piece = {data, length};
        struct msghdr message;
        struct cmsghdr *control;
        ssize_t done;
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
        done = into ? recvmsg(link, &message, MSG_CMSG_CLOEXEC)
                    : sendmsg(link, &message, MSG_NOSIGNAL);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) return done ? -errno : -ECONNRESET;
        if (into && (control = CMSG_FIRSTHDR(&message)) && control->cmsg_type == SCM_RIGHTS) {
            size_t at;
            for (at = 0; at < control->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
                int received;
                memcpy(&received, CMSG_DATA(control) + at, sizeof received);
                if (into->fd_count < TILED_MAX_FDS)
                    into->fds[into->fd_count++] = received;
                else
                    close(received);
            }
        }
        data = (char *)data + done;
        length -= (size_t)done;
    }
    return 0;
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
    } known[] = {{"UnknownChannel", ENOENT}, {"AccessDenied", EACCES},   {"InUse", EBUSY},
                 {"ConfigError", EINVAL},    {"ResourceError", ENOMEM}, {"ChannelClosed", EAGAIN}};
    char name[32];
    size_t index;
    tiled_json_text(json, "error", name, sizeof name);
    tiled_json_text(json, "message", channel->error, sizeof channel->error);
    for (index = 0; index < sizeof known / sizeof *known; index++)
        if (!strcmp(name, known[index].name)) return -known[index].code;
    return -EPROTO;
}

/* `fd` goes along unless it is -1. The caller frees `reply`, whatever this returns. */
static inline int tiled_ask(tiled_channel *channel, int link, char *request, int fd,
                            tiled_message *reply, const char *expected) {
    uint32_t frame[2], at;
    char carrier = 0, type[16];
    int result;
    frame[0] = (uint32_t)strlen(request);
    frame[1] = fd >= 0;
    /* A failure to send shows in the reply: the daemon may have said why before it hung up. */
    if (!tiled_transfer(link, frame, sizeof frame, -1, NULL) &&
        !tiled_transfer(link, request, frame[0], -1, NULL) && fd >= 0)
        tiled_transfer(link, &carrier, 1, fd, NULL);
    if (!(result = tiled_transfer(link, frame, sizeof frame, -1, reply))) {
        if (frame[0] > TILED_MAX_REPLY || frame[1] > TILED_MAX_FDS)
            return tiled_fail(channel, EPROTO, "the daemon's reply is not a control message");
        if (!(reply->json = (char *)calloc(frame[0] + 1, 1)))
            return tiled_fail(channel, ENOMEM, "out of memory");
        result = tiled_transfer(link, reply->json, frame[0], -1, reply);
    }
    for (at = 0; !result && at < frame[1]; at += TILED_FDS_AT_ONCE)
        result = tiled_transfer(link, &carrier, 1, -1, reply);
    if (result == -EAGAIN)
        return tiled_fail(channel, ETIMEDOUT, "the daemon gave no answer. See its log.");
    if (result) return tiled_fail(channel, ECONNREFUSED, "the daemon hung up: it is stopping.");
    if ((uint32_t)reply->fd_count != frame[1])
        return tiled_fail(channel, EMFILE, "too few descriptors came. Raise ulimit -n.");
    if (strtol(tiled_json_find(reply->json, "version"), NULL, 10) != TILED_PROTOCOL_VERSION)
        return tiled_fail(channel, EPROTO, "the daemon speaks another control protocol. "
                                           "Compile with the tiled.h of its version.");
    tiled_json_text(reply->json, "type", type, sizeof type);
    return strcmp(type, expected) ? tiled_refusal(channel, reply->json) : 0;
}
