/* A relay in a TCP link, which passes the stream on in pieces of any size, and spoils some messages. */
#include "fuzz.h"
#include <sys/socket.h>
#include <unistd.h>

#define ROOM (64 * 1024 * 1024)
#define FIELDS 32 /* bytes at the start of a message that may be a header of the mailbox's */

struct stream {
    int from, to;
    char *bytes;
    size_t sent, ready, size; /* those from `ready` on are whole or partial messages, as they came */
};

static void splice_in(struct stream *stream, size_t at, size_t removed, const char *added, size_t size) {
    CHECK(stream->size + size <= ROOM);
    memmove(stream->bytes + at + size, stream->bytes + at + removed, stream->size - at - removed);
    if (size) memmove(stream->bytes + at, added, size);
    stream->size += size - removed;
}

/* Spoils the message at `ready`, and returns its new length. */
static size_t spoil(uint64_t *random, struct stream *stream, size_t length) {
    char *message = stream->bytes + stream->ready, garbage[200];
    size_t some = some_size(random, 7);
    switch (below(random, 10)) {
    case 0: splice_in(stream, stream->ready, length, NULL, 0); return 0;
    case 1: splice_in(stream, stream->ready + length, 0, message, length); return 2 * length;
    case 2:
        some = MIN(some, length);
        splice_in(stream, stream->ready + length - some, some, NULL, 0);
        return length - some;
    case 3:
        for (size_t i = 0; i < some; i++) garbage[i] = draw(random);
        splice_in(stream, stream->ready, 0, garbage, some);
        return length + some;
    case 4:
    case 5: { /* a message of its own, with a kind and a length that might pass */
        struct header header = {below(random, 6), 0, one_in(random, 2) ? 8 : some};
        uint64_t words[24];
        for (size_t i = 0; i < COUNT(words); i++) words[i] = distort(random, 1);
        memcpy(words, &header, sizeof header);
        splice_in(stream, stream->ready, 0, (char *)words, sizeof header + header.size);
        return length + sizeof header + header.size;
    }
    default:
        do distort_word(random, message, MIN(length, sizeof(struct header) + FIELDS));
        while (one_in(random, 3));
        return length;
    }
}

static void carry(struct duel *duel, void *state, int to) {
    struct stream *stream = (struct stream *)state + to;
    for (ssize_t size;
         (size = recv(stream->from, stream->bytes + stream->size, ROOM - stream->size, MSG_DONTWAIT)) > 0;)
        stream->size += size;
    for (struct header header; stream->size - stream->ready >= sizeof header;) {
        memcpy(&header, stream->bytes + stream->ready, sizeof header);
        size_t length = sizeof header + header.size;
        if (stream->size - stream->ready < length) break;
        stream->ready += duel_spoils(duel) ? spoil(&duel->random, stream, length) : length;
    }
    size_t most = one_in(&duel->random, 3) ? some_size(&duel->random, 10) : ROOM;
    ssize_t sent = send(stream->to, stream->bytes + stream->sent, MIN(stream->ready - stream->sent, most),
                        MSG_DONTWAIT | MSG_NOSIGNAL);
    stream->sent += MAX(sent, 0);
}

static void hang_up(void *state) {
    for (struct stream *each = state; each < (struct stream *)state + 2; each++) {
        if (each->to >= 0) close(each->to);
        each->to = -1;
    }
}

/* On Unix sockets, which the core takes for TCP: they deliver at once, so a seed always runs the same. */
void fuzz_tcp(uint64_t seed) {
    static char room[2][ROOM];
    struct duel duel;
    struct stream streams[2] = {{.bytes = room[0]}, {.bytes = room[1]}};
    duel_init(&duel, seed);
    for (int r = 0; r < 2; r++) {
        int ends[2];
        connect_unix(ends);
        rank_attach(&duel.ranks[r], 0, !r, duel.messages, ends[0], -1);
        streams[r].to = streams[!r].from = ends[1];
    }
    duel_run(&duel, &(struct medium){carry, hang_up}, streams);
    hang_up(streams);
}
