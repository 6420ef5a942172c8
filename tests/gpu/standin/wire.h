/* How stand-in NCCL kernels move bytes between processes: a shared file with a mailbox per ordered pair. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MAX_RANKS 16

/* What a call looked like. It travels with the bytes, and both ends must have the same. */
typedef struct {
    char name[24];
    size_t count;
    int type, reduction, root;
} Signature;

typedef struct {
    _Atomic int full;
    Signature signature;
    char bytes[1 << 18];
} Mailbox;

typedef struct {
    _Atomic int arrived;
    int size, version, bus;
    char host[64];
    _Atomic int doorbell;
    _Atomic bool gave_up;             /* one of its kernels was aborted */
    _Atomic int connected[MAX_RANKS]; /* for which of the below */
} Member;

enum { POINT_TO_POINT = 1, TREE = 2, RING = 4 };

typedef struct {
    Member members[MAX_RANKS];
    Mailbox mailboxes[MAX_RANKS][MAX_RANKS];
} Wire;

typedef struct {
    bool sending;
    int peer;
    char *bytes;
    size_t length;
    Signature signature;
    size_t moved;
    bool posted, done;
} Transfer;

void ring_doorbell(Member *member);

/* Runs the transfers together, in order for each peer and direction. A send lasts until it is received. A
 * peer that is dead or never comes keeps this waiting until `aborted`. Returns whether the bytes are good. */
bool run_transfers(Wire *wire, int rank, Transfer *transfers, int count, const _Atomic bool *aborted);
