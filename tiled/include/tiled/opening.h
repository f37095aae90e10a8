/* A part of tiled.h: attaching, binding, joining and closing. */

#define TILED_REQUEST_ROOM 640 /* for the keys, the numbers and an id to resume */

static inline void tiled_state_free(tiled_channel *channel) {
    struct tiled_state *state = channel->state;
    tiled_note_closed(state);
    tiled_stop_asking(state);
    tiled_close_poller(state);
    tiled_view_free(state->backlog);
    tiled_view_free(state->view);
    free(state->scratch);
    free(state->request);
    free(state);
    channel->state = NULL;
}

TILED_API void tiled_close(tiled_channel *channel) {
    struct pollfd link = {-1, POLLIN, 0};
    if (!channel->state) return;
    tiled_drain(channel, INT64_MAX, TILED_STALLED_NS);
    tiled_release(channel);
    tiled_step(channel, TILED_ON_CLOSED, NULL, 0);
    link.fd = channel->state->view->link;
    if (!shutdown(link.fd, SHUT_WR)) poll(&link, 1, 2000); /* once it hangs up, the name is free */
    tiled_state_free(channel);
}

TILED_API tiled_options tiled_defaults(void) {
    tiled_options options = {NULL, NULL, TILED_NO_SHARD, TILED_CONSUMER, 0, 30000};
    return options;
}

static inline char *tiled_request(const char *name, const tiled_options *options) {
    static const char *const roles[] = {"consumer", "observer", "sender"};
    size_t text = strlen(name) + (options->name ? strlen(options->name) : 0);
    char *request = (char *)malloc(6 * text + TILED_REQUEST_ROOM), *end = request;
    if (!request) return NULL;
    end += sprintf(end, "{\"type\":\"attach\",\"version\":%d,\"role\":\"%s\",\"channel\":",
                   TILED_PROTOCOL_VERSION, roles[options->role]);
    end = tiled_json_quote(end, name);
    end = tiled_json_quote(end + sprintf(end, ",\"name\":"), options->name);
    if (options->shard != TILED_NO_SHARD) sprintf(end, ",\"shard\":%d", options->shard);
    return request;
}

/* It takes over `request`, which is NULL if there was no memory for it. */
static inline int tiled_open(tiled_channel *channel, char *request, tiled_options given) {
    const char *folder = given.run_dir ? given.run_dir : getenv("TILED_RUN_DIR");
    int64_t deadline = tiled_after(tiled_now(), given.timeout_ms);
    struct tiled_state *state;
    char here[TILED_MAX_PATH];
    int result = 0;
    if (!(channel->state = state = (struct tiled_state *)calloc(1, sizeof *state))) {
        free(request);
        return tiled_fail(channel, ENOMEM, "out of memory");
    }
    state->poller = state->flag = state->timer = -1;
    state->reconnect_ms = given.reconnect_ms;
    if (folder && *folder) { /* made absolute: the program may have moved before an outage */
        int is_relative = *folder != '/' && getcwd(here, sizeof here);
        if (snprintf(state->run_dir, TILED_MAX_PATH, "%s%s%s", is_relative ? here : "",
                     is_relative ? "/" : "", folder) >= TILED_MAX_PATH)
            result = tiled_fail(channel, ENAMETOOLONG, "the run directory's path is too long");
    }
    if (given.role == TILED_OBSERVER) state->scratch = (uint8_t *)malloc(TILED_OBSERVER_ROOM);
    state->request = request;
    if (!state->request || (given.role == TILED_OBSERVER && !state->scratch))
        result = tiled_fail(channel, ENOMEM, "out of memory");
    while (!result) {
        tiled_message reply;
        result = tiled_ask_to_attach(channel, state->run_dir, state->request, NULL, &reply);
        if (result >= 0) result = tiled_view_make(channel, result, &reply, &state->view);
        tiled_message_free(&reply);
        if ((result != -ECONNREFUSED && result != -ETIMEDOUT) || tiled_now() >= deadline) break;
        result = tiled_pause(channel, 0, deadline);
    }
    if (result)
        tiled_state_free(channel);
    else
        tiled_note_open(state);
    return result;
}

TILED_API int tiled_attach(tiled_channel *channel, const char *name, const tiled_options *options) {
    tiled_options given = options ? *options : tiled_defaults();
    memset(channel, 0, sizeof *channel);
    if (!name || (unsigned)given.role > TILED_SENDER)
        return tiled_fail(channel, EINVAL, "give a channel's name, and a role that exists");
    return tiled_open(channel, tiled_request(name, &given), given);
}

/* A port of -1 leaves it to `keys`, which is a whole JSON object of `length` bytes. */
static inline char *tiled_bind_request(int port, const char *keys, size_t length) {
    char *request = (char *)malloc(length + TILED_REQUEST_ROOM), *end = request;
    int is_empty = keys[1 + strspn(keys + 1, " \t\r\n")] == '}';
    if (!request) return NULL;
    end += sprintf(end, "{\"type\":\"bind\",\"version\":%d,\"keys\":{", TILED_PROTOCOL_VERSION);
    if (port >= 0) end += sprintf(end, "\"ports\":%d%s", port, is_empty ? "" : ",");
    memcpy(end, keys + 1, length - 1);
    end[length - 1] = 0;
    return request;
}

/* After an outage it must be the same channel, so we keep the keys that the daemon gives for it. */
static inline int tiled_keep_keys(tiled_channel *channel, const char *json) {
    const char *keys = tiled_json_find(json, "keys");
    size_t length = tiled_json_object(keys);
    char *request = length ? tiled_bind_request(-1, keys, length) : NULL;
    if (!length) return tiled_fail(channel, EPROTO, "the daemon's answer has no keys");
    if (!request) return tiled_fail(channel, ENOMEM, "out of memory");
    free(channel->state->request);
    channel->state->request = request;
    return 0;
}

TILED_API int tiled_bind(tiled_channel *channel, int port, const char *keys,
                         const tiled_options *options) {
    tiled_options given = options ? *options : tiled_defaults();
    size_t length;
    int result;
    memset(channel, 0, sizeof *channel);
    keys = keys ? keys + strspn(keys, " \t\r\n") : "{}";
    if (port < 0 || port > 0xffff || !(length = tiled_json_object(keys)))
        return tiled_fail(channel, EINVAL,
                          "give a port from 0 to 65535, and keys as a JSON object");
    given.role = TILED_CONSUMER;
    if ((result = tiled_open(channel, tiled_bind_request(port, keys, length), given)))
        return result;
    if ((result = tiled_keep_keys(channel, channel->state->view->reply))) tiled_state_free(channel);
    return result;
}

static inline int tiled_change_groups(tiled_channel *channel, const char *group, int join) {
    tiled_message reply;
    char *request, *end;
    int link, result = tiled_check_open(channel);
    while (!result && !(result = tiled_reconnect(channel)) && tiled_is_down(channel->state))
        result = tiled_pause(channel, 0, INT64_MAX);
    if (result) return result;
    if (!group) return tiled_fail(channel, EINVAL, "give a group");
    if (!(end = request = (char *)malloc(6 * strlen(group) + TILED_REQUEST_ROOM)))
        return tiled_fail(channel, ENOMEM, "out of memory");
    end += sprintf(end, "{\"type\":\"membership\",\"version\":%d,\"join\":%s,\"id\":",
                   TILED_PROTOCOL_VERSION, join ? "true" : "false");
    end = tiled_json_quote(end, channel->state->view->id);
    strcpy(tiled_json_quote(end + sprintf(end, ",\"groups\":"), group), "}");
    memset(&reply, 0, sizeof reply);
    if ((result = link = tiled_connect(channel, channel->state->run_dir)) >= 0) {
        result = tiled_ask(channel, link, request, -1, &reply, "report");
        close(link);
    }
    if (!result) result = tiled_keep_keys(channel, tiled_json_find(reply.json, "body"));
    tiled_message_free(&reply);
    free(request);
    return result;
}

TILED_API int tiled_join(tiled_channel *channel, const char *group) {
    return tiled_change_groups(channel, group, 1);
}

TILED_API int tiled_leave(tiled_channel *channel, const char *group) {
    return tiled_change_groups(channel, group, 0);
}
