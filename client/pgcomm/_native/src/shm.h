/* The layout of a shared-memory link. docs/protocol.md describes it. */
#pragma once

#include "link.h"

#define CELLS 128
#define RING (1024 * 1024)
#define CHUNK WHOLE_MESSAGE
#define IN_CELL 32
#define LOAN UINT32_MAX

/* Announces one chunk of a message. A small chunk lies in it, so that one cache line crosses and not two. */
struct cell {
    _Atomic uint32_t number; /* counts from 1, and is written last */
    uint32_t size;           /* of the chunk, or LOAN */
    struct header header;    /* with the size of this chunk and all after it */
    union {
        char bytes[IN_CELL];
        uint64_t offset;  /* in the ring */
        uint64_t address; /* of a loan, in the sender */
    };
};

/* One direction. What changes at different times has cache lines of its own. */
struct direction {
    _Alignas(128) _Atomic uint64_t freed; /* cells that the receiver is done with */
    _Atomic uint64_t borrowed;            /* bytes that it has read from loans, in all */
    _Alignas(128) _Atomic uint32_t receiver_sleeps, sender_sleeps;
    _Atomic uint32_t no_loans; /* the receiver may not read the sender's memory */
    _Atomic uint64_t token_address, token;
    _Alignas(128) struct cell cells[CELLS];
    /* Large arrays begin 0, 16 or 64 bytes into a page, so the ring begins nowhere near: see `copies_slowly`.
     */
    _Alignas(4096) char padding[21 * 64];
    char ring[RING];
};
