/* Proof of life from a process whose Python cannot run.
 *
 * Python calls pulse_beat while it can. Once it has not for a period, a thread of its own connects to each
 * target, sends that target's message and hangs up. It does so in every period until the next beat.
 */
#pragma once

#include <stddef.h>

typedef struct Pulse Pulse;

/* These two return NULL or -1 with errno set. `host` and `port` are numeric, and `message` is copied. */
Pulse *pulse_new(double period_seconds);
int pulse_add_target(Pulse *pulse, const char *host, const char *port, const char *message, size_t size);

/* No target may be added after this. Returns -1 with errno set if it fails. */
int pulse_start(Pulse *pulse);

void pulse_beat(Pulse *pulse);

/* Ends the thread and waits for that, which is brief. In a forked child it leaves the parent's alone. */
void pulse_free(Pulse *pulse);
