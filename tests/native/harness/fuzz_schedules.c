/* Whatever `schedule_check` passes must keep to its tables, and to buffers of exactly its `extents`. */
#include "fuzz.h"

#define LARGEST_BUFFER (1024 * 1024)

static void *duplicate(const void *table, size_t size) { return memcpy(malloc(size), table, size); }

/* Each of its links leads back to itself, so that its receives get something too. */
static void run(struct rank *rank, double *clock, const struct schedule *schedule) {
    struct lane *lane = &rank->lanes[0];
    struct op op = {0};
    op_init(&op, lane);
    op.schedule = schedule;
    op.buffers = calloc(schedule->buffer_count, sizeof *op.buffers);
    for (size_t i = SCRATCH + 1; i < schedule->buffer_count; i++)
        op.buffers[i] = calloc(schedule->extents[i], 1);
    engine_lock(&rank->engine);
    for (int peer = 0; peer < schedule->ranks; peer++) CHECK(!shm_open_loop(lane_link(lane, peer, false)));
    CHECK(op_submit(&op, true, LONG_ENOUGH));
    for (int turn = 0; turn < 20 && op_awaits_engine(&op); turn++) {
        *clock += 1e-3;
        engine_serve(&rank->engine);
    }
    saw(op.state == OP_DONE ? "success" : "a schedule that does not end");
    engine_halt(&rank->engine);
    op_end(&op, OP_FAILED);
    list_remove(&op.event);
    engine_unlock(&rank->engine);
    for (size_t i = SCRATCH + 1; i < schedule->buffer_count; i++) free(op.buffers[i]);
    free(op.buffers);
}

void fuzz_schedules(uint64_t random) {
    double clock = 1;
    struct rank rank;
    rank_init(&rank, 0, 2, &clock);
    struct call *sound = new_collective(&rank, 0, draw(&random), 10);
    struct schedule schedule = {.step_count = sound->schedule.step_count,
                                .strand_count = sound->schedule.strand_count,
                                .round_count = sound->schedule.round_count,
                                .buffer_count = 3};
    size_t *counts[] = {&schedule.step_count, &schedule.strand_count, &schedule.round_count,
                        &schedule.buffer_count};
    if (one_in(&random, 8)) {
        size_t *count = counts[below(&random, COUNT(counts))];
        *count = below(&random, *count + 2);
    }
    size_t sizes[] = {schedule.step_count * sizeof(struct step), schedule.strand_count * sizeof(int64_t),
                      schedule.round_count * sizeof(struct round)};
    void *tables[] = {duplicate(sound->steps, sizes[0]), duplicate(sound->strand_ends, sizes[1]),
                      duplicate(sound->rounds, sizes[2])};
    call_free(sound);
    do {
        int table = one_in(&random, 2) ? 0 : below(&random, 3);
        distort_word(&random, tables[table], sizes[table]);
    } while (!one_in(&random, 3));
    schedule.steps = tables[0], schedule.strand_ends = tables[1], schedule.rounds = tables[2];
    schedule.extents = calloc(schedule.buffer_count, sizeof *schedule.extents);

    bool passes = schedule_check(&schedule), fits = schedule.ranks <= rank.size;
    for (size_t i = 0; i < schedule.buffer_count; i++) fits &= schedule.extents[i] <= LARGEST_BUFFER;
    /* That the two sides of a copy lie apart is up to the algorithm. */
    for (const struct step *step = schedule.steps; step < schedule.steps + schedule.step_count; step++)
        fits &= step->kind != STEP_COPY || step->source.buffer != step->target.buffer;
    if (!passes) saw("a refusal");
    else if (fits) run(&rank, &clock, &schedule);
    rank_free(&rank);
    free(schedule.extents);
    for (size_t i = 0; i < COUNT(tables); i++) free(tables[i]);
}
