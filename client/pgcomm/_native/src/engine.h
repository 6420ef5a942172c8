/* The engine runs one generation's operations over its links.
 *
 * A caller that waits for an operation drives the engine itself, since a hop between threads costs more than
 * a small collective. What no caller drives is left to the engine's thread, which sleeps on the links.
 * The engine decides nothing about failures: it tells its owner of them, as events.
 *
 * Every function here needs the engine's lock, unless it says otherwise.
 */
#pragma once

#include "link.h"
#include "ring.h"
#include "schedule.h"
#include "strided.h"
#include <pthread.h>

#define BUDGET (256 * 1024) /* about how many bytes one poll moves */

/* Something that moves when it is polled: a lane's collectives, or a mailbox. It is either active, and then
 * somebody polls it, or parked until one of its links has news. */
struct task {
    struct list active;
    struct lane *lane;
    bool (*poll)(struct task *, bool light); /* true if anything moved; `light` leaves large copies out */
    void (*arm)(struct task *);              /* calls `engine_arm` on the links that it waits for */
    double moved_at, attended_at;            /* the second is when a caller was last at it */
};

enum op_state {
    OP_NEW,
    OP_QUEUED,  /* behind another collective of its lane */
    OP_RUNNING, /* its schedule or its messages */
    OP_PAUSED,  /* it is the owner's turn */
    OP_DONE,
    OP_FAILED,
};

enum trouble { TROUBLE_NONE, TROUBLE_MISMATCH, TROUBLE_LINK, TROUBLE_TIMEOUT, TROUBLE_MEMORY };

/* One send or one receive. */
struct part {
    struct entry entry;
    struct list queue;
    struct op *op;
    bool sending, matched, done;
    int peer; /* ANY_PEER for a receive that takes the first to come */
    uint64_t tag, digest, number;
    struct iovec description; /* for the receiver to say who passed what */
    char *data;
    size_t size, moved;
    struct copy *copies; /* to `data` before a send, and from it after a receive */
};

#define ANY_PEER (-1)
#define LONGEST_DESCRIPTION (16 * 1024)

/* The least and the greatest of the ranks' origins, in the lower and upper half. An origin stands for the
 * function of the task that made the call. They ride with the data, so all ranks end with the same pair. */
#define NO_ORIGINS ((uint64_t)UINT32_MAX)

/* What the ranks of an operation that parks reduce to the largest. Negated, that gives the least. */
struct notes {
    int64_t time, minus_queued, hash, minus_hash;
};

/* In the place of a time: the rank will give its own only when all have met, in a second run. */
#define TIME_FOLLOWS INT64_MAX

struct op {
    struct list pending, queue, event;
    struct lane *lane;
    _Atomic enum op_state state;
    _Atomic bool watched; /* its events are announced at once */
    bool scripted;        /* it pauses when its turn comes and after each schedule, and its owner ends it */
    bool quiet;           /* a piece of another operation, without a deadline of its own */
    bool parks;           /* after its schedule it leaves its lane, and pauses until its owner ends it */
    bool halfway;         /* the origins are compared after a later schedule */
    _Atomic bool left_lane;
    bool slow;
    bool doubtful; /* it has paused because the ranks' origins differ */
    int64_t seq;   /* -1 for messages */
    uint64_t digest, origins;
    double started, deadline, event_at;
    int64_t time; /* of one that parks: this rank's, and afterwards no less than any rank's */
    /* For the ring alone. */
    int64_t tag;
    uint64_t bytes;
    uint64_t stated_bytes; /* recorded in their place, if the data does not pass through the core */
    uint32_t call;

    const struct schedule *schedule;
    char **buffers;
    struct copy *before, *after;

    struct part *parts;
    size_t part_count, parts_left;

    /* With trouble it goes no further, and stays pending until its owner ends it. */
    struct {
        enum trouble kind;
        int peer, error;
        struct part *part;
        struct iovec description; /* of a message that does not fit; allocated */
    } trouble;
};

/* Where a strand has got to. */
struct cursor {
    const struct step *step, *end;
    struct link *link;
    size_t done;
    bool begun;
    struct outgoing message;
};

/* A series of collectives that all its ranks call in one order, and their messages. Its collectives and its
 * messages each have their own links, so nothing is multiplexed and a lane that waits holds up no other. */
struct lane {
    struct list siblings, queue;
    struct engine *engine;
    struct task task;
    uint64_t id;
    int size, rank;
    bool closed, freed; /* the first refuses new operations */
    int64_t next_seq;
    size_t pending;
    struct table links, mailboxes, trusted_origins;
    struct table wildcards; /* receives from any peer, by tag */
    int lost_peers;

    /* The run of the first operation's schedule. */
    struct cursor *cursors; /* and the scratch memory after them; NULL between runs */
    size_t round, turn, strands;
    struct cursor few[4];
    struct notes notes; /* the buffer of one that parks */
    int64_t batch;      /* so many at the front of the queue are known to park on all ranks */
};

struct engine {
    pthread_mutex_t lock;
    _Atomic int contenders;
    struct list lanes, pending, active, events, wanted;
    _Atomic uint64_t token; /* see shm.c */
    bool halted;
    bool slow_changed;            /* the set of slow operations has */
    const volatile double *clock; /* NULL for the system's */
    double now, review_at, busy_at;
    int drivers, idle_polls;
    bool crowded; /* the last yield let another thread run */
    struct ring ring;

    int epoll, wake_fd, event_fd; /* the last becomes readable when the owner should look */
    bool announced;
    pthread_t thread;
    bool has_thread, asleep, stopping;
};

/* engine.c. The first three need no lock, and the first two return 0 or an errno. */
int engine_init(struct engine *, const volatile double *clock);
int engine_start(struct engine *);
void engine_stop(struct engine *);
void engine_lock(struct engine *);
void engine_unlock(struct engine *);
double system_time(void);
double engine_time(struct engine *);
/* Finishes what needs no more from the peers, and then touches no buffer or link again. */
void engine_halt(struct engine *);
/* Polls until `op` stops running, the time is up, or nothing has moved for a while. True in the second case.
 * It lets go of the lock meanwhile, unless it is `light`. */
bool engine_drive(struct op *, double until, bool light);
void engine_hand_over(struct engine *);
/* One turn of the engine's thread. Returns how long it may then sleep. */
double engine_serve(struct engine *);
void engine_wake(struct engine *);  /* the thread looks now, and again in a moment */
void engine_alert(struct engine *); /* it looks soon */
void engine_announce(struct engine *);
void engine_arm(struct link *);
void task_init(struct task *, struct lane *, bool (*poll)(struct task *, bool), void (*arm)(struct task *));
void task_activate(struct task *);

/* op.c. The first needs no lock. */
void op_init(struct op *, struct lane *);
/* False if the lane takes no more. Otherwise the engine has it until its last event is taken. */
bool op_submit(struct op *, bool ordered, double timeout);
void op_resume(struct op *);             /* a paused one, with a new schedule */
void op_leave_lane(struct op *);         /* the next collective may start */
bool op_can_end(const struct op *);      /* false if it has ended, or its buffers are still in use */
bool op_end(struct op *, enum op_state); /* if it can */
void op_event(struct op *);
void op_trouble(struct op *, enum trouble, int peer, int error);
void op_free(struct op *); /* needs the lock only if it has parts and was submitted */
void engine_review(struct engine *);

static inline bool op_ended(const struct op *op) { return op->state >= OP_DONE; }

static inline bool op_awaits_engine(const struct op *op) {
    return (op->state == OP_RUNNING || op->state == OP_QUEUED) && !op->trouble.kind && !op->lane->freed;
}

/* lane.c */
void lane_init(struct lane *, struct engine *, uint64_t id, int size, int rank);
void lane_free(struct lane *);
/* NULL without memory. A new link is `wanted` until it is opened. */
struct link *lane_link(struct lane *, int peer, bool messages);
void link_init(struct link *, struct task *, struct table *, int peer);
void link_close(struct link *);
/* With `segment` -1 it is TCP, and with `fd` -1 the link fails. Returns 0 or an errno. */
int lane_attach(struct lane *, int peer, bool messages, int fd, int segment, int side);
bool lane_trust(struct lane *, uint64_t origins);
bool lane_trusts(const struct lane *, uint64_t origins);

/* executor.c */
bool executor_poll(struct task *, bool light);
void executor_arm(struct task *);
void executor_reset(struct lane *);

/* parking.c */
void parking_begin(struct op *);
void parking_end(struct op *);

/* mailbox.c */
enum withdrawal { WITHDRAWN, TOO_LATE, NEARLY_THERE };
struct link *mailbox_link(struct lane *, int peer);
void mailbox_free(struct entry *);
struct task *mailbox_task(struct part *); /* NULL if it has none yet */
void mailbox_post(struct part *);
/* Undoes an operation's receives, also finished ones, as if they had never been made. */
enum withdrawal mailbox_withdraw(struct op *);
