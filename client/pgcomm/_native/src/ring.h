/* The latest operations that an engine has ended.
 *
 * It is plain numbers in memory that the owner provides, so it may be a file that outlives the process.
 * Readers take no lock: they read the count before and after they copy. `pgproto.timeline` has the same
 * layout.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct ring_entry {
    double started, ended;
    double waited, starved; /* the ring's totals, with this operation */
    int64_t number;         /* a collective's place in its lane, or a message's tag */
    uint64_t bytes;
    uint32_t call;                 /* the owner's number for the lane, the signature and the call site */
    int32_t peer;                  /* of a single message, or -1 */
    bool ordered, failed, patient; /* the last has no deadline */
};

struct ring_memory {
    _Alignas(sizeof(struct ring_entry)) _Atomic uint64_t count; /* of all entries so far */
    _Alignas(sizeof(struct ring_entry)) struct ring_entry entries[];
};

struct ring {
    struct ring_memory *memory; /* NULL if nothing is recorded */
    size_t capacity;
    double last_end;
    double waited;  /* for operations. Where they overlap, each counts from the end of the one before */
    double starved; /* how long the callers could have run, but had no core */

    double sample_at, sampled;
    pthread_t sampled_thread;
};

/* How long this thread has given its core away while it waited, which is no starvation. */
extern _Thread_local double time_yielded;

/* False unless `size` is that of the count and a power of two of entries. */
bool ring_init(struct ring *, void *memory, size_t size);
/* Brings `starved` up to date, on a caller's thread. It takes microseconds, so it is due only at `sample_at`.
 */
void ring_sample(struct ring *, double now);
void ring_add(struct ring *, struct ring_entry);
