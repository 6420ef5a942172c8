/* A link over a TCP connection: each message is its header and then its bytes. */
#include "link.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define BUFFER (256 * 1024)
#define READ_AHEAD                                                                                           \
    (16 * 1024) /* a small message comes with its header, and a large one is not copied twice */
#define LONGEST_CALL (1024 * 1024)

struct tcp {
    size_t start, end; /* what is in the buffer and not consumed */
    char buffer[BUFFER];
};

static bool tcp_send(struct link *link, struct outgoing *message) {
    size_t header_left = sizeof message->header - message->header_done;
    struct iovec pieces[4] = {{(char *)&message->header + message->header_done, header_left}};
    struct msghdr all = {.msg_iov = pieces,
                         .msg_iovlen = 1 + outgoing_rest(message, LONGEST_CALL, pieces + 1)};
    ssize_t sent = sendmsg(link->fd, &all, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0) {
        if (errno != EAGAIN && errno != EINTR) link->send_error = errno;
        return false;
    }
    size_t of_header = MIN((size_t)sent, header_left);
    message->header_done += of_header;
    message->done += sent - of_header;
    message->finished = of_header == header_left && message->done == message->header.size;
    return true;
}

static size_t receive(struct link *link, char *out, size_t most) {
    ssize_t size = recv(link->fd, out, most, MSG_DONTWAIT);
    if (size > 0) return size;
    if (!size) link->receive_error = LINK_CLOSED;
    else if (errno != EAGAIN && errno != EINTR) link->receive_error = errno;
    return 0;
}

/* Whether the buffer holds `least` bytes. If it must read, it asks for `wanted` in all. */
static bool fill(struct link *link, size_t least, size_t wanted) {
    struct tcp *tcp = link->state;
    if (tcp->end - tcp->start >= least) return true;
    if (tcp->start) memmove(tcp->buffer, tcp->buffer + tcp->start, tcp->end -= tcp->start);
    tcp->start = 0;
    tcp->end += receive(link, tcp->buffer + tcp->end, wanted - tcp->end);
    return tcp->end >= least;
}

static bool tcp_peek(struct link *link) {
    struct tcp *tcp = link->state;
    if (!fill(link, sizeof link->incoming, READ_AHEAD)) return false;
    memcpy(&link->incoming, tcp->buffer + tcp->start, sizeof link->incoming);
    tcp->start += sizeof link->incoming;
    return true;
}

static size_t tcp_view(struct link *link, size_t least, const char **data) {
    struct tcp *tcp = link->state;
    if (!fill(link, least, MIN(link->incoming.size, BUFFER))) return 0;
    *data = tcp->buffer + tcp->start;
    return MIN(tcp->end - tcp->start, link->incoming.size);
}

static void tcp_consume(struct link *link, size_t size) { ((struct tcp *)link->state)->start += size; }

static size_t tcp_read(struct link *link, char *out, size_t most) {
    struct tcp *tcp = link->state;
    size_t held = MIN(tcp->end - tcp->start, most);
    if (!held) return receive(link, out, MIN(most, LONGEST_CALL));
    memcpy(out, tcp->buffer + tcp->start, held);
    tcp->start += held;
    return held;
}

static uint32_t tcp_arm(struct link *link) {
    return (link->needs_input && !link->receive_error ? EPOLLIN : 0) |
           (link->needs_room && !link->send_error ? EPOLLOUT : 0);
}

static void tcp_woken(struct link *link) { (void)link; }

static void tcp_close(struct link *link) { free(link->state); }

static const struct transport transport = {tcp_send, tcp_peek, tcp_view,  tcp_consume,
                                           tcp_read, tcp_arm,  tcp_woken, tcp_close};

int tcp_open(struct link *link, int fd) {
    struct tcp *tcp = malloc(sizeof *tcp);
    if (!tcp) return ENOMEM;
    tcp->start = tcp->end = 0;
    link->state = tcp;
    link->fd = fd;
    link->transport = &transport;
    return 0;
}
