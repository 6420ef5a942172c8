/* A third party in a shared-memory link, which spoils cells, counters and loans between the ranks' turns. */
#include "fuzz.h"
#include "shm.h"
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

struct segment {
    struct direction *directions; /* by sender */
    uint32_t seen[2];             /* cells */
    int doorbells[2];
};

static void spoil_cell(uint64_t *random, struct direction *direction, struct cell *cell) {
    bool in_ring = cell->size > IN_CELL && cell->size != LOAN && cell->offset < RING - IN_CELL;
    switch (below(random, 9)) {
    case 0: cell->size = distort(random, cell->size); break;
    case 1: cell->size = cell->header.size = distort(random, cell->size); break;
    case 2: cell->size = LOAN, cell->address = one_in(random, 2) ? (uintptr_t)direction : draw(random); break;
    case 3:
        cell->offset = one_in(random, 2) ? distort(random, cell->offset) : RING - some_size(random, 16);
        break;
    case 4: cell->header.stamp = below(random, 6); break;
    case 5: distort_word(random, (char *)&cell->header, sizeof cell->header); break;
    case 6:
        for (char *byte = (char *)&cell->size; byte < (char *)(cell + 1); byte++) *byte = draw(random);
        break;
    default: distort_word(random, in_ring ? direction->ring + cell->offset : cell->bytes, IN_CELL);
    }
}

static void spoil_counter(uint64_t *random, struct direction *direction, uint32_t seen) {
    struct cell *next = &direction->cells[seen % CELLS];
    switch (below(random, 8)) {
    case 0: direction->freed = distort(random, direction->freed); break;
    case 1: direction->freed = seen; break;
    case 2: direction->borrowed = distort(random, direction->borrowed); break;
    case 3: direction->no_loans = !direction->no_loans; break;
    case 4: direction->token = distort(random, direction->token); break;
    case 5: direction->token_address = distort(random, direction->token_address); break;
    case 6: direction->receiver_sleeps = direction->sender_sleeps = below(random, 2); break;
    default: /* a cell that nobody has sent */
        *next = direction->cells[below(random, MIN(seen + 1, CELLS))];
        next->number = seen + 1;
    }
}

static void carry(struct duel *duel, void *state, int to) {
    struct segment *segment = state;
    struct direction *direction = &segment->directions[!to];
    uint32_t *seen = &segment->seen[!to];
    for (struct cell *cell; (cell = &direction->cells[*seen % CELLS])->number == *seen + 1; ++*seen) {
        if (cell->size == LOAN) saw("a loan");
        if (!duel_spoils(duel)) continue;
        do spoil_cell(&duel->random, direction, cell);
        while (one_in(&duel->random, 3));
    }
    int side = below(&duel->random, 2);
    if (one_in(&duel->random, 4) && duel_spoils(duel)) {
        spoil_counter(&duel->random, &segment->directions[side], segment->seen[side]);
        send(segment->doorbells[!to], "noise", 5, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

static void hang_up(void *state) { CHECK(!shutdown(((struct segment *)state)->doorbells[0], SHUT_RDWR)); }

void fuzz_shared_memory(uint64_t seed) {
    struct duel duel;
    struct segment segment = {0};
    int file = shm_new_segment();
    size_t size = 2 * sizeof(struct direction);
    duel_init(&duel, seed);
    connect_unix(segment.doorbells);
    segment.directions = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(segment.directions != MAP_FAILED);
    for (int r = 0; r < 2; r++) rank_attach(&duel.ranks[r], 0, !r, duel.messages, segment.doorbells[r], file);
    close(file);
    /* A loan that cannot be read does no harm: it comes through the ring. */
    if (one_in(&duel.random, 6)) segment.directions[below(&duel.random, 2)].token_address = 0;
    duel_run(&duel, &(struct medium){carry, hang_up}, &segment);
    munmap(segment.directions, size);
}
