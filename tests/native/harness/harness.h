/* Runs the core without Python, so that a sanitizer sees all of it. Each rank is an engine. */
#pragma once

#include "engine.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_RANKS 4
#define LANES 2
#define LONG_ENOUGH 30 /* seconds. Whatever waits this long hangs. */

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* main.c */
_Noreturn void fail(const char *file, int line, const char *condition);
/* Counts that a case has come up, so that the test can tell that it was reached. */
void saw(const char *what);

/* Each scenario does one trial. */
void try_collectives(uint64_t seed);
void try_messages(uint64_t seed);
void try_flood(uint64_t seed);
void try_halting(uint64_t seed);
void try_copies(uint64_t seed);
void fuzz_tcp(uint64_t seed);
void fuzz_shared_memory(uint64_t seed);
void fuzz_schedules(uint64_t seed);

static inline uint64_t draw(uint64_t *random) {
    uint64_t bits = *random += 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93u;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93u;
    return bits ^ bits >> 32;
}

static inline uint64_t below(uint64_t *random, uint64_t limit) { return draw(random) % limit; }

static inline bool one_in(uint64_t *random, uint64_t odds) { return !below(random, odds); }

/* Up to about 2^bits. Each magnitude is as likely, and many lie at a power of two or beside one. */
static inline size_t some_size(uint64_t *random, int bits) {
    size_t power = (size_t)1 << below(random, bits + 1);
    return one_in(random, 3) ? power + below(random, 3) - 1 : power - below(random, power / 2 + 1);
}

/* A wrong value for a field, of the kinds that slip past a careless check. */
static inline uint64_t distort(uint64_t *random, uint64_t value) {
    switch (below(random, 7)) {
    case 0: return below(random, 6);
    case 1: return value + below(random, 9) - 4;
    case 2: return value + some_size(random, 21);
    case 3: return some_size(random, 21);
    case 4: return -some_size(random, 21);
    case 5: return value ^ (uint64_t)1 << below(random, 64);
    default: return some_size(random, 63);
    }
}

/* ranks.c */
struct rank {
    struct engine engine;
    struct lane lanes[LANES];
    int number, size;
    uint64_t random; /* its own, for what the ranks need not agree on */
    bool drives;     /* or else it leaves everything to the engine's thread */
    int fds[2 * LANES * MOST_RANKS], fd_count;
};

void rank_init(struct rank *, int number, int size, const double *clock);
void rank_attach(struct rank *, int lane, int peer, bool messages, int fd, int segment);
void rank_halt(struct rank *);
void rank_hang_up(struct rank *); /* after it has halted */
void rank_free(struct rank *);
void connect_unix(int ends[2]);
void connect_tcp(int ends[2]);

/* calls.c: operations with their memory, and with the result that they must have. */
struct memory {
    char *data, *expected;
    char *spread; /* if not NULL, the caller's array: each byte of `data`, and then a gap */
    size_t size;
};

struct call {
    struct op op;
    struct rank *rank;
    struct memory source, target;
    char *buffers[3];

    struct schedule schedule;
    struct step steps[16];
    int64_t strand_ends[16];
    struct round rounds[4];
    size_t extents[3];

    struct part part;
    int sender;
};

struct message {
    int lane, from, to;
    uint64_t tag, seed;
    size_t size;
    bool from_any;
};

/* Ranks that pass one seed get their parts of one collective, on arrays of up to about 2^bits bytes. */
struct call *new_collective(struct rank *, int lane, uint64_t seed, int bits);
struct call *new_message(struct rank *, const struct message *, bool sending);
void call_start(struct call *);
void call_drive(struct call *, double seconds);
/* False if the engine has halted or any operation has met trouble first. */
bool call_wait(struct call *);
enum withdrawal call_withdraw(struct call *);
bool call_is_right(const struct call *);
/* It must have ended, or its engine halted. Its memory is overwritten, as a caller may then do. */
void call_free(struct call *);
