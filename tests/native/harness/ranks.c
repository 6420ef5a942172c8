/* Engines, and the sockets between them. */
#include "harness.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

void rank_init(struct rank *rank, int number, int size, const double *clock) {
    *rank = (struct rank){.number = number, .size = size};
    CHECK(!engine_init(&rank->engine, clock));
    for (int i = 0; i < LANES; i++) lane_init(&rank->lanes[i], &rank->engine, i, size, number);
}

/* The rank gets `fd`. */
void rank_attach(struct rank *rank, int lane, int peer, bool messages, int fd, int segment) {
    engine_lock(&rank->engine);
    CHECK(!lane_attach(&rank->lanes[lane], peer, messages, fd, segment, rank->number > peer));
    if (rank->engine.halted) close(fd);
    else rank->fds[rank->fd_count++] = fd;
    engine_unlock(&rank->engine);
}

void rank_halt(struct rank *rank) {
    engine_lock(&rank->engine);
    engine_halt(&rank->engine);
    engine_announce(&rank->engine);
    engine_unlock(&rank->engine);
}

void rank_hang_up(struct rank *rank) {
    while (rank->fd_count) CHECK(!close(rank->fds[--rank->fd_count]));
}

void rank_free(struct rank *rank) {
    engine_stop(&rank->engine);
    CHECK(list_empty(&rank->engine.pending));
    rank_hang_up(rank);
}

void connect_unix(int ends[2]) { CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends)); }

void connect_tcp(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    CHECK(!bind(listener, any, size) && !listen(listener, 1) && !getsockname(listener, any, &size));
    CHECK(!connect(ends[0] = socket(AF_INET, SOCK_STREAM, 0), any, size));
    CHECK((ends[1] = accept(listener, NULL, NULL)) >= 0);
    close(listener);
    for (int i = 0; i < 2; i++) CHECK(!setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes));
}
