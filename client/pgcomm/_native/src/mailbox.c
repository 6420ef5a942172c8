/* All the messages between this rank and one peer of a lane, matched by tag and in order.
 *
 * The sender offers. A small message rides in its offer, as long as the receiver has room to keep it. Any
 * other waits until the receiver has a match and accepts. The receiver says nothing before that, so a receive
 * that has no match can be taken back. If room comes first, a small message's data follows late, unasked.
 */
#include "engine.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define EAGER (32 * 1024)
#define WINDOW (8 * 1024 * 1024) /* the most that a receiver keeps of messages that nobody has asked for */
#define OVERHEAD 128             /* what keeping one takes, beside its bytes */
#define LONGEST_DATA (4 * 1024 * 1024) /* so that offers do not wait behind all of a large message */
#define LETTERS_IN_A_POLL 32

enum stamp { OFFER = 1, ACCEPT, DATA, CREDIT, LATE };

/* It is followed by the data if `number` is 0, and then by the description. */
struct offer {
    uint64_t tag, digest, size, number;
};

/* An offer that no receive has matched. */
struct letter {
    struct entry entry, by_number; /* the second while its data may come late */
    struct offer offer;
    size_t length, charge;
    char rest[];
};

struct mailbox {
    struct link link;
    struct task task;
    struct table expected, unexpected; /* by tag */
    struct table offered;              /* by number */
    struct table last_matched;         /* by tag: the only receives that can still be put back */
    struct list to_offer, to_accept, sending, receiving, unpacking;
    struct list awaiting_room;      /* the small ones of `offered` */
    struct table without_data;      /* the small ones of `unexpected`, by number */
    uint64_t numbers, numbers_seen; /* of the offers that wait for an acceptance: ours, and the peer's */
    size_t credit;                  /* how much more the peer will keep */
    size_t charged, owed; /* how much of our window it has used, and how much of that is free again */
    bool lost;

    bool writing;
    struct outgoing message;
    struct offer offer;
    uint64_t word;
};

static struct mailbox *mailbox_of(struct link *link) {
    return link ? CONTAINER(link, struct mailbox, link) : NULL;
}

static struct part *part_of(struct entry *entry) {
    return entry ? CONTAINER(entry, struct part, entry) : NULL;
}

static int peer_of(const struct mailbox *box) { return box->link.entry.key; }

static void finish(struct part *part) {
    struct op *op = part->op;
    list_remove(&part->queue);
    part->done = true;
    if (!--op->parts_left && !op->trouble.kind) op_end(op, OP_DONE);
}

static void arrived(struct mailbox *box, struct part *part) {
    list_remove(&part->queue);
    if (part->size <= EAGER) copy_some(&part->copies, SIZE_MAX);
    if (part->copies) list_append(&box->unpacking, &part->queue);
    else finish(part);
}

static void misfit(struct part *part, const char *description, size_t size) {
    struct op *op = part->op;
    if (op->trouble.kind) return;
    char *kept = malloc(size + 1);
    if (kept) op->trouble.description = (struct iovec){memcpy(kept, description, size), size};
    op->trouble.part = part;
    op_trouble(op, kept ? TROUBLE_MISMATCH : TROUBLE_MEMORY, part->peer, 0);
}

static void match(struct mailbox *box, struct part *part, struct offer offer, const char *rest,
                  size_t length) {
    size_t carried = offer.number ? 0 : offer.size;
    struct entry *earlier = table_find(&box->last_matched, part->tag);
    if (earlier) table_remove(earlier);
    table_remove(&part->entry);
    part->matched = true;
    part->peer = peer_of(box);
    if (offer.digest != part->digest || offer.size != part->size) {
        misfit(part, rest + carried, length - carried);
        return;
    }
    if (part->size <= EAGER) table_append(&box->last_matched, &part->entry, part->tag);
    if ((part->number = offer.number)) {
        list_append(&box->to_accept, &part->queue);
    } else {
        if (carried) memcpy(part->data, rest, carried);
        arrived(box, part);
    }
}

static struct letter *new_letter(struct offer offer, size_t length, size_t charge) {
    struct letter *letter = malloc(sizeof *letter + length);
    if (letter) *letter = (struct letter){.offer = offer, .length = length, .charge = charge};
    return letter;
}

/* Each of these returns an error for the link, or 0. */

static int take_offer(struct mailbox *box, const char *data, size_t size) {
    struct offer offer;
    if (size < sizeof offer) return LINK_GARBLED;
    memcpy(&offer, data, sizeof offer);
    size_t length = size - sizeof offer, charge = offer.number ? 0 : size + OVERHEAD;
    if ((!offer.number && offer.size > length) || (box->charged += charge) > WINDOW) return LINK_GARBLED;
    if (offer.number && (offer.number != ++box->numbers_seen || length > LONGEST_DESCRIPTION))
        return LINK_GARBLED;
    struct entry *receive = table_find(&box->expected, offer.tag);
    if (!receive && peer_of(box) != box->task.lane->rank)
        receive = table_find(&box->task.lane->wildcards, offer.tag);
    if (receive) {
        box->owed += charge;
        match(box, part_of(receive), offer, data + sizeof offer, length);
        return 0;
    }
    struct letter *letter = new_letter(offer, length, charge);
    if (!letter) return ENOMEM;
    memcpy(letter->rest, data + sizeof offer, length);
    table_append(&box->unexpected, &letter->entry, offer.tag);
    if (offer.number && offer.size <= EAGER)
        table_append(&box->without_data, &letter->by_number, offer.number);
    return 0;
}

static int complete_letter(struct letter *old, const char *data, size_t size, size_t charge) {
    if (size != old->offer.size) return LINK_GARBLED;
    struct letter *letter = new_letter(old->offer, size + old->length, charge);
    if (!letter) return ENOMEM;
    letter->offer.number = 0;
    memcpy(mempcpy(letter->rest, data, size), old->rest, old->length);
    table_replace(&old->entry, &letter->entry);
    table_remove(&old->by_number);
    free(old);
    return 0;
}

static struct part *numbered(struct list *queue, uint64_t number) {
    FOR_EACH(struct part, part, queue, queue)
    if (part->number == number) return part;
    return NULL;
}

static int take_late(struct mailbox *box, const char *data, size_t size) {
    uint64_t number;
    size_t charge = size + OVERHEAD;
    if (size < sizeof number || (box->charged += charge) > WINDOW) return LINK_GARBLED;
    memcpy(&number, data, sizeof number);
    data += sizeof number, size -= sizeof number;
    struct entry *kept = table_find(&box->without_data, number);
    if (kept) return complete_letter(CONTAINER(kept, struct letter, by_number), data, size, charge);
    struct part *part = numbered(&box->receiving, number); /* it has crossed our acceptance */
    if (!part) part = numbered(&box->to_accept, number);
    if (!part || part->size != size || part->moved) return LINK_GARBLED;
    box->owed += charge;
    if (size) memcpy(part->data, data, size);
    arrived(box, part);
    return 0;
}

static int take_word(struct mailbox *box, enum stamp stamp, const char *data, size_t size) {
    uint64_t word;
    if (size != sizeof word) return LINK_GARBLED;
    memcpy(&word, data, sizeof word);
    if (stamp == CREDIT) {
        if (word > WINDOW - box->credit) return LINK_GARBLED;
        box->credit += word;
        return 0;
    }
    struct part *part = part_of(table_find(&box->offered, word));
    if (!part) return word && word <= box->numbers ? 0 : LINK_GARBLED; /* its data may have gone late */
    table_remove(&part->entry);
    list_remove(&part->queue);
    list_append(&box->sending, &part->queue);
    return 0;
}

static bool read_data(struct mailbox *box, bool light) {
    struct link *link = &box->link;
    struct part *part = FIRST(struct part, &box->receiving, queue);
    if (!part || link->incoming.size > part->size - part->moved) {
        link->receive_error = LINK_GARBLED;
        return false;
    }
    if (light && part->size > EAGER) return false;
    size_t size = 0;
    if (link->incoming.size) part->moved += size = link_read(link, part->data + part->moved);
    else link_consume(link, 0);
    if (part->moved == part->size) arrived(box, part);
    return size || !link->receiving;
}

static bool read_some(struct mailbox *box, bool light) {
    struct link *link = &box->link;
    if (!link_peek(link)) return false;
    uint64_t stamp = link->incoming.stamp, size = link->incoming.size;
    if (stamp == DATA) return read_data(box, light);
    const char *data;
    if (stamp < OFFER || stamp > LATE || !size || size > WHOLE_MESSAGE) link->receive_error = LINK_GARBLED;
    if (link->receive_error || !link_view(link, size, &data)) return false;
    link->receive_error = stamp == OFFER  ? take_offer(box, data, size)
                          : stamp == LATE ? take_late(box, data, size)
                                          : take_word(box, stamp, data, size);
    link_consume(link, size);
    return true;
}

static void compose_word(struct mailbox *box, enum stamp stamp, uint64_t word) {
    box->word = word;
    box->message = (struct outgoing){{stamp, 0, sizeof word}, .pieces = {{&box->word, sizeof word}}};
}

static void compose_offer(struct mailbox *box, struct part *part) {
    size_t size = sizeof box->offer + part->description.iov_len, charge = size + part->size + OVERHEAD;
    bool eager = part->size <= EAGER && charge <= box->credit;
    if (part->size <= EAGER) copy_some(&part->copies, SIZE_MAX);
    if (eager) box->credit -= charge;
    else part->number = ++box->numbers;
    size_t carried = eager ? part->size : 0;
    box->offer = (struct offer){part->tag, part->digest, part->size, part->number};
    box->message = (struct outgoing){
        {OFFER, 0, size + carried},
        .pieces = {{&box->offer, sizeof box->offer}, {part->data, carried}, part->description}};
}

/* Chooses the next message. A send stays first in its queue until `written`. */
static bool compose(struct mailbox *box) {
    struct part *part;
    if ((part = FIRST(struct part, &box->to_accept, queue))) {
        compose_word(box, ACCEPT, part->number);
        list_remove(&part->queue);
        list_append(&box->receiving, &part->queue);
    } else if (box->owed >= WINDOW / 8) {
        compose_word(box, CREDIT, box->owed);
        box->charged -= box->owed;
        box->owed = 0;
    } else if ((part = FIRST(struct part, &box->awaiting_room, queue)) &&
               sizeof box->word + part->size + OVERHEAD <= box->credit) {
        compose_word(box, LATE, part->number);
        box->message.pieces[1] = (struct iovec){part->data, part->size};
        box->credit -= (box->message.header.size += part->size) + OVERHEAD;
        table_remove(&part->entry);
    } else if ((part = FIRST(struct part, &box->to_offer, queue))) {
        compose_offer(box, part);
    } else if ((part = FIRST(struct part, &box->sending, queue)) && !part->copies) {
        size_t size = MIN(part->size - part->moved, LONGEST_DATA);
        box->message =
            (struct outgoing){{DATA, 0, size}, {{part->data + part->moved, size}}, .lendable = true};
    } else {
        return false;
    }
    return true;
}

static void written(struct mailbox *box) {
    uint64_t stamp = box->message.header.stamp;
    if (stamp == CREDIT || stamp == ACCEPT) return;
    struct list *queue = stamp == LATE    ? &box->awaiting_room
                         : stamp == OFFER ? &box->to_offer
                                          : &box->sending;
    struct part *part = CONTAINER(queue->next, struct part, queue);
    if (stamp == DATA && (part->moved += box->message.header.size) < part->size) return;
    list_remove(&part->queue);
    if (stamp != OFFER || !part->number) {
        finish(part);
        return;
    }
    table_append(&box->offered, &part->entry, part->number);
    if (part->size <= EAGER) list_append(&box->awaiting_room, &part->queue);
}

static bool write_some(struct mailbox *box, bool light) {
    if (!box->writing && !(box->writing = compose(box))) return false;
    if (light && box->message.header.size > WHOLE_MESSAGE) return false;
    bool moved = link_send(&box->link, &box->message);
    if (box->message.finished) {
        box->writing = false;
        written(box);
    }
    return moved;
}

static bool copy_for_first(struct list *queue) {
    struct part *part = FIRST(struct part, queue, queue);
    if (!part || !part->copies) return false;
    copy_some(&part->copies, BUDGET);
    if (!part->copies && !part->sending) finish(part);
    return true;
}

static void fail_first(struct mailbox *box, struct list *queue, int error) {
    struct part *part = FIRST(struct part, queue, queue);
    if (part) op_trouble(part->op, TROUBLE_LINK, peer_of(box), error);
}

static void fail_any(struct mailbox *box, struct table *table, int error) {
    for (size_t i = 0; table->count && i <= table->mask; i++)
        FOR_EACH(struct entry, entry, &table->buckets[i], node)
    op_trouble(part_of(entry)->op, TROUBLE_LINK, peer_of(box), error);
}

/* A peer that has left in good order harms only what still needs it. */
static void fail_what_needs_link(struct mailbox *box) {
    struct lane *lane = box->task.lane;
    int in = box->link.receive_error, out = box->link.send_error ? box->link.send_error : in;
    fail_first(box, &box->to_offer, out);
    fail_first(box, &box->awaiting_room, out);
    fail_first(box, &box->sending, out);
    if (!in) return;
    fail_first(box, &box->to_accept, in);
    fail_first(box, &box->receiving, in);
    fail_any(box, &box->expected, in);
    fail_any(box, &box->offered, in);
    lane->lost_peers += !box->lost;
    box->lost = true;
    if (lane->lost_peers >= lane->size - 1) fail_any(box, &lane->wildcards, in);
}

static bool poll_mailbox(struct task *task, bool light) {
    struct mailbox *box = CONTAINER(task, struct mailbox, task);
    size_t pending = task->lane->pending;
    bool moved = !light && copy_for_first(&box->sending);
    moved |= !light && copy_for_first(&box->unpacking);
    for (int i = 0; i < LETTERS_IN_A_POLL; i++) {
        bool more = write_some(box, light);
        /* A caller whose operation has just ended should not wait for another look at the link. */
        if (!light || task->lane->pending == pending) more |= read_some(box, light);
        moved |= more;
        bool large =
            box->writing || box->link.receiving || !list_empty(&box->sending) || !list_empty(&box->receiving);
        if (!more || large || (light && task->lane->pending < pending)) break;
    }
    if (box->link.send_error || box->link.receive_error) fail_what_needs_link(box);
    return moved;
}

static void arm_mailbox(struct task *task) { engine_arm(&CONTAINER(task, struct mailbox, task)->link); }

struct link *mailbox_link(struct lane *lane, int peer) {
    struct mailbox *box = calloc(1, sizeof *box);
    if (!box) return NULL;
    task_init(&box->task, lane, poll_mailbox, arm_mailbox);
    link_init(&box->link, &box->task, &lane->mailboxes, peer);
    struct table *tables[] = {&box->expected, &box->unexpected, &box->offered, &box->last_matched,
                              &box->without_data};
    struct list *lists[] = {&box->to_offer,  &box->to_accept, &box->sending,
                            &box->receiving, &box->unpacking, &box->awaiting_room};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) table_init(tables[i]);
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) list_init(lists[i]);
    box->credit = WINDOW;
    if (peer == lane->rank) {
        list_remove(&box->link.wanted);
        box->link.send_error = box->link.receive_error = shm_open_loop(&box->link);
    }
    return &box->link;
}

static void free_letter(struct entry *entry) { free(CONTAINER(entry, struct letter, entry)); }

void mailbox_free(struct entry *entry) {
    struct mailbox *box = mailbox_of(CONTAINER(entry, struct link, entry));
    list_remove(&box->task.active);
    link_close(&box->link);
    table_clear(&box->without_data, NULL);
    table_clear(&box->unexpected, free_letter);
    table_clear(&box->expected, NULL);
    table_clear(&box->offered, NULL);
    table_clear(&box->last_matched, NULL);
    free(box);
}

static struct mailbox *find(struct part *part) {
    struct entry *entry = table_find(&part->op->lane->mailboxes, part->peer);
    return entry ? mailbox_of(CONTAINER(entry, struct link, entry)) : NULL;
}

struct task *mailbox_task(struct part *part) {
    struct mailbox *box = find(part);
    return box ? &box->task : NULL;
}

/* True if it has been dealt with. */
static bool post_to(struct part *part, int peer) {
    struct mailbox *box = mailbox_of(lane_link(part->op->lane, peer, true));
    if (!box) {
        op_trouble(part->op, TROUBLE_MEMORY, ANY_PEER, 0);
        return true;
    }
    task_activate(&box->task);
    struct entry *waiting = part->sending ? NULL : table_find(&box->unexpected, part->tag);
    if (part->sending) {
        list_append(&box->to_offer, &part->queue);
    } else if (waiting) {
        struct letter *letter = CONTAINER(waiting, struct letter, entry);
        table_remove(waiting);
        table_remove(&letter->by_number);
        box->owed += letter->charge;
        match(box, part, letter->offer, letter->rest, letter->length);
        free(letter);
    } else if (part->peer == ANY_PEER) {
        return false;
    } else {
        table_append(&box->expected, &part->entry, part->tag);
    }
    return true;
}

void mailbox_post(struct part *part) {
    struct lane *lane = part->op->lane;
    list_init(&part->queue);
    if (part->peer != ANY_PEER) {
        post_to(part, part->peer);
        return;
    }
    for (int peer = 0; peer < lane->size; peer++)
        if (peer != lane->rank && post_to(part, peer)) return;
    table_append(&lane->wildcards, &part->entry, part->tag);
}

/* The message is made anew from the receive's own buffer, which its caller has not had back yet. */
static bool put_back(struct part *part) {
    size_t described = part->description.iov_len;
    struct offer offer = {part->tag, part->digest, part->size, 0};
    struct letter *letter = new_letter(offer, part->size + described, 0);
    if (!letter) return false;
    if (part->size) memcpy(letter->rest, part->data, part->size);
    if (described) memcpy(letter->rest + part->size, part->description.iov_base, described);
    table_prepend(&find(part)->unexpected, &letter->entry, part->tag);
    return true;
}

enum withdrawal mailbox_withdraw(struct op *op) {
    enum withdrawal verdict = WITHDRAWN;
    if (op->lane->freed || op->state == OP_FAILED || op->trouble.kind || !op->part_count) return TOO_LATE;
    for (struct part *part = op->parts; part < op->parts + op->part_count; part++) {
        if (part->sending) return TOO_LATE;
        if (!part->matched) continue;
        if (!part->entry.table || table_find(&find(part)->expected, part->tag) ||
            table_find(&op->lane->wildcards, part->tag))
            return TOO_LATE;
        if (!part->done) verdict = NEARLY_THERE;
    }
    if (verdict != WITHDRAWN) return verdict;
    for (struct part *part = op->parts; part < op->parts + op->part_count; part++) {
        if (part->matched && !put_back(part)) verdict = TOO_LATE;
        table_remove(&part->entry);
    }
    op->parts_left = 0;
    return verdict;
}
