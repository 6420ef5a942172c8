/* Whatever comes over a link, each operation ends in success or trouble, and keeps to its buffers. */
#include "fuzz.h"

#define CALLS 8
#define TURN 1e-3 /* long enough that a task which does not move is parked */
#define MOST_TURNS 400

void duel_init(struct duel *duel, uint64_t seed) {
    *duel = (struct duel){.random = seed, .clock = 1};
    duel->messages = !one_in(&duel->random, 3);
    duel->odds = one_in(&duel->random, 5) ? 0 : 1 + some_size(&duel->random, 5);
    for (int i = 0; i < 2; i++) {
        rank_init(&duel->ranks[i], i, 2, &duel->clock);
        duel->ranks[i].random = draw(&duel->random);
    }
}

bool duel_spoils(struct duel *duel) {
    bool spoils = duel->odds && one_in(&duel->random, duel->odds);
    duel->spoiled |= spoils;
    return spoils;
}

void distort_word(uint64_t *random, char *bytes, size_t size) {
    uint64_t word;
    if (size < sizeof word) return;
    bytes += below(random, size / sizeof word) * sizeof word;
    memcpy(&word, bytes, sizeof word);
    word = distort(random, word);
    memcpy(bytes, &word, sizeof word);
}

/* Each rank's part of the same calls. */
static void make_calls(struct duel *duel, struct call *calls[2][CALLS]) {
    uint64_t *random = &duel->random;
    for (int i = 0; i < CALLS; i++) {
        struct message message = {.seed = draw(random)};
        bool large = one_in(random, 8); /* enough to be lent */
        message.to = !(message.from = below(random, 2));
        message.from_any = (message.tag = below(random, 3)) == 2;
        message.size = large * 1024 * 1024 + some_size(random, 17);
        for (int r = 0; r < 2; r++)
            calls[r][i] = duel->messages ? new_message(&duel->ranks[r], &message, r == message.from)
                                         : new_collective(&duel->ranks[r], 0, message.seed, large ? 21 : 18);
    }
}

/* Origins that differ pause a collective, for its owner to look into. That counts as a mismatch here. */
static enum trouble trouble_of(struct call *calls[CALLS], int *error) {
    for (int i = 0; i < CALLS; i++) {
        const struct op *op = &calls[i]->op;
        *error = op->trouble.error;
        if (op->trouble.kind || op->doubtful) return op->doubtful ? TROUBLE_MISMATCH : op->trouble.kind;
    }
    return TROUBLE_NONE;
}

static bool has_settled(struct call *calls[CALLS]) {
    int done = 0, error;
    for (int i = 0; i < CALLS; i++) done += calls[i]->op.state == OP_DONE;
    return done == CALLS || trouble_of(calls, &error);
}

static void take_turn(struct duel *duel, struct rank *rank, struct call *calls[CALLS], int *started) {
    duel->clock += TURN;
    while (*started < CALLS && !one_in(&duel->random, 3)) call_start(calls[(*started)++]);
    engine_lock(&rank->engine);
    engine_serve(&rank->engine);
    engine_unlock(&rank->engine);
}

void duel_run(struct duel *duel, const struct medium *medium, void *state) {
    struct call *calls[2][CALLS];
    int started[2] = {0}, turn = 0;
    make_calls(duel, calls);
    bool cut_short = one_in(&duel->random, duel->odds ? 5 : 2), settled = false;
    /* Spoiled traffic can leave both ranks waiting, as a silent peer does. A hang-up must end that. */
    int hang_up_at = cut_short ? below(&duel->random, 30) : MOST_TURNS;
    for (; !settled; turn++) {
        CHECK(turn < hang_up_at + MOST_TURNS);
        if (turn == hang_up_at) {
            CHECK(cut_short || duel->spoiled);
            medium->hang_up(state);
        }
        int r = below(&duel->random, 2);
        if (turn < hang_up_at) medium->carry(duel, state, r);
        take_turn(duel, &duel->ranks[r], calls[r], &started[r]);
        settled = has_settled(calls[0]) && has_settled(calls[1]);
    }
    for (int r = 0; r < 2; r++) {
        int error = 0;
        enum trouble trouble = trouble_of(calls[r], &error);
        CHECK(trouble != TROUBLE_TIMEOUT && trouble != TROUBLE_MEMORY);
        if (!duel->spoiled)
            CHECK(!trouble || (cut_short && trouble == TROUBLE_LINK && error != LINK_GARBLED));
        saw(!trouble                      ? "success"
            : trouble == TROUBLE_MISMATCH ? "a mismatch"
            : error == LINK_GARBLED       ? "a garbled link"
                                          : "a closed link");
        rank_halt(&duel->ranks[r]);
        for (int i = 0; i < CALLS; i++) {
            const struct memory *source = &calls[r][i]->source;
            if (source->size && !source->spread) CHECK(!memcmp(source->data, source->expected, source->size));
            if (calls[r][i]->op.state == OP_DONE && !duel->spoiled) CHECK(call_is_right(calls[r][i]));
            call_free(calls[r][i]);
        }
        rank_free(&duel->ranks[r]);
    }
}
