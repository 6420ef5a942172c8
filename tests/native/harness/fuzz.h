/* Two ranks in one thread, on a clock of their own, with something between them that spoils their traffic. */
#pragma once

#include "harness.h"

struct duel {
    struct rank ranks[2];
    double clock;
    uint64_t random;
    bool messages; /* or else collectives */
    int odds;      /* one in so many headers is spoiled; 0 for none */
    bool spoiled;  /* so that a result may be wrong */
};

struct medium {
    /* Before each turn of rank `to`. */
    void (*carry)(struct duel *, void *state, int to);
    void (*hang_up)(void *state);
};

void duel_init(struct duel *, uint64_t seed);
/* Whether to spoil what is at hand. */
bool duel_spoils(struct duel *);
void duel_run(struct duel *, const struct medium *, void *state);
/* Changes one of the first 64-bit words of `size` bytes, which is where headers have their fields. */
void distort_word(uint64_t *random, char *bytes, size_t size);
