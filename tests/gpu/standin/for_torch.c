/* What torch's CUDA build needs of CUDA and NCCL besides all that CuPy needs. It links against both
 * dynamically, so the stand-ins take their place once they are loaded globally. */
#include <stdint.h>
#include <string.h>

#include "standin.h"

enum { OK, UNSUPPORTED = 801 };

typedef struct {
    char bytes[128];
} UniqueId;

int cuDriverGetVersion(int *version);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cudaEventCreateWithFlags(void **event, unsigned flags);
int cudaEventRecord(void *event, void *stream);
int cudaStreamIsCapturing(void *stream, int *status);
int ncclCommInitRankConfig(void **comm, int size, UniqueId id, int rank, void *config);
int ncclCommCount(void *comm, int *size);
int ncclGroupStart(void);
int ncclGroupEnd(void);
int ncclSend(const void *source, size_t count, int type, int peer, void *comm, void *stream);
int ncclRecv(void *target, size_t count, int type, int peer, void *comm, void *stream);

int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return cuThreadExchangeStreamCaptureMode(mode); }
int cudaEventCreate(void **event) { return cudaEventCreateWithFlags(event, 0); }
int cudaEventRecordWithFlags(void *event, void *stream) { return cudaEventRecord(event, stream); }
int cudaPeekAtLastError(void) { return OK; }

int cudaEventElapsedTime(float *milliseconds, void *start, void *end) {
    *milliseconds = 1;
    return OK;
}

/* The start of cudaDeviceProp. */
typedef struct {
    char name[256], ids[32];
    size_t memory;
    char limits[64];
    int major, minor;
} Properties;

int cudaGetDeviceProperties(Properties *properties, int device) {
    *properties = (Properties){"Stand-in GPU", .memory = (size_t)16 << 30, .major = 9};
    return OK;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -3;
    return OK;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id) {
    if (id) *id = (uintptr_t)stream;
    return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) {
    *count = 1;
    return OK;
}

int ncclCommInitRank(void **comm, int size, UniqueId id, int rank) {
    return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}

int ncclCommFinalize(void *comm) { return OK; }

int ncclAlltoAll(const char *source, char *target, size_t count, int type, void *comm, void *stream) {
    static const size_t bytes_of[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    int size;
    ncclCommCount(comm, &size);
    ncclGroupStart();
    for (int peer = 0; peer < size; peer++) {
        ncclSend(source + peer * count * bytes_of[type], count, type, peer, comm, stream);
        ncclRecv(target + peer * count * bytes_of[type], count, type, peer, comm, stream);
    }
    return ncclGroupEnd();
}

#define ABSENT(name)                                                                                         \
    int name(void) {                                                                                         \
        violation("the stand-in has no " #name);                                                             \
        return UNSUPPORTED;                                                                                  \
    }

ABSENT(__cudaLaunchKernel)
ABSENT(cudaLaunchKernel)
ABSENT(cudaLaunchKernelExC)
