#include "ring.h"
#include "list.h"
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#define BETWEEN_SAMPLES 0.05

_Thread_local double time_yielded;

bool ring_init(struct ring *ring, void *memory, size_t size) {
    size_t entry = sizeof(struct ring_entry), capacity = size / entry - 1;
    if (size < 2 * entry || size % entry || capacity & (capacity - 1) || (uintptr_t)memory % entry)
        return false;
    *ring = (struct ring){.memory = memory, .capacity = capacity, .sampled = NAN};
    return true;
}

/* How long this thread has stood in the kernel's run queues. NaN if the kernel does not say. */
static double time_queued(void) {
    char text[80] = "";
    unsigned long long nanoseconds;
    int fd = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return NAN;
    bool known = read(fd, text, sizeof text - 1) > 0 && sscanf(text, "%*u %llu", &nanoseconds) == 1;
    close(fd);
    return known ? nanoseconds * 1e-9 : NAN;
}

void ring_sample(struct ring *ring, double now) {
    double starved = time_queued() - time_yielded, more = starved - ring->sampled;
    if (more > 0 && pthread_equal(ring->sampled_thread, pthread_self())) ring->starved += more;
    ring->sampled = starved;
    ring->sampled_thread = pthread_self();
    ring->sample_at = now + BETWEEN_SAMPLES;
}

void ring_add(struct ring *ring, struct ring_entry entry) {
    entry.ended = MAX(entry.ended, MAX(entry.started, ring->last_end));
    entry.waited = ring->waited += entry.ended - MAX(entry.started, ring->last_end);
    entry.starved = ring->starved;
    ring->last_end = entry.ended;
    uint64_t count = atomic_load_explicit(&ring->memory->count, memory_order_relaxed);
    ring->memory->entries[count & (ring->capacity - 1)] = entry;
    atomic_store_explicit(&ring->memory->count, count + 1, memory_order_release);
}
