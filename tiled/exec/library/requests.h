/* What the library asks of the daemon. The caller holds `registry`. */

#define PATIENCE (5 * SECOND) /* for a daemon that is restarting */
#define GROUP_ROOM 256

static char *put_host(char *end, const Host *host) {
    char text[TEXT_ROOM];
    return tiled_json_quote(end, is_same(host, &NO_HOST) ? NULL : host_text(host, text));
}

static char *put_device(char *end, int device) {
    char name[IF_NAMESIZE];
    end = stpcpy(end, ",\"interface\":");
    return tiled_json_quote(end, device ? if_indextoname((unsigned)device, name) : NULL);
}

static char *put_mark(char *end, const char *key, int value) {
    return end + (value == UNSET ? sprintf(end, "\"%s\":null,", key)
                                 : sprintf(end, "\"%s\":%d,", key, value));
}

/* The keys that change while a channel is open. */
static char *put_amendable(char *end, const Shared *shared) {
    end = put_mark(end, "ttl", shared->marks.ttl);
    end = put_mark(end, "multicast_ttl", shared->marks.multicast_ttl);
    end += sprintf(end, "\"multicast_loop\":%s,\"groups\":[",
                   shared->marks.multicast_loop ? "true" : "false");
    for (int index = 0; index < shared->membership_count; index++) {
        const Membership *each = &shared->memberships[index];
        end = put_host(stpcpy(end, index ? ",{\"group\":" : "{\"group\":"), &each->group);
        end = put_host(stpcpy(end, ",\"source\":"), &each->source);
        end = stpcpy(put_device(end, each->device), "}");
    }
    return stpcpy(end, "]");
}

static char *put_address(char *end, const Host *host, int v6only) {
    end = stpcpy(end, ",\"address\":");
    return v6only && is_any(host) ? stpcpy(end, "\"::\"") : put_host(end, host);
}

/* Returns where it goes on. */
static char *start_request(char **request, const Attachment *attachment, const char *type) {
    size_t groups = attachment ? (size_t)attachment->shared->membership_count : 0;
    if (!(*request = malloc(8 * NAME_ROOM + groups * GROUP_ROOM))) return NULL;
    return *request +
           sprintf(*request, "{\"type\":\"%s\",\"version\":%d", type, TILED_PROTOCOL_VERSION);
}

/* To attach or bind, without its closing brace. The caller holds the attachment's lock too. */
static char *request_for(const Attachment *attachment) {
    const Place *place = &attachment->place;
    char *request,
        *end = start_request(&request, attachment, attachment->is_own ? "bind" : "attach");
    if (!end) return NULL;
    if (attachment->is_own) {
        end +=
            sprintf(end, ",\"keys\":{\"ports\":%u,\"depth\":%d,\"max_datagram\":%d,\"unicast\":%s",
                    place->port, settings.depth, settings.max_datagram,
                    is_group(&place->host) ? "false" : "true");
        if (!is_group(&place->host))
            end = put_device(put_address(end, &place->host, attachment->v6only), (int)place->scope);
        end = stpcpy(put_amendable(stpcpy(end, ","), attachment->shared), "}");
    } else {
        end = tiled_json_quote(stpcpy(end, ",\"channel\":"), attachment->name);
    }
    end = tiled_json_quote(stpcpy(end, ",\"program\":{\"name\":"), settings.program);
    sprintf(end, ",\"port\":%u,\"shares\":%s}", place->port, attachment->shares ? "true" : "false");
    return request;
}

static int is_outage(int result) {
    return result == -ECONNREFUSED || result == -ETIMEDOUT || result == -EAGAIN;
}

static void pause_for(int64_t length) {
    struct timespec pause = {length / SECOND, length % SECOND};
    nanosleep(&pause, NULL);
}

/* It frees `request`, and the caller frees `reply`. */
static int ask(tiled_channel *errors, char *request, tiled_message *reply) {
    int link, result;
    memset(reply, 0, sizeof *reply);
    if (!request) return tiled_fail(errors, ENOMEM, "out of memory");
    if ((result = link = tiled_connect(errors, settings.run_dir)) >= 0) {
        result = tiled_ask(errors, link, request, -1, reply, "report");
        REAL(close)(link);
    }
    free(request);
    return result;
}

typedef struct {
    char name[NAME_ROOM]; /* empty if there is none */
    int shards;
} Found;

/* The configured channel of a place. */
static int find_channel(tiled_channel *errors, const Place *place, int v6only, Found *found) {
    int64_t deadline = tiled_now() + PATIENCE;
    for (;; pause_for(TILED_RETRY_NS)) {
        char *request, *end = start_request(&request, NULL, "find");
        tiled_message reply;
        int result;
        if (end)
            sprintf(put_address(end, &place->host, v6only), ",\"port\":%u,\"is_group\":%s}",
                    place->port, is_group(&place->host) ? "true" : "false");
        if (!(result = ask(errors, request, &reply))) {
            const char *body = tiled_json_find(reply.json, "body");
            tiled_json_text(body, "channel", found->name, sizeof found->name);
            found->shards = atoi(tiled_json_find(body, "shards"));
        }
        tiled_message_free(&reply);
        if (!is_outage(result) || tiled_now() > deadline) return result;
    }
}

/* Tells the daemon the groups and marks of a channel of our own; in an outage, the next daemon.
 * The caller holds the attachment's lock too. */
static int amend(Attachment *attachment) {
    char *request, *end = start_request(&request, attachment, "amend");
    tiled_message reply;
    int result;
    if (end) {
        end = tiled_json_quote(stpcpy(end, ",\"id\":"), view_of(attachment)->id);
        strcpy(put_amendable(stpcpy(end, ",\"keys\":{"), attachment->shared), "}}");
    }
    result = ask(&attachment->channel, request, &reply);
    tiled_message_free(&reply);
    attachment->shared->must_amend = is_outage(result);
    return is_outage(result) ? 0 : result;
}

/* For the first time, or after an outage. The program's calls go on while the daemon answers. */
static int attach(Attachment *attachment) {
    const tiled_view *earlier;
    tiled_channel errors;
    tiled_message reply;
    char *request;
    int result = 0, link;
    lock(attachment);
    earlier = view_of(attachment);
    request = request_for(attachment);
    unlock(attachment);
    if (!request) return tiled_fail(&attachment->channel, ENOMEM, "out of memory");
    link = tiled_ask_to_attach(&errors, settings.run_dir, request, earlier, &reply);
    free(request);
    lock(attachment);
    if (link < 0)
        result = tiled_fail(&attachment->channel, -link, "%s", errors.error);
    else if (attachment->is_forked && (result = leave_in_locker(attachment, link, &reply)))
        REAL(close)(link);
    else
        result = use_reply(attachment, link, &reply, 1);
    if (!result && attachment->is_own) {
        tiled_json_text(view_of(attachment)->reply, "channel", attachment->name, NAME_ROOM);
        if (!attachment->place.port) attachment->place.port = attachment->channel.port;
    }
    /* Before its first socket, all that has come would be discarded as for none. */
    if (!result && attachment->shared->used_count) tend(attachment);
    unlock(attachment);
    tiled_message_free(&reply);
    return result;
}

/* One try at ending an outage. Returns how long to wait before the next, or 0 if it has ended. */
static int64_t come_back(Attachment *attachment) {
    int is_down, result = 0;
    if (take_shared(&attachment->shared->returning, pthread_mutex_trylock)) return TILED_RETRY_NS;
    lock(attachment);
    is_down = attachment->is_down;
    unlock(attachment);
    if (is_down) result = attach(attachment);
    pthread_mutex_unlock(&attachment->shared->returning);
    lock(attachment);
    if (!result && attachment->shared->must_amend && amend(attachment))
        say("channel '%s': %s", attachment->name, attachment->channel.error);
    if (is_down && !result && settings.is_verbose) say("channel '%s' is back", attachment->name);
    if (result && !is_outage(result) && !attachment->has_complained++)
        say("channel '%s' cannot be had again yet: %s", attachment->name,
            attachment->channel.error);
    unlock(attachment);
    return !result ? 0 : is_outage(result) ? TILED_RETRY_NS : SECOND;
}

/* Before the attachment goes. A daemon that is there does the same by itself. */
static void await_sends(Attachment *attachment) {
    for (int64_t deadline = tiled_now() + PATIENCE;; pause_for(come_back(attachment))) {
        struct pollfd link = {-1, POLLIN, 0};
        int is_stuck;
        lock(attachment);
        link.fd = view_of(attachment)->link;
        is_stuck = tiled_view_unsent(view_of(attachment)) && poll(&link, 1, 0) > 0;
        attachment->is_down |= is_stuck;
        unlock(attachment);
        if (!is_stuck) return;
        if (tiled_now() > deadline) {
            say("channel '%s': the last datagrams are not sent, since the daemon is down",
                attachment->name);
            return;
        }
    }
}
