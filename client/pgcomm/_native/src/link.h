/* A link carries messages to and from one peer, over shared memory or TCP. No call blocks.
 *
 * Nothing that a link reads is trusted: what breaks the format sets `receive_error` or `send_error`.
 */
#pragma once

#include "table.h"
#include <stdatomic.h>
#include <sys/uio.h>

#define LINK_FORMAT 2
#define WHOLE_MESSAGE (64 * 1024) /* a message up to this size can be viewed in one piece */

/* Beside the values of errno. */
enum { LINK_CLOSED = -1, LINK_GARBLED = -2, LINK_UNOPENED = -3 };

struct header {
    uint64_t stamp, origins, size;
};

struct outgoing {
    struct header header;
    struct iovec pieces[3];
    bool lendable; /* it has one piece, and the receiver will `link_read` it */
    bool finished;
    size_t done;        /* bytes of the pieces that are no longer needed */
    size_t header_done; /* on TCP */
};

struct link {
    struct entry entry;                /* by peer */
    struct list wanted;                /* until somebody has set about opening it */
    struct task *task;                 /* that uses it */
    const struct transport *transport; /* NULL until it is open */
    void *state;
    int fd; /* its owner closes it, after the link */
    int send_error, receive_error;
    bool needs_input, needs_room; /* why the last calls moved nothing */
    bool registered;              /* with the engine's epoll */
    bool receiving;               /* `incoming` is the next message's header, with the size that is left */
    struct header incoming;
};

struct transport {
    bool (*send)(struct link *, struct outgoing *);
    bool (*peek)(struct link *);
    size_t (*view)(struct link *, size_t least, const char **data);
    void (*consume)(struct link *, size_t size);
    size_t (*read)(struct link *, char *out, size_t most);
    /* Asks to be told when what it needs has come, and returns the epoll events that will say so. */
    uint32_t (*arm)(struct link *);
    void (*woken)(struct link *);
    void (*close)(struct link *);
};

/* Each of these returns 0 or an errno. A peer's direct read counts only while `*token` is unchanged. */
int tcp_open(struct link *, int fd);
int shm_open_link(struct link *, int doorbell, int segment, int side, _Atomic uint64_t *token);
int shm_open_loop(struct link *); /* from a rank to itself */
/* A descriptor, or -1 and errno. The memory has no name, so it cannot outlive its two processes. */
int shm_new_segment(void);

/* Sends some more of the message. True if anything moved. */
static inline bool link_send(struct link *link, struct outgoing *message) {
    bool moved = link->transport && !link->send_error && link->transport->send(link, message);
    link->needs_room = !message->finished;
    return moved;
}

/* Whether `incoming` is there. The three calls after this one need it. */
static inline bool link_peek(struct link *link) {
    if (!link->receiving) {
        link->receiving = link->transport && !link->receive_error && link->transport->peek(link);
        link->needs_input = !link->receiving;
    }
    return link->receiving && !link->receive_error;
}

/* How many of the message's next bytes lie at `*data`: none, or at least `least`. */
static inline size_t link_view(struct link *link, size_t least, const char **data) {
    size_t size = link->transport->view(link, least, data);
    link->needs_input = !size;
    return size;
}

/* Gives up bytes that were viewed, or an empty message. */
static inline void link_consume(struct link *link, size_t size) {
    link->incoming.size -= size;
    link->receiving = link->incoming.size;
    link->transport->consume(link, size);
}

/* Copies some of the message's next bytes. `out` has room for all that are left. */
static inline size_t link_read(struct link *link, char *out) {
    size_t size = link->transport->read(link, out, link->incoming.size);
    link->needs_input = !size;
    link->incoming.size -= size;
    link->receiving = link->incoming.size;
    return size;
}

/* The pieces that hold up to `most` of the bytes that are not done. Returns their number. */
static inline int outgoing_rest(const struct outgoing *message, size_t most, struct iovec *rest) {
    int count = 0;
    size_t skip = message->done;
    for (int i = 0; i < 3 && most; i++) {
        size_t skipped = MIN(skip, message->pieces[i].iov_len);
        size_t size = MIN(message->pieces[i].iov_len - skipped, most);
        if (size) rest[count++] = (struct iovec){(char *)message->pieces[i].iov_base + skipped, size};
        skip -= skipped;
        most -= size;
    }
    return count;
}
