/* A schedule is what one rank does in one collective, as data. The algorithms in Python write it.
 *
 * It is a series of rounds. A round's strands go on side by side, and each does its steps in order.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SCRATCH 0     /* the buffer that the executor provides */
#define STEP_COST 256 /* what a step takes beside its data, in bytes */

enum step_kind {
    STEP_SEND,    /* `source` to `peer` */
    STEP_RECEIVE, /* `target` from `peer` */
    STEP_FOLD,    /* `target` gets the kernel of `source` and what `peer` sends */
    STEP_COPY,    /* `source` to `target` */
    STEP_APPLY,   /* `target` gets the kernel of `source`; `peer` is the divisor */
};

enum step_flag {
    STEP_LENDABLE = 1,     /* a send that meets a receive, and not a fold */
    STEP_THEIRS_FIRST = 2, /* the order of a fold's operands */
    STEP_BEHIND = 4,       /* a fold that may overwrite what the first strand's one step is sending */
};

/* In each turn of a loop, it lies `stride` bytes further on. */
struct operand {
    int64_t buffer, offset, stride;
};

struct step {
    int64_t kind, flags, peer, kernel, number;
    int64_t size; /* in bytes; for `widen` and `narrow`, of the 16-bit side */
    struct operand source, target;
};

struct round {
    int64_t strands_end;
    int64_t loop_start, turns; /* the rounds from `loop_start` to this one are run `turns` times */
};

struct schedule {
    const struct step *steps;
    const int64_t *strand_ends;
    const struct round *rounds;
    size_t step_count, strand_count, round_count, buffer_count;

    /* What `schedule_check` finds. */
    size_t *extents; /* how large each buffer must be; the caller provides the room, zeroed */
    size_t most_strands;
    size_t bytes;  /* of the larger of a source and a target, or of all of a list of buffers */
    int64_t ranks; /* how large the group must be */
    bool heavy;    /* it moves so much that waking a thread is nothing to it */
    bool light;    /* it moves so little that it may run with the GIL held */
};

/* False if running it could go outside its tables, or outside buffers of `extents`. */
bool schedule_check(struct schedule *);
