#include "wire.h"

#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "standin.h"

void ring_doorbell(Member *member) {
    member->doorbell++;
    syscall(SYS_futex, &member->doorbell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static bool same(const Signature *a, const Signature *b) {
    return strcmp(a->name, b->name) == 0 && a->count == b->count && a->type == b->type &&
           a->reduction == b->reduction && a->root == b->root;
}

static size_t next_piece(const Transfer *transfer) {
    size_t left = transfer->length - transfer->moved, most = sizeof((Mailbox *)0)->bytes;
    return left < most ? left : most;
}

static void advance_send(Wire *wire, int rank, Transfer *send) {
    Mailbox *mailbox = &wire->mailboxes[rank][send->peer];
    if (mailbox->full) return;
    if (send->posted && send->moved == send->length) {
        send->done = true;
        return;
    }
    size_t piece = next_piece(send);
    memcpy(mailbox->bytes, send->bytes + send->moved, piece);
    mailbox->signature = send->signature;
    send->moved += piece;
    send->posted = true;
    mailbox->full = true;
    ring_doorbell(&wire->members[send->peer]);
}

static bool advance_receive(Wire *wire, int rank, Transfer *receive) {
    Mailbox *mailbox = &wire->mailboxes[receive->peer][rank];
    if (!mailbox->full) return true;
    const Signature *mine = &receive->signature, *theirs = &mailbox->signature;
    if (!same(mine, theirs)) {
        violation("ranks disagree: rank %d called %s(count %zu, type %d, op %d, root %d), rank %d called "
                  "%s(count %zu, type %d, op %d, root %d)",
                  rank, mine->name, mine->count, mine->type, mine->reduction, mine->root, receive->peer,
                  theirs->name, theirs->count, theirs->type, theirs->reduction, theirs->root);
        return false;
    }
    size_t piece = next_piece(receive);
    memcpy(receive->bytes + receive->moved, mailbox->bytes, piece);
    receive->moved += piece;
    receive->done = receive->moved == receive->length;
    mailbox->full = false;
    ring_doorbell(&wire->members[receive->peer]);
    return true;
}

/* An aborted NCCL kernel skips its copies but still posts its steps, so its peers' kernels end with garbage
 * and with no error. */
static bool give_up(Wire *wire, int rank) {
    wire->members[rank].gave_up = true;
    for (int peer = 0; peer < MAX_RANKS; peer++) ring_doorbell(&wire->members[peer]);
    return false;
}

bool run_transfers(Wire *wire, int rank, Transfer *transfers, int count, const _Atomic bool *aborted) {
    Member *self = &wire->members[rank];
    for (;;) {
        int rung = self->doorbell;
        bool busy[2][MAX_RANKS] = {0}, waiting = false;
        if (*aborted) return give_up(wire, rank);
        for (Transfer *transfer = transfers; transfer < transfers + count; transfer++) {
            if (transfer->done || busy[transfer->sending][transfer->peer]) continue;
            bool peer_gave_up = wire->members[transfer->peer].gave_up;
            if (transfer->sending) advance_send(wire, rank, transfer);
            else if (!advance_receive(wire, rank, transfer)) return give_up(wire, rank);
            if (transfer->done) continue;
            if (peer_gave_up) return give_up(wire, rank);
            busy[transfer->sending][transfer->peer] = waiting = true;
        }
        if (!waiting) return true;
        syscall(SYS_futex, &self->doorbell, FUTEX_WAIT, rung, NULL, NULL, 0);
    }
}
