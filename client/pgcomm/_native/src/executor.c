/* Runs the schedule of a lane's first operation. */
#include "arithmetic.h"
#include "engine.h"
#include <stdlib.h>
#include <string.h>

#define LONGEST_FOLD (256 * 1024)

static char *locate(const struct op *op, struct operand operand) {
    return op->buffers[operand.buffer] + operand.offset + operand.stride * op->lane->turn;
}

static uint64_t stamp_of(const struct op *op) { return op->digest + op->seq; }

static uint64_t merge(uint64_t a, uint64_t b) {
    return MAX(a >> 32, b >> 32) << 32 | MIN((uint32_t)a, (uint32_t)b);
}

/* Each of these gets on with a step. It returns whether anything moved, and sets `*ended`. */

static bool send_some(struct op *op, struct cursor *cursor, bool *ended) {
    const struct step *step = cursor->step;
    if (!cursor->begun)
        cursor->message = (struct outgoing){{stamp_of(op), op->origins, step->size},
                                            {{locate(op, step->source), step->size}},
                                            .lendable = step->flags & STEP_LENDABLE};
    cursor->begun = true;
    bool moved = link_send(cursor->link, &cursor->message);
    if (cursor->link->send_error) op_trouble(op, TROUBLE_LINK, step->peer, cursor->link->send_error);
    cursor->done = cursor->message.done;
    *ended = cursor->message.finished;
    return moved;
}

static size_t fold_some(struct op *op, struct cursor *cursor) {
    const struct step *step = cursor->step;
    const struct cursor *sender = &op->lane->cursors[0];
    size_t itemsize = number_size(step->number), most = LONGEST_FOLD;
    if (step->flags & STEP_BEHIND && sender->step < sender->end)
        most = MIN(most, sender->done - MIN(sender->done, cursor->done));
    const char *theirs;
    size_t size = link_view(cursor->link, itemsize, &theirs);
    size = MIN(size, most) & -itemsize;
    if (!size) return 0;
    const char *ours = locate(op, step->source) + cursor->done;
    bool theirs_first = step->flags & STEP_THEIRS_FIRST;
    compute(step->kernel, step->number, theirs_first ? theirs : ours, theirs_first ? ours : theirs,
            locate(op, step->target) + cursor->done, size / itemsize);
    link_consume(cursor->link, size);
    return size;
}

static bool receive_some(struct op *op, struct cursor *cursor, bool *ended) {
    const struct step *step = cursor->step;
    struct link *link = cursor->link;
    size_t size = 0;
    if (link_peek(link)) {
        if (link->incoming.stamp != stamp_of(op)) {
            op_trouble(op, TROUBLE_MISMATCH, step->peer, 0);
            return false;
        }
        op->origins = merge(op->origins, link->incoming.origins);
        if (link->incoming.size != step->size - cursor->done) link->receive_error = LINK_GARBLED;
        else if (!step->size) link_consume(link, 0);
        else if (step->kind == STEP_FOLD) size = fold_some(op, cursor);
        else size = link_read(link, locate(op, step->target) + cursor->done);
        cursor->done += size;
        *ended = !link->receiving;
    }
    if (link->receive_error) op_trouble(op, TROUBLE_LINK, step->peer, link->receive_error);
    return size || *ended;
}

static bool work_locally(struct op *op, struct cursor *cursor, bool *ended) {
    const struct step *step = cursor->step;
    const char *source = locate(op, step->source);
    char *target = locate(op, step->target);
    size_t done = cursor->done, size = MIN(step->size - done, BUDGET);
    if (step->kind == STEP_APPLY) {
        double divisor = step->peer;
        source += done << (step->kernel == KERNEL_narrow);
        target += done << (step->kernel == KERNEL_widen);
        compute(step->kernel, step->number, source, step->kernel == KERNEL_divide ? (char *)&divisor : source,
                target, size / number_size(step->number));
    } else if (source != target && size) {
        copy_bytes(target + done, source + done, size);
    }
    cursor->done += size;
    *ended = cursor->done == (size_t)step->size || (step->kind == STEP_COPY && source == target);
    return true;
}

/* Returns what it cost, which is 0 if nothing moved. */
static size_t advance(struct op *op, struct cursor *cursor) {
    const struct step *step = cursor->step;
    if (step->kind <= STEP_FOLD && !cursor->link &&
        !(cursor->link = lane_link(op->lane, step->peer, false))) {
        op_trouble(op, TROUBLE_MEMORY, ANY_PEER, 0);
        return 0;
    }
    size_t before = cursor->done;
    bool ended = false;
    bool moved = step->kind == STEP_SEND   ? send_some(op, cursor, &ended)
                 : step->kind <= STEP_FOLD ? receive_some(op, cursor, &ended)
                                           : work_locally(op, cursor, &ended);
    size_t cost = moved ? STEP_COST + cursor->done - before : 0;
    if (ended) {
        cursor->step++;
        cursor->link = NULL;
        cursor->done = 0;
        cursor->begun = false;
    }
    return cost;
}

static void begin_round(struct lane *lane, const struct schedule *schedule) {
    size_t first = lane->round ? schedule->rounds[lane->round - 1].strands_end : 0;
    lane->strands = schedule->rounds[lane->round].strands_end - first;
    for (size_t i = 0; i < lane->strands; i++) {
        struct cursor *cursor = &lane->cursors[i];
        cursor->step = schedule->steps + (first + i ? schedule->strand_ends[first + i - 1] : 0);
        cursor->end = schedule->steps + schedule->strand_ends[first + i];
        cursor->link = NULL;
        cursor->done = 0;
        cursor->begun = false;
    }
}

static void next_round(struct lane *lane, const struct schedule *schedule) {
    struct round ended = schedule->rounds[lane->round++];
    if (ended.turns > 1 && ++lane->turn < (size_t)ended.turns) lane->round = ended.loop_start;
    else if (ended.turns > 1) lane->turn = 0;
    lane->strands = 0;
    if (lane->round < schedule->round_count) begin_round(lane, schedule);
}

static bool begin_run(struct lane *lane, struct op *op) {
    const struct schedule *schedule = op->schedule;
    size_t cursors = schedule->most_strands * sizeof(struct cursor);
    size_t size = cursors + schedule->extents[SCRATCH];
    if (!(lane->cursors = size <= sizeof lane->few ? lane->few : malloc(size))) return false;
    op->buffers[SCRATCH] = (char *)lane->cursors + cursors;
    if (op->parks) parking_begin(op);
    if (schedule->round_count) begin_round(lane, schedule);
    return true;
}

void executor_reset(struct lane *lane) {
    if (lane->cursors != lane->few) free(lane->cursors);
    lane->cursors = NULL;
    lane->round = lane->turn = lane->strands = 0;
}

static void end_run(struct lane *lane, struct op *op) {
    executor_reset(lane);
    if (op->parks && lane->notes.time == TIME_FOLLOWS) return;
    op->schedule = NULL;
    op->doubtful = !op->halfway && !lane_trusts(lane, op->origins);
    if (op->parks) parking_end(op);
    if (op->left_lane) return;
    if (op->scripted || op->doubtful) {
        op->state = OP_PAUSED;
        op_event(op);
    } else {
        op_end(op, OP_DONE);
    }
}

/* One pass over the round's strands. Returns what it cost. */
static size_t sweep(struct lane *lane, struct op *op) {
    size_t cost = 0;
    bool round_ended = true;
    for (size_t i = 0; i < lane->strands && !op->trouble.kind; i++) {
        struct cursor *cursor = &lane->cursors[i];
        if (cursor->step < cursor->end) cost += advance(op, cursor);
        round_ended &= cursor->step == cursor->end;
    }
    if (!round_ended || op->trouble.kind) return cost;
    next_round(lane, op->schedule);
    return cost + STEP_COST;
}

static struct op *runnable(struct lane *lane) {
    struct op *op = FIRST(struct op, &lane->queue, queue);
    return op && op->state == OP_RUNNING && !op->trouble.kind ? op : NULL;
}

bool executor_poll(struct task *task, bool light) {
    struct lane *lane = task->lane;
    size_t spent = 0, cost = 1;
    for (struct op *op; cost && spent < BUDGET && (op = runnable(lane)); spent += cost) {
        if (light && (!op->schedule->light || op->before || op->after)) break;
        if (!lane->cursors && !begin_run(lane, op)) {
            op_trouble(op, TROUBLE_MEMORY, ANY_PEER, 0);
        } else if (op->before) {
            copy_some(&op->before, cost = BUDGET);
        } else if (lane->round < op->schedule->round_count) {
            cost = sweep(lane, op);
        } else if (op->after) {
            copy_some(&op->after, cost = BUDGET);
        } else {
            end_run(lane, op);
            cost = STEP_COST;
        }
    }
    return spent;
}

void executor_arm(struct task *task) {
    struct lane *lane = task->lane;
    for (size_t i = 0; runnable(lane) && i < lane->strands; i++)
        if (lane->cursors[i].link) engine_arm(lane->cursors[i].link);
}
