/* Operations with their memory and the result that they must have, and what the binding does with them. */
#include "arithmetic.h"
#include "harness.h"
#include <poll.h>
#include <sys/eventfd.h>

#define GAP 0x5a
/* The oracle's loops touch only their own thread's memory, and would take most of the time. */
#define UNWATCHED __attribute__((no_sanitize("address", "thread", "undefined")))

enum { SOURCE = 1, TARGET };

/* Each block has exactly its size, so that the sanitizer sees any step outside. */
static void allocate(struct memory *memory, size_t size) {
    *memory = (struct memory){memset(malloc(size), GAP, size), calloc(size, 1), NULL, size};
}

/* Adds the array that rank `owner` passes, as 32-bit numbers. */
UNWATCHED static void add_input(char *to, size_t size, uint64_t seed, int owner) {
    uint32_t number = seed + owner * 0x10001, step = (seed >> 32 | 1) + 2 * owner;
    for (size_t i = 0; i < size / 4; i++) ((uint32_t *)to)[i] += number += step;
    for (size_t i = size - size % 4; i < size; i++) to[i] += number += step;
}

static void set_input(struct memory *source, uint64_t seed, int owner) {
    add_input(source->expected, source->size, seed, owner);
    memcpy(source->data, source->expected, source->size);
}

/* Has the core pack the data from a strided array, or unpack it into one. */
UNWATCHED static void spread(struct memory *memory, struct copy **chain, bool packing) {
    memory->spread = memset(malloc(2 * memory->size), GAP, 2 * memory->size);
    for (size_t i = 0; packing && i < memory->size; i++) memory->spread[2 * i] = memory->data[i];
    if (packing) memset(memory->data, GAP, memory->size);
    struct strided dense = {memory->data, (ptrdiff_t[]){1}}, wide = {memory->spread, (ptrdiff_t[]){2}};
    ptrdiff_t shape = memory->size;
    CHECK(copy_add(chain, packing ? wide : dense, packing ? dense : wide, 1, &shape, 1, false));
}

UNWATCHED static bool is_right(const struct memory *memory) {
    for (size_t i = 0; memory->spread && i < memory->size; i++)
        if (memory->spread[2 * i] != memory->expected[i] || memory->spread[2 * i + 1] != GAP) return false;
    return !memory->size || !memcmp(memory->data, memory->expected, memory->size);
}

static struct call *new_call(struct rank *rank, int lane) {
    struct call *call = calloc(1, sizeof *call);
    call->rank = rank;
    op_init(&call->op, &rank->lanes[lane]);
    return call;
}

static void add_step(struct call *call, struct step step) { call->steps[call->schedule.step_count++] = step; }

static void end_strand(struct call *call) {
    call->strand_ends[call->schedule.strand_count++] = call->schedule.step_count;
}

static void add_strand(struct call *call, struct step step) { add_step(call, step), end_strand(call); }

static void end_round(struct call *call, int64_t turns) {
    call->rounds[call->schedule.round_count++] = (struct round){call->schedule.strand_count, 0, turns};
}

/* Its large blocks are lent. */
static void all_gather(struct call *call, uint64_t seed, size_t size) {
    const struct rank *rank = call->rank;
    allocate(&call->source, size);
    allocate(&call->target, size * rank->size);
    set_input(&call->source, seed, rank->number);
    for (int peer = 0; peer < rank->size; peer++) {
        struct step step = {.peer = peer, .size = size, .source = {SOURCE}, .target = {TARGET, peer * size}};
        step.kind = peer == rank->number ? STEP_COPY : STEP_RECEIVE;
        add_strand(call, step);
        step.kind = STEP_SEND, step.flags = STEP_LENDABLE;
        if (peer != rank->number) add_strand(call, step);
        char *block = calloc(size, 1);
        add_input(block, size, seed, peer);
        memcpy(call->target.expected + peer * size, block, size);
        free(block);
    }
    end_round(call, 1);
}

static struct step fold(int peer, enum number number, size_t size, struct operand ours, struct operand out) {
    return (struct step){STEP_FOLD, 0, peer, KERNEL_sum, number, size, ours, out};
}

/* A loop, each turn of which sums one piece in the scratch memory. */
static void all_reduce(struct call *call, uint64_t seed, size_t size) {
    const struct rank *rank = call->rank;
    size_t turns = 1 + seed / 7 % 5, piece = size / turns / 4 * 4;
    struct operand source = {SOURCE, 0, piece}, target = {TARGET, 0, piece}, sum = {SCRATCH};
    allocate(&call->source, turns * piece);
    allocate(&call->target, turns * piece);
    set_input(&call->source, seed, rank->number);
    add_strand(call, (struct step){STEP_COPY, .size = piece, .source = source, .target = sum});
    end_round(call, 1);
    for (int peer = 0; peer < rank->size; peer++) {
        add_input(call->target.expected, turns * piece, seed, peer);
        if (peer != rank->number)
            add_strand(call, (struct step){STEP_SEND, .peer = peer, .size = piece, .source = source});
    }
    for (int peer = 0; peer < rank->size; peer++)
        if (peer != rank->number) add_step(call, fold(peer, NUMBER_uint32, piece, sum, sum));
    add_strand(call, (struct step){STEP_COPY, .size = piece, .source = sum, .target = target});
    end_round(call, turns);
}

/* Each rank adds its neighbour's array to the very one that it is sending on. */
static void add_in_place(struct call *call, uint64_t seed, size_t size) {
    const struct rank *rank = call->rank;
    int next = (rank->number + 1) % rank->size, previous = (rank->number + rank->size - 1) % rank->size;
    struct operand array = {TARGET};
    allocate(&call->target, size -= size % 4);
    set_input(&call->target, seed, rank->number);
    add_input(call->target.expected, size, seed, previous);
    struct step step = fold(previous, NUMBER_uint32, size, array, array);
    step.flags = STEP_BEHIND | STEP_THEIRS_FIRST * (rank->number % 2);
    add_strand(call, (struct step){STEP_SEND, .peer = next, .size = size, .source = array});
    add_strand(call, step);
    end_round(call, 1);
}

/* The mean of two neighbours' float16, by way of float32. From 1024 to 2047, its bits count in ones. */
UNWATCHED static void average(struct call *call, uint64_t seed, size_t size) {
    const struct rank *rank = call->rank;
    int next = (rank->number + 1) % rank->size, previous = (rank->number + rank->size - 1) % rank->size;
    allocate(&call->source, size = size / 4 * 2);
    allocate(&call->target, size);
    for (size_t i = 0; i < size / 2; i++) {
        uint16_t bits = 0x6400 + (seed + i) % 997;
        ((uint16_t *)call->source.expected)[i] = bits + 2 * rank->number;
        ((uint16_t *)call->target.expected)[i] = bits + rank->number + previous;
    }
    memcpy(call->source.data, call->source.expected, size);
    struct operand wide = {SCRATCH}, sum = {SCRATCH, 2 * size};
    add_strand(call, (struct step){STEP_APPLY, 0, 0, KERNEL_widen, NUMBER_float16, size, {SOURCE}, wide});
    end_round(call, 1);
    add_strand(call, (struct step){STEP_SEND, .peer = next, .size = 2 * size, .source = wide});
    add_step(call, fold(previous, NUMBER_float32, 2 * size, wide, sum));
    add_step(call, (struct step){STEP_APPLY, 0, 2, KERNEL_divide, NUMBER_float32, 2 * size, sum, sum});
    add_strand(call, (struct step){STEP_APPLY, 0, 0, KERNEL_narrow, NUMBER_float16, size, sum, {TARGET}});
    end_round(call, 1);
}

struct call *new_collective(struct rank *rank, int lane, uint64_t seed, int bits) {
    static void (*const kinds[])(struct call *, uint64_t, size_t) = {all_gather, all_gather, all_reduce,
                                                                     add_in_place, average};
    struct call *call = new_call(rank, lane);
    size_t kind = below(&seed, COUNT(kinds)), size = some_size(&seed, bits);
    call->schedule = (struct schedule){call->steps, call->strand_ends, call->rounds, .buffer_count = 3,
                                       .extents = call->extents};
    kinds[kind](call, call->op.digest = draw(&seed), size);
    CHECK(schedule_check(&call->schedule) && call->schedule.ranks <= rank->size);
    CHECK(call->extents[SOURCE] == call->source.size && call->extents[TARGET] == call->target.size);
    if (one_in(&rank->random, 8)) spread(&call->target, &call->op.after, false);
    if (one_in(&rank->random, 8) && call->source.size) spread(&call->source, &call->op.before, true);
    call->buffers[SOURCE] = call->source.data;
    call->buffers[TARGET] = call->target.data;
    call->op.buffers = call->buffers;
    call->op.schedule = &call->schedule;
    return call;
}

struct call *new_message(struct rank *rank, const struct message *message, bool sending) {
    static char description[] = "some array, from some line";
    struct call *call = new_call(rank, message->lane);
    struct memory *memory = sending ? &call->source : &call->target;
    allocate(memory, message->size);
    if (sending) set_input(memory, message->seed, 0);
    else add_input(memory->expected, message->size, message->seed, 0);
    call->sender = message->from;
    call->part = (struct part){
        .op = &call->op,
        .sending = sending,
        .peer = sending             ? message->to
                : message->from_any ? ANY_PEER
                                    : message->from,
        .tag = message->tag,
        .digest = 1, /* only the sizes and the contents tell messages apart */
        .description = {description, message->seed % sizeof description},
        .data = memory->data,
        .size = message->size,
    };
    if (one_in(&rank->random, 8)) spread(memory, &call->part.copies, sending);
    call->op.parts = &call->part;
    call->op.part_count = call->op.parts_left = 1;
    return call;
}

void call_start(struct call *call) {
    struct engine *engine = &call->rank->engine;
    engine_lock(engine);
    CHECK(op_submit(&call->op, call->op.schedule, 10 * LONG_ENOUGH) || engine->halted);
    engine_unlock(engine);
}

void call_drive(struct call *call, double seconds) {
    struct engine *engine = &call->rank->engine;
    engine_lock(engine);
    for (int light = 1; light >= 0; light--) {
        engine->now = engine_time(engine);
        engine_drive(&call->op, engine->now + (light ? seconds / 100 : seconds), light);
    }
    engine_unlock(engine);
}

/* True if all is well. */
static bool take_events(struct engine *engine) {
    eventfd_t count;
    eventfd_read(engine->event_fd, &count);
    engine->announced = false;
    while (!list_empty(&engine->events)) list_remove(engine->events.next);
    FOR_EACH(struct op, op, &engine->pending, pending) {
        if (op->trouble.kind) return false;
    }
    return !engine->halted;
}

bool call_wait(struct call *call) {
    struct rank *rank = call->rank;
    struct engine *engine = &rank->engine;
    if (rank->drives) call_drive(call, 2e-3);
    engine_lock(engine);
    call->op.watched = true;
    /* Without this the thread must find the work by itself, as it does when nobody awaits. */
    if (!one_in(&rank->random, 4)) engine_hand_over(engine);
    while (take_events(engine) && !op_ended(&call->op)) {
        engine_unlock(engine);
        bool woken = poll(&(struct pollfd){engine->event_fd, POLLIN, 0}, 1, 1000 * LONG_ENOUGH) == 1;
        CHECK(woken);
        engine_lock(engine);
    }
    engine_unlock(engine);
    return call->op.state == OP_DONE;
}

enum withdrawal call_withdraw(struct call *call) {
    engine_lock(&call->rank->engine);
    enum withdrawal outcome = call->op.state == OP_NEW ? TOO_LATE : mailbox_withdraw(&call->op);
    if (outcome == WITHDRAWN) op_end(&call->op, OP_FAILED);
    engine_unlock(&call->rank->engine);
    return outcome;
}

bool call_is_right(const struct call *call) {
    bool receives = call->op.parts && !call->part.sending;
    return is_right(&call->source) && is_right(&call->target) &&
           (!receives || call->part.peer == call->sender);
}

static void discard(struct memory *memory) {
    if (memory->size) explicit_bzero(memory->data, memory->size);
    free(memory->data);
    free(memory->expected);
    free(memory->spread);
}

void call_free(struct call *call) {
    engine_lock(&call->rank->engine);
    CHECK(op_ended(&call->op) || op_end(&call->op, OP_FAILED));
    list_remove(&call->op.event);
    op_free(&call->op);
    engine_unlock(&call->rank->engine);
    discard(&call->source);
    discard(&call->target);
    free(call);
}
