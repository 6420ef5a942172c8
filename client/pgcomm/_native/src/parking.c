/* Compares GPU collectives that were launched at their call, many in one exchange.
 *
 * The lane's first operation runs an all-reduce of a `struct notes` to the largest. Its stamp compares that
 * operation. The notes say how many more each rank has queued, and the next exchange compares the least of
 * those numbers by a hash. So a backlog does not cost an exchange for each operation in it.
 */
#include "engine.h"

#define LARGEST_BATCH 4096
/* How far a rank looks ahead: it grows with the batch, so that looking costs little for each operation. */
#define FARTHEST(batch) MIN(4 * (batch) + 16, LARGEST_BATCH)

static struct op *behind(const struct op *op) {
    if (op->queue.next == &op->lane->queue) return NULL;
    struct op *next = CONTAINER(op->queue.next, struct op, queue);
    return next->parks ? next : NULL;
}

void parking_begin(struct op *op) {
    struct lane *lane = op->lane;
    uint64_t hash = 0;
    for (int64_t i = 1; i < lane->batch && behind(op); i++) {
        op = behind(op);
        hash = (hash ^ hash >> 32 ^ op->digest) * 0x9E3779B97F4A7C15;
    }
    /* A batch has one origin on each rank, so that its first operation can speak for all. */
    int64_t count = 0;
    struct op *first = behind(op);
    for (struct op *each = first; each && each->origins == first->origins && count < FARTHEST(lane->batch);
         each = behind(each))
        count++;
    lane->notes = (struct notes){op->time, -count, hash >> 1, -(int64_t)(hash >> 1)};
}

void parking_end(struct op *op) {
    struct lane *lane = op->lane;
    struct notes all = lane->notes;
    /* Where the hashes differ the operations go one by one, until a stamp shows which it is. */
    bool alike = !op->doubtful && (uint64_t)all.hash + all.minus_hash == 0;
    int64_t count = alike ? lane->batch : 1;
    lane->batch = alike ? -MIN(MAX(all.minus_queued, -LARGEST_BATCH), 0) : 0;
    op->time = all.time;
    if (op->doubtful) return;
    for (struct op *next; op; op = next) {
        next = --count > 0 ? behind(op) : NULL;
        op->schedule = NULL;
        op->time = all.time;
        op->state = OP_PAUSED;
        op_leave_lane(op);
        if (op->watched) op_event(op);
    }
}
