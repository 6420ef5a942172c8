/* The life of an operation: its turn in its lane, its deadline, and how it ends. */
#include "engine.h"
#include <math.h>
#include <stdlib.h>

#define SLOW 0.1    /* an operation that has waited this long is worth telling the daemon about */
#define REVIEW 0.02 /* the least time between two looks at all pending operations */

static void review_by(struct engine *engine, double time) {
    engine->review_at = MIN(engine->review_at, time);
}

void op_init(struct op *op, struct lane *lane) {
    op->lane = lane;
    op->seq = -1;
    op->origins = NO_ORIGINS;
    list_init(&op->pending);
    list_init(&op->queue);
    list_init(&op->event);
}

void op_event(struct op *op) {
    struct engine *engine = op->lane->engine;
    if (list_empty(&op->event)) {
        list_append(&engine->events, &op->event);
        op->event_at = engine->now;
    }
    if (op->watched || op->trouble.kind) engine_announce(engine);
}

void op_trouble(struct op *op, enum trouble kind, int peer, int error) {
    if (op->trouble.kind) return;
    op->trouble.kind = kind;
    op->trouble.peer = peer;
    op->trouble.error = error;
    op_event(op);
}

static void begin(struct op *op) {
    review_by(op->lane->engine, MAX(op->started + SLOW, op->lane->engine->now + REVIEW));
    if (op->schedule) {
        op->state = OP_RUNNING;
        op->bytes = MAX(op->bytes, op->schedule->bytes);
        task_activate(&op->lane->task);
    } else if (op->scripted) {
        op->state = OP_PAUSED;
        op_event(op);
    } else {
        op->state = OP_RUNNING;
        for (size_t i = 0; i < op->part_count; i++) mailbox_post(&op->parts[i]);
        if (!op->part_count) op_end(op, OP_DONE);
    }
}

/* Does what is quick of an operation that a caller has just started. An await may follow at once, so the
 * thread leaves the rest alone for a moment. */
static void first_steps(struct op *op) {
    struct engine *engine = op->lane->engine;
    engine->idle_polls = 0;
    for (size_t i = 0; i < (op->schedule ? 1 : op->part_count); i++) {
        struct task *task = op->schedule ? &op->lane->task : mailbox_task(&op->parts[i]);
        if (!task) continue;
        task->attended_at = engine->now;
        if (op->state == OP_RUNNING) task->poll(task, true);
    }
    engine_alert(engine);
    if (op->schedule && op->state == OP_RUNNING && op->schedule->heavy) engine_wake(engine);
}

bool op_submit(struct op *op, bool ordered, double timeout) {
    struct lane *lane = op->lane;
    struct engine *engine = lane->engine;
    op->started = engine->now = engine_time(engine);
    if (lane->freed || (lane->closed && !op->quiet)) return false;
    if (engine->ring.memory && engine->now >= engine->ring.sample_at) ring_sample(&engine->ring, engine->now);
    op->deadline = op->started + timeout;
    review_by(engine, op->deadline);
    list_append(&engine->pending, &op->pending);
    lane->pending++;
    op->state = OP_QUEUED;
    if (ordered) {
        op->seq = lane->next_seq++;
        list_append(&lane->queue, &op->queue);
    }
    if (!ordered || lane->queue.next == &op->queue) begin(op);
    first_steps(op);
    return true;
}

void op_resume(struct op *op) {
    op->scripted = true;
    op->parks = false;
    if (op->doubtful) op->origins = NO_ORIGINS;
    op->lane->engine->now = engine_time(op->lane->engine);
    begin(op);
    first_steps(op);
}

void op_leave_lane(struct op *op) {
    struct lane *lane = op->lane;
    bool was_first = lane->queue.next == &op->queue;
    list_remove(&op->queue);
    op->left_lane = true;
    struct op *next = FIRST(struct op, &lane->queue, queue);
    if (was_first && next && !lane->freed) begin(next);
}

bool op_can_end(const struct op *op) {
    bool in_use = op->state == OP_RUNNING && (op->schedule || op->parts_left) && !op->lane->freed;
    return !op_ended(op) && !in_use;
}

static void record(const struct op *op) {
    struct engine *engine = op->lane->engine;
    struct ring_entry entry = {.started = op->started,
                               .ended = engine->now,
                               .number = op->seq >= 0 ? op->seq : op->tag,
                               .bytes = op->bytes,
                               .call = op->call,
                               .peer = op->part_count == 1 ? op->parts[0].peer : ANY_PEER,
                               .ordered = op->seq >= 0,
                               .failed = op->state == OP_FAILED,
                               .patient = op->deadline == INFINITY};
    for (size_t i = 0; i < op->part_count; i++) entry.bytes += op->parts[i].size;
    if (op->stated_bytes) entry.bytes = op->stated_bytes;
    ring_add(&engine->ring, entry);
}

bool op_end(struct op *op, enum op_state state) {
    struct lane *lane = op->lane;
    if (!op_can_end(op)) return false;
    bool was_pending = op->state != OP_NEW;
    op->state = state;
    if (!was_pending) return true;
    list_remove(&op->pending);
    lane->pending--;
    if (lane->engine->ring.memory && !op->quiet) record(op);
    if (op->slow) {
        lane->engine->slow_changed = true;
        review_by(lane->engine, lane->engine->now + REVIEW);
    }
    op_leave_lane(op);
    op_event(op);
    return true;
}

void op_free(struct op *op) {
    copy_free(&op->before);
    copy_free(&op->after);
    for (size_t i = 0; i < op->part_count; i++) {
        table_remove(&op->parts[i].entry);
        copy_free(&op->parts[i].copies);
    }
    free(op->trouble.description.iov_base);
}

void engine_review(struct engine *engine) {
    double now = engine->now, next = INFINITY;
    struct op *latest = NULL; /* one timeout ends the generation, so only the most overdue is told */
    if (!engine->halted) FOR_EACH(struct op, op, &engine->pending, pending) {
            if (op->quiet) continue;
            if (!op->trouble.kind) {
                next = MIN(next, op->deadline);
                if (op->deadline <= now && (!latest || op->deadline < latest->deadline)) latest = op;
            }
            if (op->slow || op->state == OP_QUEUED) continue;
            if (now >= op->started + SLOW) op->slow = engine->slow_changed = true;
            else next = MIN(next, op->started + SLOW);
        }
    if (latest) op_trouble(latest, TROUBLE_TIMEOUT, ANY_PEER, 0);
    if (engine->slow_changed) engine_announce(engine);
    engine->review_at = MAX(next, now + REVIEW);
}
