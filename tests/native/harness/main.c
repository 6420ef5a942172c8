/* harness SCENARIO FIRST_SEED TRIALS */
#include "arithmetic.h"
#include "harness.h"
#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

static const struct {
    const char *name;
    void (*run)(uint64_t seed);
} scenarios[] = {
    {"collectives", try_collectives},
    {"messages", try_messages},
    {"flood", try_flood},
    {"halting", try_halting},
    {"copies", try_copies},
    {"fuzz-tcp", fuzz_tcp},
    {"fuzz-shared-memory", fuzz_shared_memory},
    {"fuzz-schedules", fuzz_schedules},
};

static struct {
    const char *_Atomic what;
    _Atomic unsigned count;
} cases[32];

_Noreturn void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: it is not true that %s\n", file, line, condition);
    _exit(1);
}

/* Relaxed, or it would order the ranks' threads and hide their races. */
void saw(const char *what) {
    for (size_t i = 0;; i++) {
        CHECK(i < COUNT(cases));
        const char *there = NULL;
        if (atomic_compare_exchange_strong_explicit(&cases[i].what, &there, what, memory_order_relaxed,
                                                    memory_order_relaxed) ||
            !strcmp(there, what)) {
            atomic_fetch_add_explicit(&cases[i].count, 1, memory_order_relaxed);
            return;
        }
    }
}

int main(int count, char **arguments) {
    CHECK(count == 4);
    size_t chosen = 0;
    while (strcmp(scenarios[chosen].name, arguments[1])) CHECK(++chosen < COUNT(scenarios));
    uint64_t first = strtoull(arguments[2], NULL, 10), trials = strtoull(arguments[3], NULL, 10);
    setlinebuf(stdout);
    for (uint64_t seed = first; seed < first + trials; seed++) {
        printf("seed %" PRIu64 "\n", seed);
        alarm(2 * LONG_ENOUGH);
        arithmetic_init(seed % 2);
        scenarios[chosen].run(seed);
    }
    for (size_t i = 0; i < COUNT(cases) && cases[i].what; i++)
        printf("saw %s: %u\n", cases[i].what, cases[i].count);
    return 0;
}
