/* Sound ranks, each with a caller's thread and its engine's, over shared memory and loopback TCP. */
#include "harness.h"
#include <unistd.h>

#define MOST_CALLS 1100

struct member {
    struct rank rank;
    pthread_t thread;
    void (*body)(struct member *);
    uint64_t script; /* the same on every rank */
    bool may_fail;
    struct call *calls[MOST_CALLS]; /* that it has started */
    size_t call_count;
};

/* Sometimes long enough for its peers to park their links, and rarely for their threads to fall asleep. */
static void dawdle(struct rank *rank) {
    if (one_in(&rank->random, 6)) usleep(one_in(&rank->random, 100) ? 25000 : some_size(&rank->random, 9));
}

static struct call *start(struct member *member, struct call *call) {
    CHECK(member->call_count < MOST_CALLS);
    call_start(call);
    return member->calls[member->call_count++] = call;
}

/* Waits for all that it has started, in any order. After a failure, what did succeed must still be right. */
static void settle(struct member *member) {
    while (member->call_count) {
        size_t chosen = below(&member->rank.random, member->call_count);
        struct call *call = member->calls[chosen];
        member->calls[chosen] = member->calls[--member->call_count];
        if (!call_wait(call)) {
            CHECK(member->may_fail);
            rank_halt(&member->rank);
        }
        if (call->op.state == OP_DONE) CHECK(call_is_right(call));
        saw(call->op.state == OP_DONE ? "success" : call->op.trouble.kind ? "trouble" : "halt");
        call_free(call);
    }
}

static void run_collectives(struct member *member) {
    for (int i = 0; i < 24; i++) {
        int lane = below(&member->script, LANES);
        dawdle(&member->rank);
        start(member, new_collective(&member->rank, lane, draw(&member->script), 21));
        if (one_in(&member->rank.random, 2)) settle(member);
    }
    settle(member);
}

/* A receive that is withdrawn is made again, and must then get the same message. */
static void receive(struct member *member, const struct message *message) {
    struct rank *rank = &member->rank;
    struct call *call = start(member, new_message(rank, message, false));
    if (!one_in(&rank->random, 3)) return;
    if (rank->drives) call_drive(call, 100e-6);
    dawdle(rank);
    if (call_withdraw(call) != WITHDRAWN) return;
    saw(call->part.matched ? "a message put back" : "a receive withdrawn");
    call_free(member->calls[--member->call_count]);
    receive(member, message);
}

static void run_messages(struct member *member) {
    struct rank *rank = &member->rank;
    uint64_t *script = &member->script;
    struct message messages[60];
    for (size_t i = 0; i < COUNT(messages); i++) {
        struct message *each = &messages[i];
        each->lane = below(script, LANES);
        each->from = below(script, rank->size);
        each->to = below(script, rank->size);
        each->from_any = one_in(script, 5) && each->from != each->to;
        each->tag = each->from_any ? 100 + i : below(script, 3);
        each->seed = draw(script);
        each->size = some_size(script, one_in(script, 10) ? 23 : 19);
    }
    /* Its sends and its receives each keep their order, but either may run ahead. */
    for (size_t sent = 0, received = 0; sent + received < 2 * COUNT(messages);) {
        bool sends = received == COUNT(messages) || (sent < COUNT(messages) && one_in(&rank->random, 2));
        const struct message *message = &messages[sends ? sent++ : received++];
        if ((sends ? message->from : message->to) != rank->number) continue;
        dawdle(rank);
        if (sends) start(member, new_message(rank, message, true));
        else receive(member, message);
    }
    settle(member);
}

static void pass_word(struct member *member) {
    struct message word = {.to = 1, .tag = 1};
    CHECK(call_wait(start(member, new_message(&member->rank, &word, !member->rank.number))));
}

/* Rank 0 sends 16 MiB in small messages before rank 1 asks for any. Twice, for the window to open again. */
static void run_flood(struct member *member) {
    bool sends = !member->rank.number;
    for (int wave = 0; wave < 2 && member->rank.number < 2; wave++) {
        for (int i = 0; i < 2 * !sends; i++) pass_word(member);
        for (int i = 0; i < 1024; i++) {
            struct message message = {.to = 1, .seed = draw(&member->script)};
            message.size = i % 64 == 63 ? 0 : 16384 + below(&member->script, 1024);
            start(member, new_message(&member->rank, &message, sends));
        }
        if (sends) {
            pass_word(member);
            CHECK(member->calls[0]->op.state == OP_DONE && !op_ended(&member->calls[1022]->op));
            pass_word(member);
        }
        settle(member);
    }
}

static void *run_member(void *argument) {
    struct member *member = argument;
    member->body(member);
    if (member->may_fail) {
        rank_halt(&member->rank);
        rank_hang_up(&member->rank);
    }
    return NULL;
}

static void join(struct rank *first, struct rank *second, bool tcp) {
    for (int i = 0; i < 2 * LANES; i++) {
        int ends[2], segment = tcp ? -1 : shm_new_segment();
        CHECK(tcp || segment >= 0);
        (tcp ? connect_tcp : connect_unix)(ends);
        rank_attach(first, i / 2, second->number, i % 2, ends[0], segment);
        rank_attach(second, i / 2, first->number, i % 2, ends[1], segment);
        if (!tcp) close(segment);
    }
}

/* The links open while the ranks are already calling. */
static void run_group(uint64_t seed, void (*body)(struct member *), bool halts) {
    uint64_t random = seed, script = draw(&random);
    int size = 2 + below(&random, MOST_RANKS - 1), hosts = 1 + seed % 3;
    struct member *members = calloc(size, sizeof *members);
    for (int i = 0; i < size; i++) {
        struct member *member = &members[i];
        *member = (struct member){.body = body, .script = script, .may_fail = halts};
        rank_init(&member->rank, i, size, NULL);
        member->rank.random = draw(&random);
        member->rank.drives = one_in(&random, 2);
        saw(member->rank.drives ? "a caller that drives" : "a caller that does not");
        CHECK(!engine_start(&member->rank.engine));
        CHECK(!pthread_create(&member->thread, NULL, run_member, member));
    }
    for (int i = 0; i < size; i++)
        for (int j = 0; j < i; j++) {
            join(&members[i].rank, &members[j].rank, i % hosts != j % hosts);
            saw(i % hosts != j % hosts ? "TCP" : "shared memory");
        }
    if (halts) {
        usleep(some_size(&random, 15));
        rank_halt(&members[below(&random, size)].rank);
    }
    for (int i = 0; i < size; i++) pthread_join(members[i].thread, NULL);
    for (int i = 0; i < size; i++) rank_free(&members[i].rank);
    free(members);
}

void try_collectives(uint64_t seed) { run_group(seed, run_collectives, false); }

void try_messages(uint64_t seed) { run_group(seed, run_messages, false); }

void try_flood(uint64_t seed) { run_group(seed, run_flood, false); }

void try_halting(uint64_t seed) { run_group(seed, seed % 2 ? run_messages : run_collectives, true); }
