/* Lanes, and the links that they own. */
#include "engine.h"
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

void lane_init(struct lane *lane, struct engine *engine, uint64_t id, int size, int rank) {
    *lane = (struct lane){.engine = engine, .id = id, .size = size, .rank = rank, .freed = engine->halted};
    list_init(&lane->queue);
    list_init(&lane->siblings);
    if (!lane->freed) list_append(&engine->lanes, &lane->siblings);
    task_init(&lane->task, lane, executor_poll, executor_arm);
    table_init(&lane->links);
    table_init(&lane->mailboxes);
    table_init(&lane->trusted_origins);
    table_init(&lane->wildcards);
}

void link_init(struct link *link, struct task *task, struct table *table, int peer) {
    *link = (struct link){.task = task, .fd = -1};
    table_append(table, &link->entry, peer);
    list_append(&task->lane->engine->wanted, &link->wanted);
}

void link_close(struct link *link) {
    list_remove(&link->wanted);
    if (link->registered) epoll_ctl(link->task->lane->engine->epoll, EPOLL_CTL_DEL, link->fd, NULL);
    if (link->transport) link->transport->close(link);
}

static void free_link(struct entry *entry) {
    struct link *link = CONTAINER(entry, struct link, entry);
    link_close(link);
    free(link);
}

static void free_entry(struct entry *entry) { free(entry); }

void lane_free(struct lane *lane) {
    lane->freed = true;
    list_remove(&lane->siblings);
    list_remove(&lane->task.active);
    executor_reset(lane);
    table_clear(&lane->links, free_link);
    table_clear(&lane->mailboxes, mailbox_free);
    table_clear(&lane->trusted_origins, free_entry);
    table_clear(&lane->wildcards, NULL);
}

struct link *lane_link(struct lane *lane, int peer, bool messages) {
    struct entry *found = table_find(messages ? &lane->mailboxes : &lane->links, peer);
    if (found) return CONTAINER(found, struct link, entry);
    struct link *link = messages ? mailbox_link(lane, peer) : malloc(sizeof *link);
    if (link && !messages) link_init(link, &lane->task, &lane->links, peer);
    engine_announce(lane->engine);
    return link;
}

int lane_attach(struct lane *lane, int peer, bool messages, int fd, int segment, int side) {
    if (lane->freed) return 0;
    struct link *link = lane_link(lane, peer, messages);
    if (!link) return ENOMEM;
    if (link->transport) return fd < 0 ? 0 : EISCONN;
    list_remove(&link->wanted);
    int error = fd < 0        ? LINK_UNOPENED
                : segment < 0 ? tcp_open(link, fd)
                              : shm_open_link(link, fd, segment, side, &lane->engine->token);
    link->send_error = link->receive_error = error;
    lane->engine->now = engine_time(lane->engine);
    task_activate(link->task);
    engine_hand_over(lane->engine);
    return 0;
}

bool lane_trusts(const struct lane *lane, uint64_t origins) {
    return (uint32_t)origins >= origins >> 32 || table_find(&lane->trusted_origins, origins);
}

bool lane_trust(struct lane *lane, uint64_t origins) {
    if (lane->freed) return true;
    struct entry *entry = malloc(sizeof *entry);
    if (entry) table_append(&lane->trusted_origins, entry, origins);
    return entry;
}
