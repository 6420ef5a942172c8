/* libnccl over the stand-in CUDA library. Wherever NCCL may block or stay silent, this does: init, the
 * first use of an algorithm and the first call to a peer wait for ever, a dead peer gives no error, and
 * freeing a communicator waits for the whole device. Wherever NCCL's behaviour is undefined, this records a
 * violation. */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "reduce.h"
#include "standin.h"
#include "wire.h"

enum { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR };
enum Kind { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SEND, RECV };
enum { MAX_CALLS = 1024, LARGEST_TREE = 4096, GARBAGE = 0xEE };

static const char *const kind_names[] = {"AllReduce",     "Reduce",    "Broadcast", "AllGather",
                                         "ReduceScatter", "Send/Recv", "Send/Recv"};

/* NUL bytes come first and the name last, so that an id that was cut short does not work. */
typedef struct {
    char padding[120];
    uint64_t name;
} UniqueId;

/* Never freed, so that a late call is always caught. */
typedef struct {
    Wire *wire;
    int rank, size, device;
    Peers *peers;
    _Atomic bool ended, aborted;
    _Atomic(void *) thread_inside;
} Comm;

typedef struct {
    enum Kind kind;
    const char *source;
    char *target;
    size_t count;
    int type, reduction, root; /* root is the peer of a send or recv */
    Comm *comm;
    void *stream;
} Call;

typedef struct {
    int count;
    Call calls[MAX_CALLS];
} Batch;

typedef struct {
    int depth, error;
    Batch batch;
    Comm *aborted[256]; /* or only revoked */
    int aborted_count;
} Group;

static _Thread_local Group group;
static _Thread_local long launches_here;
static _Atomic int live_comms;
static bool launches_do_nothing;
static char last_error[256];

#define FORBID(...) (violation(__VA_ARGS__), INVALID_USAGE)
#define FAIL(code, ...) (snprintf(last_error, sizeof last_error, __VA_ARGS__), code)

static int injected(const char *point) {
    int code = fault_point(point);
    return code ? FAIL(code, "injected at %s", point) : SUCCESS;
}

static int enter(Comm *comm, const char *caller) {
    if (!comm || comm->ended) return FORBID("%s: the communicator was aborted or destroyed", caller);
    void *other = NULL;
    if (!__atomic_compare_exchange_n(&comm->thread_inside, &other, &group, false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST) &&
        other != &group)
        return FORBID("%s: two threads in one communicator", caller);
    return SUCCESS;
}

static void leave(Comm *comm) { comm->thread_inside = NULL; }

/* Kernels */

static size_t chunk_bytes(const Call *call) { return call->count * type_bytes(call->type); }

static size_t source_bytes(const Call *call) {
    if (call->kind == RECV || (call->kind == BROADCAST && call->root != call->comm->rank)) return 0;
    return chunk_bytes(call) * (call->kind == REDUCE_SCATTER ? call->comm->size : 1);
}

static size_t target_bytes(const Call *call) {
    if (call->kind == SEND || (call->kind == REDUCE && call->root != call->comm->rank)) return 0;
    return chunk_bytes(call) * (call->kind == ALL_GATHER ? call->comm->size : 1);
}

static bool is_collective(const Call *call) { return call->kind != SEND && call->kind != RECV; }

static int check_buffers(const Call *call) {
    const char *name = kind_names[call->kind];
    int device = call->comm->device;
    size_t reads = source_bytes(call), writes = target_bytes(call),
           own = call->comm->rank * chunk_bytes(call);
    if ((reads && memory_device(call->source, reads) != device) ||
        (writes && memory_device(call->target, writes) != device))
        return FORBID("%s: a buffer is not live memory on the communicator's device %d", name, device);
    bool overlap =
        reads && writes && call->source < call->target + writes && call->target < call->source + reads;
    bool in_place = call->source + (call->kind == REDUCE_SCATTER ? own : 0) ==
                    call->target + (call->kind == ALL_GATHER ? own : 0);
    return overlap && !in_place ? FORBID("%s: the buffers overlap and are not in place", name) : SUCCESS;
}

static Transfer transfer_of(const Call *call, bool sending, int peer, const char *bytes, size_t length) {
    Transfer transfer = {
        sending, peer, (char *)bytes, length, {"", call->count, call->type, call->reduction}};
    strcpy(transfer.signature.name, kind_names[call->kind]);
    transfer.signature.root = is_collective(call) ? call->root : 0;
    return transfer;
}

/* Every rank hears from every rank, if only the signature, and then works its result out alone. */
static bool run_collective(const Call *call) {
    Comm *comm = call->comm;
    size_t chunk = chunk_bytes(call);
    char *heard = malloc(chunk * comm->size);
    Transfer transfers[2 * MAX_RANKS];
    for (int peer = 0; peer < comm->size; peer++) {
        bool sends = source_bytes(call) && (call->kind != REDUCE || peer == call->root);
        bool hears = target_bytes(call) && (call->kind != BROADCAST || peer == call->root);
        const char *source = call->source + (call->kind == REDUCE_SCATTER ? peer * chunk : 0);
        transfers[2 * peer] = transfer_of(call, true, peer, source, sends ? chunk : 0);
        transfers[2 * peer + 1] = transfer_of(call, false, peer, heard + peer * chunk, hears ? chunk : 0);
    }
    bool good = run_transfers(comm->wire, comm->rank, transfers, 2 * comm->size, &comm->aborted);
    if (good && target_bytes(call)) {
        if (call->kind == BROADCAST) memcpy(call->target, heard + call->root * chunk, chunk);
        else if (call->kind == ALL_GATHER) memcpy(call->target, heard, comm->size * chunk);
        else reduce(call->target, heard, comm->size, call->count, call->type, call->reduction);
    }
    free(heard);
    return good;
}

static void run_batch(void *argument) {
    Batch *batch = argument;
    Comm *comm = batch->calls[0].comm;
    Transfer transfers[MAX_CALLS];
    int count = 0;
    bool good = true;
    fault_point("kernel_start");
    /* A "failing" kernel spins, as one does whose peer is stuck: unlike a stall, an abort ends it. */
    while (fault_point("kernel") && !comm->aborted) usleep(1000);
    for (Call *call = batch->calls; call < batch->calls + batch->count; call++) {
        if (check_buffers(call) != SUCCESS) abort();
        bool sending = call->kind == SEND;
        if (is_collective(call)) good &= run_collective(call);
        else
            transfers[count++] = transfer_of(call, sending, call->root, sending ? call->source : call->target,
                                             chunk_bytes(call));
    }
    if (count) good &= run_transfers(comm->wire, comm->rank, transfers, count, &comm->aborted);
    for (Call *call = batch->calls; !good && call < batch->calls + batch->count; call++)
        memset(call->target, GARBAGE, target_bytes(call));
}

/* Launching and groups */

/* NCCL picks an algorithm by size, and connects for each at its first use. */
static int connection_for(const Call *call, int peer) {
    if (!is_collective(call)) return call->root == peer ? POINT_TO_POINT : 0;
    return call->kind == ALL_REDUCE && chunk_bytes(call) <= LARGEST_TREE ? TREE : RING;
}

/* It waits for the peers there, until they come or the abort flag is set. */
static int connect_peers(Comm *comm, const Batch *batch) {
    Member *members = comm->wire->members;
    int needed[MAX_RANKS] = {0};
    for (int peer = 0; peer < comm->size; peer++) {
        for (const Call *call = batch->calls; call < batch->calls + batch->count; call++)
            needed[peer] |= connection_for(call, peer);
        if (needed[peer] & ~members[comm->rank].connected[peer]) fault_point("connect");
        members[comm->rank].connected[peer] |= needed[peer];
    }
    for (int peer = 0; peer < comm->size; peer++)
        while (needed[peer] & ~members[peer].connected[comm->rank]) {
            if (comm->aborted) return FAIL(INTERNAL_ERROR, "the connection was given up");
            usleep(1000);
        }
    return SUCCESS;
}

static int launch_batch(Batch *batch) {
    const Call *first = batch->calls;
    int status = injected("launch");
    if (status == SUCCESS) status = connect_peers(first->comm, batch);
    if (status != SUCCESS) return status;
    Stream *stream = resolve_stream(first->stream, "launch");
    if (!stream) return CUDA_ERROR;
    launches_here++;
    launch_among(first->comm->peers, stream, run_batch, batch,
                 (char *)(first + batch->count) - (char *)batch);
    return SUCCESS;
}

static void free_comm(Comm *comm) {
    wait_for_graphs(comm->peers);
    wait_for_device(comm->device);
    munmap(comm->wire, sizeof *comm->wire);
    live_comms--;
}

static pthread_key_t thread_end;

static void check_balance(void *unused) {
    if (group.depth) violation("a thread ended inside ncclGroupStart");
}

__attribute__((constructor)) static void watch_threads(void) {
    pthread_key_create(&thread_end, check_balance);
}
__attribute__((destructor)) static void check_main_thread(void) { check_balance(NULL); }

int ncclGroupStart(void) {
    pthread_setspecific(thread_end, &group);
    group.depth++;
    return SUCCESS;
}

int ncclGroupEnd(void) {
    if (group.depth == 0) return FORBID("ncclGroupEnd without ncclGroupStart");
    if (--group.depth > 0) return SUCCESS;
    int status = group.error;
    if (group.batch.count) {
        if (status == SUCCESS) status = launch_batch(&group.batch);
        leave(group.batch.calls[0].comm);
    }
    for (int i = 0; i < group.aborted_count; i++) {
        if (group.aborted[i]->ended) free_comm(group.aborted[i]);
        else wait_for_kernels(group.aborted[i]->peers);
    }
    group.error = group.batch.count = group.aborted_count = 0;
    return status;
}

static int check_call(const Call *call) {
    const char *name = kind_names[call->kind];
    const Call *first = group.batch.count ? group.batch.calls : call;
    if (call->comm->aborted) return FAIL(INVALID_USAGE, "%s: the communicator was revoked", name);
    if (call->type < 0 || call->type >= TYPES) return FORBID("%s: no such type %d", name, call->type);
    if (call->reduction < 0 || call->reduction >= REDUCTIONS)
        return FORBID("%s: no such op %d", name, call->reduction);
    if (call->root < 0 || call->root >= call->comm->size)
        return FORBID("%s: no such rank %d", name, call->root);
    if (bind_context() != call->comm->device) return FORBID("%s: the wrong device is current", name);
    Stream *stream = resolve_stream(call->stream, name);
    if (!stream) return CUDA_ERROR;
    if (stream_device(stream) != call->comm->device)
        return FORBID("%s: the stream is on the wrong device", name);
    if (call->comm != first->comm || call->stream != first->stream || group.batch.count == MAX_CALLS)
        return FORBID("%s: the stand-in takes one communicator and one stream in a group", name);
    return check_buffers(call);
}

static int submit(Call call) {
    if (launches_do_nothing) return SUCCESS;
    int status = enter(call.comm, kind_names[call.kind]);
    if (status != SUCCESS) return status;
    ncclGroupStart();
    status = check_call(&call);
    if (status != SUCCESS) group.error = status;
    /* NCCL drops an empty collective without a word to the peers. */
    else if (call.count || !is_collective(&call)) group.batch.calls[group.batch.count++] = call;
    if (!group.batch.count) leave(call.comm);
    int launched = ncclGroupEnd();
    return status != SUCCESS ? status : launched;
}

int ncclAllReduce(const void *source, void *target, size_t count, int type, int op, Comm *comm,
                  void *stream) {
    return submit((Call){ALL_REDUCE, source, target, count, type, op, 0, comm, stream});
}

int ncclReduce(const void *source, void *target, size_t count, int type, int op, int root, Comm *comm,
               void *stream) {
    return submit((Call){REDUCE, source, target, count, type, op, root, comm, stream});
}

int ncclBroadcast(const void *source, void *target, size_t count, int type, int root, Comm *comm,
                  void *stream) {
    return submit((Call){BROADCAST, source, target, count, type, SUM, root, comm, stream});
}

int ncclBcast(void *buffer, size_t count, int type, int root, Comm *comm, void *stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclAllGather(const void *source, void *target, size_t count, int type, Comm *comm, void *stream) {
    return submit((Call){ALL_GATHER, source, target, count, type, SUM, 0, comm, stream});
}

int ncclReduceScatter(const void *source, void *target, size_t count, int type, int op, Comm *comm,
                      void *stream) {
    return submit((Call){REDUCE_SCATTER, source, target, count, type, op, 0, comm, stream});
}

int ncclSend(const void *source, size_t count, int type, int peer, Comm *comm, void *stream) {
    return submit((Call){SEND, source, NULL, count, type, SUM, peer, comm, stream});
}

int ncclRecv(void *target, size_t count, int type, int peer, Comm *comm, void *stream) {
    return submit((Call){RECV, NULL, target, count, type, SUM, peer, comm, stream});
}

/* Communicators */

int ncclGetVersion(int *version) {
    const char *wanted = getenv("STANDIN_NCCL_VERSION");
    *version = wanted ? atoi(wanted) : 23007;
    return SUCCESS;
}

static int open_wire(UniqueId id, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/wire-%016lx", getenv("STANDIN_DIR"), id.name);
    return open(path, O_RDWR | O_CLOEXEC | flags, 0600);
}

int ncclGetUniqueId(UniqueId *id) {
    int status = injected("unique_id");
    if (status != SUCCESS) return status;
    *id = (UniqueId){0};
    if (getrandom(&id->name, sizeof id->name, 0) < 0) return SYSTEM_ERROR;
    int file = open_wire(*id, O_CREAT | O_EXCL);
    status = file >= 0 && ftruncate(file, sizeof(Wire)) == 0 ? SUCCESS : SYSTEM_ERROR;
    close(file);
    return status;
}

static int compare_members(const Member *members, int size) {
    const char *sharing = getenv("NCCL_MULTI_RANK_GPU_ENABLE");
    for (const Member *a = members; a < members + size; a++) {
        if (a->size != size) return FORBID("init: ranks disagree on the size");
        if (a->version != members->version) return FAIL(INVALID_USAGE, "Mismatched NCCL version detected");
        for (const Member *b = members; b < a; b++)
            if (a->bus == b->bus && strcmp(a->host, b->host) == 0 && !(sharing && atoi(sharing)))
                return FAIL(INVALID_USAGE, "Multiple Ranks are using the same GPU");
    }
    return SUCCESS;
}

int ncclCommInitRankConfig(Comm **result, int size, UniqueId id, int rank, void *config) {
    *result = NULL;
    if (group.depth) return FORBID("init: the stand-in takes no init inside a group");
    if (size > MAX_RANKS || rank < 0 || rank >= size) return FORBID("init: rank %d of %d", rank, size);
    int status = injected("init");
    if (status != SUCCESS) return status;
    int file = open_wire(id, 0);
    if (file < 0) return FORBID("init: the id was not made by ncclGetUniqueId");
    Wire *wire = mmap(NULL, sizeof *wire, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    Member *self = &wire->members[rank];
    if (self->arrived) return FORBID("init: rank %d has used this id already", rank);
    self->size = size;
    int device = bind_context();
    self->bus = bus_of(device);
    ncclGetVersion(&self->version);
    snprintf(self->host, sizeof self->host, "%s", getenv("NCCL_HOSTID") ?: "");
    wait_for_device(device);
    self->arrived = true;
    for (int peer = 0; peer < size; peer++)
        while (!wire->members[peer].arrived) usleep(1000);
    status = compare_members(wire->members, size);
    if (status != SUCCESS) return status;
    *result = malloc(sizeof **result);
    **result = (Comm){wire, rank, size, device, new_peers()};
    live_comms++;
    return SUCCESS;
}

/* In a group each takes effect at once, and the waiting is left for the end. */
static int set_abort_flag(Comm *comm) {
    comm->aborted = true;
    ring_doorbell(&comm->wire->members[comm->rank]);
    ncclGroupStart();
    group.aborted[group.aborted_count++] = comm;
    return ncclGroupEnd();
}

int ncclCommAbort(Comm *comm) {
    int status = enter(comm, "ncclCommAbort");
    if (status != SUCCESS) return status;
    fault_point("abort");
    comm->ended = true;
    return set_abort_flag(comm);
}

/* It frees nothing, so here another thread may be inside. */
int ncclCommRevoke(Comm *comm, int flags) {
    if (!comm || comm->ended || comm->aborted || flags) return FORBID("ncclCommRevoke: invalid argument");
    fault_point("revoke");
    return set_abort_flag(comm);
}

int ncclCommDestroy(Comm *comm) {
    int status = enter(comm, "ncclCommDestroy");
    if (status != SUCCESS) return status;
    fault_point("destroy");
    comm->ended = true;
    free_comm(comm);
    return SUCCESS;
}

/* torch's watchdog calls it while another thread launches, so only an end must not come in between. */
int ncclCommGetAsyncError(Comm *comm, int *state) {
    bool lives = comm && !comm->ended;
    if (lives) *state = injected("async_error");
    if (!lives || comm->ended)
        return FORBID("ncclCommGetAsyncError: the communicator was aborted or destroyed");
    return SUCCESS;
}

static int read_field(Comm *comm, const int *field, int *result) {
    if (comm->ended) return FORBID("a query: the communicator was aborted or destroyed");
    *result = *field;
    return SUCCESS;
}

int ncclCommCount(Comm *comm, int *size) { return read_field(comm, &comm->size, size); }
int ncclCommCuDevice(Comm *comm, int *device) { return read_field(comm, &comm->device, device); }
int ncclCommUserRank(Comm *comm, int *rank) { return read_field(comm, &comm->rank, rank); }

/* CuPy links against these two. */
int ncclCommInitAll(void) { return FORBID("the stand-in has no ncclCommInitAll"); }
int ncclCommSplit(void) { return FORBID("the stand-in has no ncclCommSplit"); }

const char *ncclGetErrorString(int code) {
    return code == REMOTE_ERROR ? "remote process exited" : "stand-in error";
}
const char *ncclGetLastError(Comm *unused) { return last_error; }

int standinCommunicators(void) { return live_comms; }
long standinLaunchesHere(void) { return launches_here; }
void standinLaunchesDoNothing(void) { launches_do_nothing = true; }
