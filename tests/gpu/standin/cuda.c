/* The CUDA runtime, and the few driver calls that pgcomm makes, on host memory.
 *
 * A stream is a thread with a queue, so work that nobody ordered really runs out of order. New
 * memory is poisoned. Handles are never reused, so one that is used after its end is always caught. */
#include "standin.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    OK = 0,
    INVALID_VALUE = 1,
    NO_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_ISOLATION = 905,
};
enum { GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE };
enum { PINNED = -2, POISON = 0xA5, MAX_DIMENSIONS = 64, LAUNCH_QUEUE = 1024 };

/* A place in a stream: reached once the stream has finished that many tasks, or else begun the last. */
typedef struct {
    Stream *stream;
    long count;
    bool begun_is_enough;
} Mark;

typedef struct Task {
    Mark after;
    Kernel kernel;  /* NULL if the task only waits */
    void *argument; /* its own copy */
    size_t bytes;
    Peers *peers; /* NULL unless it waits for other GPUs */
    struct Task *next;
} Task;

/* A capture in progress, a graph, and what is instantiated from it. It is a chain, as one stream makes. */
typedef struct {
    Task *first, *last;
    int mode;
    pthread_t thread;
    bool invalidated;
    _Atomic int users;
} Graph;

struct Stream {
    int device;
    bool blocking, destroyed;
    Graph *capture;
    long queued, begun, finished, kernels;
    Task *first, *last;
    pthread_cond_t has_work, advanced;
    Stream *next;
};

struct Peers {
    Mark last;
    _Atomic int graphs;
};

typedef struct {
    int device;
    bool destroyed;
    Mark mark;
    Graph *capture; /* in which it was recorded */
} Event;

typedef struct Allocation {
    char *start;
    size_t bytes;
    int device;
    struct Allocation *next;
} Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream *streams, *default_streams[DEVICES];
static Mark last_exclusive[DEVICES];
static Allocation *allocations;
static _Atomic int contexts, handles, host_is_device = -1;

/* The driver's current context and the runtime's last choice are separate things. */
static _Thread_local int context = -1, chosen = 0, capture_mode = GLOBAL_MODE;

/* Devices and contexts */

static int current_device(void) { return context >= 0 ? context : chosen; }

int bind_context(void) {
    context = current_device();
    contexts |= 1 << context;
    return context;
}

int cudaGetDeviceCount(int *count) {
    const char *wanted = getenv("STANDIN_DEVICES");
    *count = wanted ? atoi(wanted) : DEVICES;
    return OK;
}

int cudaGetDevice(int *device) {
    *device = current_device();
    return OK;
}

int cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return INVALID_DEVICE;
    context = chosen = device;
    bind_context();
    return OK;
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return OK;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
    bind_context();
    *available = *total = (size_t)16 << 30;
    return OK;
}

int cudaGetLastError(void) { return OK; }
const char *cudaGetErrorName(int code) {
    return code == NO_MEMORY ? "cudaErrorMemoryAllocation" : "cudaError";
}
const char *cudaGetErrorString(int code) { return "reported by the stand-in"; }

int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }

int cuDriverGetVersion(int *version) {
    const char *wanted = getenv("STANDIN_DRIVER_VERSION");
    *version = wanted ? atoi(wanted) : 12090;
    return OK;
}

int nvrtcVersion(int *major, int *minor) {
    *major = 12;
    *minor = 9;
    return OK;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_UNKNOWN";
    return OK;
}

/* Handles differ from ordinals, so that passing one for the other is caught. */
#define DEVICE_HANDLE 100
#define CONTEXT_HANDLE 0x7c0000000000

int cuDeviceGet(int *handle, int ordinal) {
    *handle = DEVICE_HANDLE + ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? OK : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int length, int handle) {
    snprintf(name, length, "Stand-in GPU");
    return handle >= DEVICE_HANDLE ? OK : INVALID_DEVICE;
}

int cuDeviceGetUuid_v2(unsigned char uuid[16], int handle) {
    memset(uuid, 0, 16);
    uuid[15] = handle - DEVICE_HANDLE;
    return handle >= DEVICE_HANDLE ? OK : INVALID_DEVICE;
}

/* With STANDIN_MIG, all devices are slices of one card. */
int cuDeviceGetPCIBusId(char *bus, int length, int handle) {
    snprintf(bus, length, "0000:%02x:00.0", bus_of(handle - DEVICE_HANDLE));
    return handle >= DEVICE_HANDLE ? OK : INVALID_DEVICE;
}

int bus_of(int device) { return getenv("STANDIN_MIG") ? 0 : device; }

int cuDevicePrimaryCtxRetain(intptr_t *primary, int handle) {
    if (handle < DEVICE_HANDLE) return INVALID_DEVICE;
    contexts |= 1 << (handle - DEVICE_HANDLE);
    *primary = CONTEXT_HANDLE + handle - DEVICE_HANDLE;
    return OK;
}

int cuDevicePrimaryCtxGetState(int handle, unsigned *flags, int *active) {
    *active = contexts >> handle % DEVICE_HANDLE & 1; /* torch passes an ordinal */
    return OK;
}

int cuCtxGetCurrent(intptr_t *handle) {
    *handle = context < 0 ? 0 : CONTEXT_HANDLE + context;
    return OK;
}

int cuCtxSetCurrent(intptr_t handle) {
    if (handle && (handle < CONTEXT_HANDLE || handle >= CONTEXT_HANDLE + DEVICES)) return INVALID_VALUE;
    context = handle ? handle - CONTEXT_HANDLE : -1;
    return OK;
}

/* Streams. Functions whose names end in _locked need the lock. */

static Mark end_of(Stream *stream) { return (Mark){stream, stream->queued}; }

static bool reached(Mark mark) {
    return !mark.stream || (mark.begun_is_enough ? mark.stream->begun : mark.stream->finished) >= mark.count;
}

static void wait_locked(Mark mark) {
    while (!reached(mark)) pthread_cond_wait(&mark.stream->advanced, &lock);
}

static void *run_stream(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    while (stream->first || !stream->destroyed) {
        Task *task = stream->first;
        if (!task) {
            pthread_cond_wait(&stream->has_work, &lock);
            continue;
        }
        wait_locked(task->after);
        stream->begun++;
        if (task->kernel) {
            pthread_cond_broadcast(&stream->advanced);
            pthread_mutex_unlock(&lock);
            task->kernel(task->argument);
            pthread_mutex_lock(&lock);
            stream->kernels--;
        }
        stream->first = task->next;
        stream->finished++;
        free(task->argument);
        free(task);
        pthread_cond_broadcast(&stream->advanced);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static Stream *new_stream_locked(int device, bool blocking) {
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){.device = device, .blocking = blocking, .next = streams};
    pthread_cond_init(&stream->has_work, NULL);
    pthread_cond_init(&stream->advanced, NULL);
    streams = stream;
    pthread_t thread;
    pthread_create(&thread, NULL, run_stream, stream);
    pthread_detach(thread);
    return stream;
}

static Stream *default_stream_locked(int device) {
    if (!default_streams[device]) default_streams[device] = new_stream_locked(device, true);
    return default_streams[device];
}

static void add_task(Task **first, Task **last, Task task) {
    task.argument = task.bytes ? memcpy(malloc(task.bytes), task.argument, task.bytes) : NULL;
    task.next = NULL;
    Task *added = memcpy(malloc(sizeof task), &task, sizeof task);
    *(*first ? &(*last)->next : first) = added;
    *last = added;
}

static void append_locked(Stream *stream, Task task) {
    if (!task.kernel && reached(task.after)) return;
    add_task(&stream->first, &stream->last, task);
    stream->queued++;
    stream->kernels += task.kernel != NULL;
    pthread_cond_signal(&stream->has_work);
}

/* The legacy default stream and the blocking streams of its device wait for each other. */
static void order_implicitly_locked(Stream *stream) {
    Stream *legacy = default_streams[stream->device];
    if (!stream->blocking || !legacy) return;
    for (Stream *other = streams; other; other = other->next) {
        bool coupled =
            other->device == stream->device && other->blocking && (stream == legacy) != (other == legacy);
        if (coupled) append_locked(stream, (Task){end_of(other)});
    }
}

static bool kernels_overlap(void) {
    const char *wanted = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return wanted && atoi(wanted);
}

static Mark launch_task(Stream *stream, Task task) {
    pthread_mutex_lock(&lock);
    if (stream->capture) {
        if (task.kernel) add_task(&stream->capture->first, &stream->capture->last, task);
        if (task.peers) task.peers->graphs++;
    } else {
        while (task.kernel && stream->kernels >= LAUNCH_QUEUE) pthread_cond_wait(&stream->advanced, &lock);
        order_implicitly_locked(stream);
        if (task.peers) {
            append_locked(stream, (Task){task.peers->last});
            task.after = last_exclusive[stream->device];
            task.after.begun_is_enough = kernels_overlap();
        }
        append_locked(stream, task);
        if (task.peers) task.peers->last = last_exclusive[stream->device] = end_of(stream);
    }
    Mark mark = end_of(stream);
    pthread_mutex_unlock(&lock);
    return mark;
}

static Mark launch(Stream *stream, Kernel kernel, void *argument, size_t bytes) {
    return launch_task(stream, (Task){{0}, kernel, argument, bytes});
}

static Mark mark_of(Stream *stream) { return launch_task(stream, (Task){0}); }

void launch_among(Peers *peers, Stream *stream, Kernel kernel, void *argument, size_t bytes) {
    launch_task(stream, (Task){{0}, kernel, argument, bytes, peers});
}

Peers *new_peers(void) { return calloc(1, sizeof(Peers)); }

/* As in CUDA, a call that a capture cannot follow spoils this thread's own, and any in the global mode. */
static int check_captures(void) {
    int status = OK;
    pthread_mutex_lock(&lock);
    for (Stream *stream = streams; stream && capture_mode != RELAXED_MODE; stream = stream->next) {
        Graph *graph = stream->capture;
        if (!graph || graph->mode == RELAXED_MODE) continue;
        bool own = pthread_equal(graph->thread, pthread_self());
        if (own || (graph->mode == GLOBAL_MODE && capture_mode == GLOBAL_MODE))
            graph->invalidated = true, status = CAPTURE_UNSUPPORTED;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

#define OUTSIDE_CAPTURES()                                                                                   \
    if (check_captures()) return CAPTURE_UNSUPPORTED

static int wait_for(Mark mark) {
    pthread_mutex_lock(&lock);
    wait_locked(mark);
    pthread_mutex_unlock(&lock);
    return OK;
}

static int query(Mark mark) {
    pthread_mutex_lock(&lock);
    int status = reached(mark) ? OK : NOT_READY;
    pthread_mutex_unlock(&lock);
    return status;
}

void wait_for_kernels(Peers *peers) { wait_for(peers->last); }

void wait_for_graphs(Peers *peers) {
    while (peers->graphs) usleep(1000);
}

void wait_for_device(int device) {
    pthread_mutex_lock(&lock);
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->device == device) wait_locked(end_of(stream));
    pthread_mutex_unlock(&lock);
}

Stream *resolve_stream(void *handle, const char *caller) {
    static _Thread_local Stream *per_thread[DEVICES];
    int device = bind_context();
    Stream *stream;
    pthread_mutex_lock(&lock);
    if ((uintptr_t)handle <= 1) {
        stream = default_stream_locked(device);
    } else if ((uintptr_t)handle == 2) {
        if (!per_thread[device]) per_thread[device] = new_stream_locked(device, true);
        stream = per_thread[device];
    } else {
        stream = streams;
        while (stream && (stream != handle || stream->destroyed)) stream = stream->next;
    }
    pthread_mutex_unlock(&lock);
    if (!stream) violation("%s: not a live stream", caller);
    return stream;
}

int stream_device(const Stream *stream) { return stream->device; }

#define RESOLVE(stream, handle)                                                                              \
    Stream *stream = resolve_stream(handle, __func__);                                                       \
    if (!stream) return INVALID_HANDLE

int cudaStreamCreateWithPriority(Stream **stream, unsigned non_blocking, int priority) {
    int device = bind_context();
    pthread_mutex_lock(&lock);
    *stream = new_stream_locked(device, !non_blocking);
    pthread_mutex_unlock(&lock);
    handles++;
    return OK;
}

int cudaStreamDestroy(void *handle) {
    RESOLVE(stream, handle);
    pthread_mutex_lock(&lock);
    stream->destroyed = true;
    pthread_cond_signal(&stream->has_work);
    pthread_mutex_unlock(&lock);
    handles--;
    return OK;
}

int cudaStreamQuery(void *handle) {
    RESOLVE(stream, handle);
    OUTSIDE_CAPTURES();
    return query(mark_of(stream));
}

int cudaStreamSynchronize(void *handle) {
    RESOLVE(stream, handle);
    OUTSIDE_CAPTURES();
    return wait_for(mark_of(stream));
}

int cudaDeviceSynchronize(void) {
    OUTSIDE_CAPTURES();
    wait_for_device(bind_context());
    return OK;
}

/* Graphs */

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return OK;
}

int cudaStreamBeginCapture(void *handle, int mode) {
    RESOLVE(stream, handle);
    Graph *graph = malloc(sizeof *graph);
    *graph = (Graph){.mode = mode, .thread = pthread_self(), .users = 1};
    pthread_mutex_lock(&lock);
    stream->capture = graph;
    pthread_mutex_unlock(&lock);
    return OK;
}

int cudaStreamIsCapturing(void *handle, int *status) {
    RESOLVE(stream, handle);
    Graph *graph = stream->capture;
    *status = graph ? 1 + graph->invalidated : 0;
    return OK;
}

/* Its memory stays, since events may point to it. */
int cudaGraphDestroy(Graph *graph) {
    if (--graph->users) return OK;
    for (Task *task = graph->first; task; task = task->next)
        if (task->peers) task->peers->graphs--;
    return OK;
}

int cudaGraphExecDestroy(Graph *graph) { return cudaGraphDestroy(graph); }

int cudaStreamEndCapture(void *handle, Graph **graph) {
    RESOLVE(stream, handle);
    pthread_mutex_lock(&lock);
    *graph = stream->capture;
    stream->capture = NULL;
    pthread_mutex_unlock(&lock);
    if (!*graph) return INVALID_VALUE;
    return (*graph)->invalidated ? (cudaGraphDestroy(*graph), CAPTURE_INVALIDATED) : OK;
}

int cudaGraphInstantiate(Graph **executable, Graph *graph) {
    graph->users++;
    *executable = graph;
    return OK;
}

int cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
    return cudaGraphInstantiate(executable, graph);
}

int cudaGraphLaunch(Graph *graph, void *handle) {
    RESOLVE(stream, handle);
    for (Task *task = graph->first; task; task = task->next) launch_task(stream, *task);
    return OK;
}

/* Events */

#define REQUIRE_LIVE(event)                                                                                  \
    if (!event || event->destroyed) {                                                                        \
        violation("%s: not a live event", __func__);                                                         \
        return INVALID_HANDLE;                                                                               \
    }

int cudaEventCreateWithFlags(Event **event, unsigned flags) {
    *event = malloc(sizeof **event);
    **event = (Event){.device = bind_context()};
    handles++;
    return OK;
}

int cudaEventDestroy(Event *event) {
    REQUIRE_LIVE(event);
    bind_context();
    event->destroyed = true;
    handles--;
    return OK;
}

int cudaEventRecord(Event *event, void *handle) {
    REQUIRE_LIVE(event);
    RESOLVE(stream, handle);
    if (event->device != stream->device) return INVALID_HANDLE;
    event->mark = mark_of(stream);
    event->capture = stream->capture;
    return OK;
}

int cuEventQuery(Event *event) {
    REQUIRE_LIVE(event);
    OUTSIDE_CAPTURES();
    if (event->capture) return event->capture->invalidated = true, CAPTURE_UNSUPPORTED;
    int fault = fault_point("event_query");
    return fault ? fault : query(event->mark);
}

int cudaEventQuery(Event *event) {
    bind_context();
    return cuEventQuery(event);
}

int cudaEventSynchronize(Event *event) {
    REQUIRE_LIVE(event);
    OUTSIDE_CAPTURES();
    return wait_for(event->mark);
}

int cudaStreamWaitEvent(void *handle, Event *event, unsigned flags) {
    REQUIRE_LIVE(event);
    RESOLVE(stream, handle);
    if (event->capture && !stream->capture) violation("the stand-in captures only one stream");
    if (event->capture != stream->capture) return CAPTURE_ISOLATION;
    pthread_mutex_lock(&lock);
    if (!stream->capture) append_locked(stream, (Task){event->mark});
    pthread_mutex_unlock(&lock);
    return OK;
}

/* Memory */

static int remember(void *start, size_t bytes, int device) {
    Allocation *allocation = malloc(sizeof *allocation);
    pthread_mutex_lock(&lock);
    *allocation = (Allocation){start, bytes, device, allocations};
    allocations = allocation;
    pthread_mutex_unlock(&lock);
    return OK;
}

/* The allocation that starts there, if any, which `forget` takes off the list. */
static Allocation *find(void *start, bool forget) {
    pthread_mutex_lock(&lock);
    Allocation **link = &allocations;
    while (*link && (*link)->start != start) link = &(*link)->next;
    Allocation *allocation = *link;
    if (allocation && forget) *link = allocation->next;
    pthread_mutex_unlock(&lock);
    return allocation;
}

static int allocate(void **pointer, size_t bytes, int device) {
    if (posix_memalign(pointer, bytes % getpagesize() ? 512 : getpagesize(), bytes) != 0) return NO_MEMORY;
    return remember(memset(*pointer, POISON, bytes), bytes, device);
}

static int locate(const void *start, size_t bytes) {
    int device = host_is_device;
    pthread_mutex_lock(&lock);
    for (Allocation *known = allocations; known; known = known->next)
        if ((char *)start >= known->start && (char *)start + bytes <= known->start + known->bytes)
            device = known->device;
    pthread_mutex_unlock(&lock);
    return device;
}

int memory_device(const void *start, size_t bytes) {
    int device = locate(start, bytes);
    return device == PINNED ? -1 : device;
}

int cudaMalloc(void **pointer, size_t bytes) {
    OUTSIDE_CAPTURES();
    int fault = fault_point("malloc");
    return fault ? fault : allocate(pointer, bytes, bind_context());
}

int cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    bind_context();
    return allocate(pointer, bytes, PINNED);
}

int cudaFree(void *pointer) {
    if (!pointer) return OK;
    OUTSIDE_CAPTURES();
    int device = memory_device(pointer, 1);
    wait_for_device(device >= 0 ? device : bind_context());
    Allocation *allocation = find(pointer, true);
    if (!allocation) {
        violation("cudaFree: not a live allocation");
        return INVALID_VALUE;
    }
    free(pointer);
    free(allocation);
    return OK;
}

int cudaFreeHost(void *pointer) { return cudaFree(pointer); }

typedef struct {
    int type, device;
    const void *device_pointer, *host_pointer;
} PointerAttributes;

int cudaPointerGetAttributes(PointerAttributes *attributes, const void *pointer) {
    bind_context();
    int device = locate(pointer, 1);
    if (device >= 0) *attributes = (PointerAttributes){2, device, pointer, NULL};
    else if (device == PINNED) *attributes = (PointerAttributes){1, 0, pointer, pointer};
    else *attributes = (PointerAttributes){0, -2, NULL, NULL};
    return OK;
}

int cuPointerGetAttribute(int *ordinal, int attribute, uintptr_t pointer) {
    enum { DEVICE_ORDINAL = 9 };
    *ordinal = memory_device((void *)pointer, 1);
    return attribute == DEVICE_ORDINAL && *ordinal >= 0 ? OK : INVALID_VALUE;
}

typedef struct {
    char *target, *source;
    size_t bytes;
    bool owns_source;
    int fill; /* used when there is no source */
} Copy;

static void run_copy(void *argument) {
    Copy *copy = argument;
    if (copy->source) memmove(copy->target, copy->source, copy->bytes);
    else memset(copy->target, copy->fill, copy->bytes);
    if (copy->owns_source) free(copy->source);
}

int cudaMemcpyAsync(void *target, void *source, size_t bytes, int kind, void *handle) {
    RESOLVE(stream, handle);
    Copy copy = {target, source, bytes};
    /* As in CUDA, pageable memory is read before the call returns, and written before it returns. */
    if (locate(source, bytes) == -1) {
        copy.source = memcpy(malloc(bytes), source, bytes);
        copy.owns_source = true;
    }
    Mark mark = launch(stream, run_copy, &copy, sizeof copy);
    return locate(target, bytes) == -1 ? wait_for(mark) : OK;
}

int cudaMemcpy(void *target, void *source, size_t bytes, int kind) {
    cudaMemcpyAsync(target, source, bytes, kind, NULL);
    return cudaStreamSynchronize(NULL);
}

int cudaMemsetAsync(void *target, int fill, size_t bytes, void *handle) {
    RESOLVE(stream, handle);
    launch(stream, run_copy, &(Copy){.target = target, .bytes = bytes, .fill = fill}, sizeof(Copy));
    return OK;
}

int cudaMemset(void *target, int fill, size_t bytes) { return cudaMemsetAsync(target, fill, bytes, NULL); }

/* IPC. An exported allocation becomes a mapping of a file, and loses its contents. */

typedef union {
    struct {
        int pid, device;
        void *start;
        size_t bytes;
    };
    char reserved[64];
} IpcHandle;

static void *map_exported(const IpcHandle *handle, void *start) {
    char path[4096];
    snprintf(path, sizeof path, "%s/ipc-%d-%p", getenv("STANDIN_DIR"), handle->pid, handle->start);
    int file = open(path, O_RDWR | (start ? O_CREAT : 0), 0600);
    if (file < 0 || ftruncate(file, handle->bytes) != 0) return MAP_FAILED;
    start = mmap(start, handle->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (start ? MAP_FIXED : 0), file, 0);
    close(file);
    return start;
}

int cuIpcGetMemHandle(IpcHandle *handle, void *pointer) {
    Allocation *allocation = find(pointer, false);
    if (!allocation || allocation->device != context) return INVALID_VALUE;
    memset(handle, 0, sizeof *handle);
    handle->pid = getpid(), handle->device = allocation->device;
    handle->start = pointer, handle->bytes = allocation->bytes;
    return map_exported(handle, pointer) == MAP_FAILED ? INVALID_VALUE : OK;
}

int cuIpcOpenMemHandle_v2(void **pointer, IpcHandle handle, unsigned flags) {
    int fault = fault_point("ipc_open");
    if (fault) return fault;
    if (handle.pid == getpid() || handle.device != context) return INVALID_HANDLE;
    if ((*pointer = map_exported(&handle, NULL)) == MAP_FAILED) return INVALID_HANDLE;
    return remember(*pointer, handle.bytes, handle.device);
}

/* It waits for nothing, so a copy that is still queued crashes. */
int cuIpcCloseMemHandle(void *pointer) {
    Allocation *allocation = find(pointer, true);
    if (!allocation) return INVALID_VALUE;
    fault_point("ipc_close");
    munmap(pointer, allocation->bytes);
    free(allocation);
    return OK;
}

/* For tests */

typedef struct {
    char *target, *source;
    long item_bytes, dimensions;
    long shape[MAX_DIMENSIONS], target_strides[MAX_DIMENSIONS], source_strides[MAX_DIMENSIONS];
} StridedCopy;

static void copy_from_axis(const StridedCopy *copy, int axis, char *target, char *source) {
    if (axis == copy->dimensions) {
        memcpy(target, source, copy->item_bytes);
        return;
    }
    for (long i = 0; i < copy->shape[axis]; i++)
        copy_from_axis(copy, axis + 1, target + i * copy->target_strides[axis],
                       source + i * copy->source_strides[axis]);
}

static void run_strided_copy(void *argument) {
    StridedCopy *copy = argument;
    copy_from_axis(copy, 0, copy->target, copy->source);
}

/* Takes the place of CuPy's copy kernel. */
int standinCopyStrided(const StridedCopy *copy, void *handle) {
    RESOLVE(stream, handle);
    if (memory_device(copy->target, 1) != stream->device ||
        memory_device(copy->source, 1) != stream->device) {
        violation("copy kernel: an array is not on the stream's device");
        return INVALID_VALUE;
    }
    fault_point("copy_launch");
    launch(stream, run_strided_copy, (void *)copy, sizeof *copy);
    return OK;
}

static void run_fault_point(void *name) { fault_point(name); }

/* Queues a kernel that passes through the named fault point: one that is as slow as the test likes. */
int standinLaunchPoint(const char *name, void *handle) {
    RESOLVE(stream, handle);
    launch(stream, run_fault_point, (void *)name, strlen(name) + 1);
    return OK;
}

/* For torch's CPU build, whose tensors are in its own memory. -1 ends it. */
void standinHostIsDevice(int device) { host_is_device = device; }

int standinHandles(void) { return handles; }
