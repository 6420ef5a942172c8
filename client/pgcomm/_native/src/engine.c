/* Which thread polls, and when it sleeps. */
#include "engine.h"
#include <errno.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Waking the thread at each call would cost more than the call. So after one it looks every TICK, for ALERT,
 * whether something has been left alone for GRACE. */
#define TICK 1e-3
#define ALERT 20e-3
#define GRACE 100e-6
#define LINGER 50e-6 /* how long the thread polls a task that does not move */
/* How often a caller polls with nothing moving: before it begins to give its core away, and before it
 * leaves. They are counted and not timed, because with more ranks than cores the time goes to its peers. */
#define EAGER_POLLS 40
#define MOST_POLLS 1500
#define REAL_YIELD 1.5e-6 /* one that took longer has let another thread run */
#define SLICE 100e-6

double system_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

double engine_time(struct engine *engine) { return engine->clock ? *engine->clock : system_time(); }

void engine_lock(struct engine *engine) {
    if (!pthread_mutex_trylock(&engine->lock)) return;
    engine->contenders++;
    pthread_mutex_lock(&engine->lock);
    engine->contenders--;
}

void engine_unlock(struct engine *engine) { pthread_mutex_unlock(&engine->lock); }

/* A mutex is not fair: a thread that polls would take it straight back. */
static void make_way(struct engine *engine) {
    if (!engine->contenders) return;
    engine_unlock(engine);
    for (int i = 0; i < 1000 && engine->contenders; i++) sched_yield();
    engine_lock(engine);
}

void engine_wake(struct engine *engine) {
    engine->asleep = false;
    if (engine->wake_fd >= 0) eventfd_write(engine->wake_fd, 1);
}

void engine_alert(struct engine *engine) {
    engine->busy_at = engine->now;
    if (engine->asleep) engine_wake(engine);
}

void engine_announce(struct engine *engine) {
    if (!engine->announced && engine->event_fd >= 0) eventfd_write(engine->event_fd, 1);
    engine->announced = true;
}

void engine_hand_over(struct engine *engine) {
    FOR_EACH(struct task, task, &engine->active, active) task->attended_at = -INFINITY;
    if (!list_empty(&engine->events)) engine_announce(engine);
    if (!list_empty(&engine->active)) engine_wake(engine);
}

void task_init(struct task *task, struct lane *lane, bool (*poll)(struct task *, bool),
               void (*arm)(struct task *)) {
    *task = (struct task){.lane = lane, .poll = poll, .arm = arm, .attended_at = -INFINITY};
    list_init(&task->active);
}

void task_activate(struct task *task) {
    struct engine *engine = task->lane->engine;
    task->moved_at = engine->now;
    if (list_empty(&task->active)) list_append(&engine->active, &task->active);
}

void engine_arm(struct link *link) {
    uint32_t events = link->transport ? link->transport->arm(link) : 0;
    if (!events) return;
    struct epoll_event event = {events | EPOLLONESHOT, {.ptr = link}};
    int epoll = link->task->lane->engine->epoll;
    if (epoll_ctl(epoll, link->registered ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, link->fd, &event))
        link->send_error = link->receive_error = errno;
    else link->registered = true;
}

/* Polls a task, and parks it if it has not moved for `linger`. */
static bool poll_task(struct task *task, double linger, bool light) {
    double now = task->lane->engine->now;
    bool moved = task->poll(task, light);
    if (!moved && now - task->moved_at >= linger) {
        task->arm(task);
        /* The peer may have acted just before it could know that we sleep. */
        if (!(moved = task->poll(task, false))) list_remove(&task->active);
    }
    if (moved) task->moved_at = now;
    return moved;
}

/* Polls each active task that no caller has attended since `horizon`. If that takes long, the next pass
 * begins with those that were left out. */
static bool pass(struct engine *engine, double horizon, double linger, bool light) {
    int moved = 0;
    FOR_EACH(struct task, task, &engine->active, active) {
        if (task->attended_at > horizon) continue;
        if (horizon == INFINITY && !light) task->attended_at = engine->now;
        if (poll_task(task, linger, light) && ++moved == 4 && next_ != &engine->active) {
            list_remove(&engine->active);
            list_append(next_, &engine->active);
            return true;
        }
    }
    return moved;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void give_core_away(struct engine *engine) {
    double before = engine->now;
    engine_unlock(engine);
    sched_yield();
    engine_lock(engine);
    engine->crowded = (engine->now = engine_time(engine)) - before > REAL_YIELD;
    if (engine->crowded) time_yielded += engine->now - before;
}

static void attend(struct task *task) {
    task_activate(task);
    task->attended_at = task->moved_at;
}

bool engine_drive(struct op *op, double until, bool light) {
    struct engine *engine = op->lane->engine;
    if (!op_awaits_engine(op)) return false;
    if (op->seq >= 0) attend(&op->lane->task);
    for (size_t i = 0; i < op->part_count; i++) {
        struct task *task = op->parts[i].done ? NULL : mailbox_task(&op->parts[i]);
        if (task) attend(task);
    }
    bool out_of_time = false;
    engine->drivers++;
    for (;;) {
        bool moved = pass(engine, INFINITY, light ? INFINITY : ALERT, light);
        engine->idle_polls = moved ? 0 : engine->idle_polls + 1;
        if (!op_awaits_engine(op) || list_empty(&engine->active) || engine->idle_polls > MOST_POLLS) break;
        if ((out_of_time = (engine->now = engine_time(engine)) >= until)) break;
        bool eager = engine->idle_polls <= (engine->crowded ? 0 : EAGER_POLLS);
        if (!eager && light) break;
        if (!eager) give_core_away(engine);
        else if (!moved) relax();
        else if (!light) make_way(engine);
    }
    engine->drivers--;
    if (!list_empty(&engine->active)) engine_alert(engine);
    return out_of_time;
}

static void hear_links(struct engine *engine) {
    struct epoll_event events[64];
    for (int i = 0, count = epoll_wait(engine->epoll, events, 64, 0); i < count; i++) {
        struct link *link = events[i].data.ptr;
        link->transport->woken(link);
        task_activate(link->task);
    }
}

double engine_serve(struct engine *engine) {
    double now = engine->now = engine_time(engine), sleep = TICK;
    hear_links(engine);
    if (now >= engine->review_at) engine_review(engine);
    if (!engine->drivers) {
        pass(engine, now - GRACE, LINGER, false);
        FOR_EACH(struct task, task, &engine->active, active)
        if (task->attended_at <= now - GRACE) sleep = 0;
    }
    struct op *oldest = FIRST(struct op, &engine->events, event);
    if (oldest && now - oldest->event_at >= TICK) engine_announce(engine);
    bool idle = list_empty(&engine->active) && (!oldest || engine->announced);
    engine->asleep = idle && now - engine->busy_at >= ALERT;
    return engine->asleep ? MIN(engine->review_at - now, 3600) : sleep;
}

/* With a short time slice, Linux 6.12 and later let a thread that wakes go ahead of one that computes. */
static void ask_for_short_slices(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes;
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) || attributes.policy != SCHED_OTHER)
        return;
    attributes.runtime = SLICE * 1e9;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void *run_thread(void *argument) {
    ask_for_short_slices();
    struct engine *engine = argument;
    struct pollfd watched[] = {{engine->wake_fd, POLLIN, 0}, {engine->epoll, POLLIN, 0}};
    engine_lock(engine);
    for (bool woken = false; !engine->stopping;) {
        double sleep = engine_serve(engine);
        if (woken && !engine->asleep) sleep = MIN(sleep, GRACE);
        woken = false;
        if (sleep <= 0) {
            make_way(engine);
            continue;
        }
        engine_unlock(engine);
        /* The events are fetched under the lock, or their links could be gone by then. */
        struct timespec timeout = {(time_t)sleep, (long)((sleep - (time_t)sleep) * 1e9)};
        eventfd_t count;
        woken = ppoll(watched, 2, &timeout, NULL) > 0 && watched[0].revents;
        if (woken) eventfd_read(watched[0].fd, &count);
        engine_lock(engine);
    }
    engine_unlock(engine);
    return NULL;
}

void engine_halt(struct engine *engine) {
    if (engine->halted) return;
    /* What has arrived is sound. An operation that needs no more ends as it did on the other ranks. */
    FOR_EACH(struct lane, lane, &engine->lanes, siblings) task_activate(&lane->task);
    hear_links(engine);
    double until = system_time() + TICK;
    while (pass(engine, INFINITY, INFINITY, false) && system_time() < until) continue;
    engine->halted = true;
    engine->token = 0;
    atomic_thread_fence(memory_order_seq_cst); /* before the caller writes to what it had lent */
    FOR_EACH(struct lane, lane, &engine->lanes, siblings) lane_free(lane);
}

int engine_init(struct engine *engine, const volatile double *clock) {
    *engine = (struct engine){PTHREAD_MUTEX_INITIALIZER,
                              .clock = clock,
                              .review_at = INFINITY,
                              .epoll = -1,
                              .wake_fd = -1,
                              .event_fd = -1};
    struct list *lists[] = {&engine->lanes, &engine->pending, &engine->active, &engine->events,
                            &engine->wanted};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) list_init(lists[i]);
    uint64_t token;
    if (syscall(SYS_getrandom, &token, sizeof token, 0) != sizeof token ||
        (engine->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (engine->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        (engine->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return errno;
    engine->token = token | 1;
    return 0;
}

int engine_start(struct engine *engine) {
    /* Signals must reach a thread that can run their Python handlers. */
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int error = pthread_create(&engine->thread, NULL, run_thread, engine);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (!error) pthread_setname_np(engine->thread, "pgcomm-engine");
    engine->has_thread = !error;
    return error;
}

void engine_stop(struct engine *engine) {
    engine_lock(engine);
    engine_halt(engine);
    bool had_thread = engine->has_thread;
    engine->has_thread = false;
    engine->stopping = true;
    engine_wake(engine);
    engine_unlock(engine);
    if (had_thread) pthread_join(engine->thread, NULL);
    engine_lock(engine);
    int *fds[] = {&engine->epoll, &engine->wake_fd, &engine->event_fd};
    for (size_t i = 0; i < sizeof fds / sizeof *fds; i++) {
        if (*fds[i] >= 0) close(*fds[i]);
        *fds[i] = -1;
    }
    engine_unlock(engine);
}
