/* A link through shared memory, with a Unix socket as its doorbell.
 *
 * A large message is lent: its cell holds its address, and the receiver reads it from there, which saves one
 * of two copies. Whatever the receiver cannot read comes through the ring after all.
 */
#include "shm.h"
#include "arithmetic.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SEGMENT (2 * sizeof(struct direction))
#define WORTH_A_LOAN (512 * 1024)
#define LONGEST_READ (4096 * 1024)
#define PAGE 4096

struct shm {
    struct direction *mapping, *out, *in;
    pid_t peer; /* as this process's namespace has it */
    bool hung_up;

    uint64_t sent, freed; /* cells, the second as last seen */
    uint64_t head, tail;  /* the ring is in use between these, which only grow */
    uint64_t ends[CELLS]; /* the head after each cell */
    uint64_t borrowed;    /* as last seen */
    bool lending;         /* the last cell is a loan that has not come back */

    uint64_t received;
    bool holding, holding_loan; /* the cell after `received` */
    const char *chunk;          /* what is left of it */
    size_t chunk_size;
};

/* The store before this is sequentially consistent, as the sleeper's is, so one of the two sees the other. */
static void ring_if(struct link *link, _Atomic uint32_t *sleeps) {
    if (atomic_load(sleeps) && atomic_exchange(sleeps, 0) && link->fd >= 0)
        send(link->fd, "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void see_what_is_freed(struct link *link) {
    struct shm *shm = link->state;
    uint64_t freed = atomic_load(&shm->out->freed);
    if (freed < shm->freed || freed > shm->sent) link->send_error = LINK_GARBLED;
    else if (freed > shm->freed) shm->tail = shm->ends[((shm->freed = freed) - 1) % CELLS];
}

static bool stuck(struct link *link) {
    if (((struct shm *)link->state)->hung_up && !link->send_error) link->send_error = LINK_CLOSED;
    return false;
}

static bool follow_loan(struct link *link, struct outgoing *message) {
    struct shm *shm = link->state;
    see_what_is_freed(link); /* first, so that the count is then final */
    uint64_t more = atomic_load(&shm->out->borrowed) - shm->borrowed;
    if (more > message->header.size - message->done) link->send_error = LINK_GARBLED;
    if (link->send_error) return false;
    shm->borrowed += more;
    message->done += more;
    if (shm->freed < shm->sent) return more || stuck(link);
    shm->lending = message->lendable = false;
    message->finished = message->done == message->header.size;
    return true;
}

static bool has_room(const struct shm *shm, uint64_t end) {
    return shm->sent - shm->freed < CELLS && end - shm->tail <= RING;
}

static bool shm_send(struct link *link, struct outgoing *message) {
    struct shm *shm = link->state;
    if (shm->lending) return follow_loan(link, message);
    size_t left = message->header.size - message->done;
    bool lend = message->lendable && left >= WORTH_A_LOAN && !atomic_load(&shm->out->no_loans);
    size_t size = lend ? 0 : MIN(left, CHUNK);
    uint64_t start = shm->head, end = start;
    if (size > IN_CELL) {
        start += -start % (size < PAGE ? 64 : PAGE);
        if (start % RING + size > RING) start += -start % RING;
        end = start + size;
    }
    if (!has_room(shm, end)) see_what_is_freed(link);
    if (!has_room(shm, end)) return stuck(link);

    struct cell *cell = &shm->out->cells[shm->sent % CELLS];
    char *to = size > IN_CELL ? shm->out->ring + start % RING : cell->bytes;
    struct iovec pieces[3];
    for (int i = 0, count = outgoing_rest(message, size, pieces); i < count; i++)
        to = mempcpy(to, pieces[i].iov_base, pieces[i].iov_len);
    if (lend) cell->address = (uintptr_t)message->pieces[0].iov_base + message->done;
    else if (size > IN_CELL) cell->offset = start % RING;
    cell->size = lend ? LOAN : size;
    cell->header = (struct header){message->header.stamp, message->header.origins, left};
    shm->head = shm->ends[shm->sent % CELLS] = end;
    atomic_store(&cell->number, (uint32_t)++shm->sent);
    ring_if(link, &shm->out->receiver_sleeps);
    shm->lending = lend;
    message->done += size;
    message->finished = size == left;
    return true;
}

/* Takes hold of the next cell, if it has come. It begins a message unless one is being received. */
static bool hold(struct link *link) {
    struct shm *shm = link->state;
    if (shm->holding) return true;
    struct cell *shared = &shm->in->cells[shm->received % CELLS];
    if (atomic_load(&shared->number) != (uint32_t)(shm->received + 1)) {
        if (shm->hung_up) link->receive_error = LINK_CLOSED;
        return false;
    }
    /* Each field is read once, since the peer can change it between a check and a use. */
    volatile struct cell *cell = shared;
    uint64_t size = cell->size, where = cell->offset, left = cell->header.size;
    if (!link->receiving) link->incoming = (struct header){cell->header.stamp, cell->header.origins, left};
    bool loan = size == LOAN, in_ring = !loan && size > IN_CELL;
    if (loan) size = left;
    if (left != link->incoming.size || size > left || (!size && (left || loan)) ||
        (in_ring && (size > CHUNK || where > RING - size))) {
        link->receive_error = LINK_GARBLED;
        return false;
    }
    shm->chunk = loan ? (char *)(uintptr_t)where : in_ring ? shm->in->ring + where : shared->bytes;
    shm->chunk_size = size;
    shm->holding_loan = loan;
    return shm->holding = true;
}

static void release(struct link *link) {
    struct shm *shm = link->state;
    shm->holding = false;
    atomic_store(&shm->in->freed, ++shm->received);
    ring_if(link, &shm->in->sender_sleeps);
}

static void shm_consume(struct link *link, size_t size) {
    struct shm *shm = link->state;
    shm->chunk = (char *)((uintptr_t)shm->chunk + size);
    if (!(shm->chunk_size -= size)) release(link);
}

static size_t shm_view(struct link *link, size_t least, const char **data) {
    struct shm *shm = link->state;
    if (!hold(link)) return 0;
    if (shm->holding_loan || shm->chunk_size < least) {
        link->receive_error = LINK_GARBLED;
        return 0;
    }
    *data = shm->chunk;
    return shm->chunk_size;
}

static bool read_peer(const struct shm *shm, void *out, const void *address, size_t size) {
    struct iovec ours = {out, size}, theirs = {(void *)address, size};
    return process_vm_readv(shm->peer, &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

/* A sender that gives up clears its token and may then reuse its memory. So does one that dies, in effect.
 * A loan therefore counts only if the token is still there after the last of it was read. */
static bool token_stands(const struct shm *shm) {
    uint64_t found;
    atomic_thread_fence(memory_order_acquire);
    return read_peer(shm, &found, (void *)(uintptr_t)atomic_load(&shm->in->token_address), sizeof found) &&
           found == atomic_load(&shm->in->token);
}

static size_t borrow(struct link *link, char *out) {
    struct shm *shm = link->state;
    size_t size = MIN(shm->chunk_size, LONGEST_READ);
    bool slow = copies_slowly(shm->chunk, out);
    if (!slow && read_peer(shm, out, shm->chunk, size) && (size < shm->chunk_size || token_stands(shm))) {
        atomic_fetch_add(&shm->in->borrowed, size);
        shm_consume(link, size);
        return size;
    }
    if (!slow) atomic_store(&shm->in->no_loans, 1);
    release(link);
    return 0;
}

static size_t shm_read(struct link *link, char *out, size_t most) {
    (void)most; /* `hold` has seen to it */
    struct shm *shm = link->state;
    if (!hold(link)) return 0;
    if (shm->holding_loan) return borrow(link, out);
    size_t size = shm->chunk_size;
    memcpy(out, shm->chunk, size);
    release(link);
    return size;
}

static uint32_t shm_arm(struct link *link) {
    struct shm *shm = link->state;
    if (link->needs_input) atomic_store(&shm->in->receiver_sleeps, 1);
    if (link->needs_room) atomic_store(&shm->out->sender_sleeps, 1);
    return shm->hung_up || link->fd < 0 ? 0 : EPOLLIN;
}

static void shm_woken(struct link *link) {
    char rings[256];
    ssize_t size = recv(link->fd, rings, sizeof rings, MSG_DONTWAIT);
    if (!size || (size < 0 && errno != EAGAIN && errno != EINTR)) ((struct shm *)link->state)->hung_up = true;
}

static void shm_close(struct link *link) {
    munmap(((struct shm *)link->state)->mapping, SEGMENT);
    free(link->state);
}

static const struct transport transport = {shm_send, hold,    shm_view,  shm_consume,
                                           shm_read, shm_arm, shm_woken, shm_close};

static int map(struct link *link, int doorbell, int segment, int out, int in) {
    int flags = segment < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    struct shm *shm = calloc(1, sizeof *shm);
    if (!shm ||
        (shm->mapping = mmap(NULL, SEGMENT, PROT_READ | PROT_WRITE, flags, segment, 0)) == MAP_FAILED) {
        free(shm);
        return errno;
    }
    madvise(shm->mapping, SEGMENT, MADV_DONTFORK);
    shm->out = &shm->mapping[out];
    shm->in = &shm->mapping[in];
    link->state = shm;
    link->fd = doorbell;
    link->transport = &transport;
    return 0;
}

int shm_open_link(struct link *link, int doorbell, int segment, int side, _Atomic uint64_t *token) {
    struct stat file;
    struct ucred peer;
    socklen_t size = sizeof peer;
    int seals = fcntl(segment, F_GET_SEALS);
    if (seals < 0 || fstat(segment, &file) || getsockopt(doorbell, SOL_SOCKET, SO_PEERCRED, &peer, &size))
        return errno;
    if (!(seals & F_SEAL_SHRINK) || file.st_size != SEGMENT) return EPROTO; /* or touching it could crash */
    int error = map(link, doorbell, segment, side, !side);
    if (error) return error;
    struct shm *shm = link->state;
    shm->peer = peer.pid;
    atomic_store(&shm->out->token_address, (uintptr_t)token);
    atomic_store(&shm->out->token, atomic_load(token));
    return 0;
}

int shm_open_loop(struct link *link) {
    int error = map(link, -1, -1, 0, 0);
    if (!error) atomic_store(&((struct shm *)link->state)->out->no_loans, 1);
    return error;
}

int shm_new_segment(void) {
    /* As a system call, because older C libraries have no function for it. */
    int segment = syscall(SYS_memfd_create, "pgcomm", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (segment < 0 || (!ftruncate(segment, SEGMENT) && !fcntl(segment, F_ADD_SEALS, F_SEAL_SHRINK)))
        return segment;
    int error = errno;
    close(segment);
    errno = error;
    return -1;
}
