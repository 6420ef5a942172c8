#include "pulse.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

typedef struct Target {
    struct Target *next;
    struct addrinfo *address;
    size_t size, sent;
    char message[];
} Target;

struct Pulse {
    int64_t period; /* times are in milliseconds */
    _Atomic int64_t last_beat;
    Target *targets;
    size_t count;
    int stop;               /* an eventfd */
    struct pollfd *watched; /* `stop`, and then each target's socket or -1 */
    pthread_t thread;
    pid_t owner; /* the process that has the thread, or 0 */
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static void hang_up(struct pollfd *connection) {
    if (connection->fd < 0) return;
    shutdown(connection->fd, SHUT_WR); /* a child that forked just now has the socket too */
    close(connection->fd);
    connection->fd = -1;
}

static void dial(Target *target, struct pollfd *connection) {
    const struct addrinfo *address = target->address;
    target->sent = 0;
    connection->fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connection->fd < 0) return;
    if (connect(connection->fd, address->ai_addr, address->ai_addrlen) < 0 && errno != EINPROGRESS)
        hang_up(connection);
}

static void send_more(Target *target, struct pollfd *connection) {
    size_t left = target->size - target->sent;
    ssize_t sent = send(connection->fd, target->message + target->sent, left, MSG_NOSIGNAL);
    if (sent > 0) target->sent += (size_t)sent;
    if (target->sent == target->size || (sent < 0 && errno != EAGAIN)) hang_up(connection);
}

/* Serves the connections under way, all at once so that a lost host holds up no other. False means stop. */
static bool wait_until(Pulse *pulse, int64_t deadline) {
    for (int64_t left; (left = deadline - now()) > 0;) {
        if (poll(pulse->watched, pulse->count + 1, (int)left) <= 0) continue;
        if (pulse->watched[0].revents) return false;
        struct pollfd *connection = pulse->watched + 1;
        for (Target *target = pulse->targets; target; target = target->next, connection++)
            if (connection->revents) send_more(target, connection);
    }
    return true;
}

static void *run(void *argument) {
    Pulse *pulse = argument;
    struct pollfd *connections = pulse->watched + 1;
    for (bool running = true; running;) {
        int64_t deadline = atomic_load(&pulse->last_beat) + pulse->period;
        if (deadline <= now()) {
            struct pollfd *connection = connections;
            for (Target *target = pulse->targets; target; target = target->next) dial(target, connection++);
            deadline = now() + pulse->period;
        }
        running = wait_until(pulse, deadline);
        for (size_t i = 0; i < pulse->count; i++) hang_up(connections + i);
    }
    return NULL;
}

Pulse *pulse_new(double period_seconds) {
    if (!(period_seconds > 0 && period_seconds <= 3600)) {
        errno = EINVAL;
        return NULL;
    }
    Pulse *pulse = calloc(1, sizeof *pulse);
    if (!pulse) return NULL;
    pulse->period = period_seconds < 0.01 ? 10 : (int64_t)(period_seconds * 1000);
    pulse->stop = -1;
    return pulse;
}

int pulse_add_target(Pulse *pulse, const char *host, const char *port, const char *message, size_t size) {
    Target *target = malloc(sizeof *target + size);
    if (!target) return -1;
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    if (getaddrinfo(host, port, &hints, &target->address)) {
        free(target);
        errno = EINVAL;
        return -1;
    }
    memcpy(target->message, message, size);
    target->size = size;
    target->next = pulse->targets;
    pulse->targets = target;
    pulse->count++;
    return 0;
}

int pulse_start(Pulse *pulse) {
    if (!(pulse->watched = calloc(pulse->count + 1, sizeof *pulse->watched))) return -1;
    if ((pulse->stop = eventfd(0, EFD_CLOEXEC)) < 0) return -1;
    pulse->watched[0] = (struct pollfd){.fd = pulse->stop, .events = POLLIN};
    for (size_t i = 1; i <= pulse->count; i++)
        pulse->watched[i] = (struct pollfd){.fd = -1, .events = POLLOUT};
    pulse_beat(pulse);

    sigset_t all, previous; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(&pulse->thread, NULL, run, pulse);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error) {
        errno = error;
        return -1;
    }
    pthread_setname_np(pulse->thread, "pgcomm-pulse");
    pulse->owner = getpid();
    return 0;
}

void pulse_beat(Pulse *pulse) { atomic_store(&pulse->last_beat, now()); }

void pulse_free(Pulse *pulse) {
    if (pulse->owner == getpid()) {
        eventfd_write(pulse->stop, 1);
        pthread_join(pulse->thread, NULL);
    }
    if (pulse->stop >= 0) close(pulse->stop);
    for (Target *target = pulse->targets, *next; target; target = next) {
        next = target->next;
        freeaddrinfo(target->address);
        free(target);
    }
    free(pulse->watched);
    free(pulse);
}
