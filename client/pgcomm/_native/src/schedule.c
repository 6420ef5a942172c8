#include "schedule.h"
#include "arithmetic.h"
#include "list.h"

#define LIGHT (128 * 1024)
#define HEAVY (16 * 1024 * 1024)

static bool reach(struct schedule *schedule, struct operand operand, int64_t size, int64_t turns) {
    int64_t end;
    if ((uint64_t)operand.buffer >= schedule->buffer_count || operand.offset < 0 || operand.stride < 0 ||
        __builtin_mul_overflow(operand.stride, turns - 1, &end) ||
        __builtin_add_overflow(end, operand.offset, &end) || __builtin_add_overflow(end, size, &end))
        return false;
    schedule->extents[operand.buffer] = MAX(schedule->extents[operand.buffer], (size_t)end);
    return true;
}

static bool check_step(struct schedule *schedule, const struct step *step, int64_t turns) {
    int64_t kind = step->kind, size = step->size;
    if ((uint64_t)kind > STEP_APPLY || size < 0 || size > INT64_MAX / 2 || (uint64_t)step->peer > INT32_MAX)
        return false;
    if (kind == STEP_FOLD || kind == STEP_APPLY) {
        if ((uint64_t)step->kernel >= KERNEL_COUNT || (uint64_t)step->number >= NUMBER_COUNT ||
            !kernel_exists(step->kernel, step->number) || size % number_size(step->number) ||
            (kind == STEP_APPLY) != (step->kernel >= KERNEL_divide))
            return false;
    }
    if (kind <= STEP_FOLD) schedule->ranks = MAX(schedule->ranks, step->peer + 1);
    bool widens = kind == STEP_APPLY && step->kernel == KERNEL_widen;
    bool narrows = kind == STEP_APPLY && step->kernel == KERNEL_narrow;
    return reach(schedule, step->source, kind == STEP_RECEIVE ? 0 : size << narrows, turns) &&
           reach(schedule, step->target, kind == STEP_SEND ? 0 : size << widens, turns);
}

bool schedule_check(struct schedule *schedule) {
    double bytes = 0;
    int64_t turns = 1, loop_start = schedule->round_count;
    /* Backwards, since a loop is described at its end. */
    for (int64_t r = schedule->round_count - 1; r >= 0; r--) {
        struct round round = schedule->rounds[r];
        if (round.turns < 1 ||
            (round.turns > 1 && (r >= loop_start || (uint64_t)round.loop_start > (uint64_t)r)))
            return false;
        if (round.turns > 1) loop_start = round.loop_start;
        if (round.turns > 1 || r < loop_start) turns = round.turns;
        int64_t first = r ? schedule->rounds[r - 1].strands_end : 0;
        if (first < 0 || first > round.strands_end || (uint64_t)round.strands_end > schedule->strand_count)
            return false;
        schedule->most_strands = MAX(schedule->most_strands, (size_t)(round.strands_end - first));
        for (int64_t strand = first; strand < round.strands_end; strand++) {
            int64_t begin = strand ? schedule->strand_ends[strand - 1] : 0,
                    end = schedule->strand_ends[strand];
            if (begin < 0 || begin > end || (uint64_t)end > schedule->step_count) return false;
            for (const struct step *step = schedule->steps + begin; step < schedule->steps + end; step++) {
                if (!check_step(schedule, step, turns)) return false;
                bytes += (double)turns * (step->size + STEP_COST);
            }
        }
    }
    for (size_t i = SCRATCH + 1; i < schedule->buffer_count; i++)
        schedule->bytes = schedule->buffer_count <= 3 ? MAX(schedule->bytes, schedule->extents[i])
                                                      : schedule->bytes + schedule->extents[i];
    schedule->heavy = bytes >= HEAVY;
    schedule->light = bytes <= LIGHT;
    return schedule->buffer_count > SCRATCH;
}
