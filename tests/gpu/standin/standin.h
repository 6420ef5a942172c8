/* What the stand-in CUDA library offers to the stand-in NCCL library. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define DEVICES 8

typedef struct Stream Stream;
typedef void (*Kernel)(void *argument);

/* Records a broken rule in $STANDIN_DIR/violations, which fails the test. */
void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Carries out what a test armed at the named point. Returns the error code to give, or 0. */
int fault_point(const char *name);

/* The calling thread's device. Like any CUDA call that needs a context, this creates one. */
int bind_context(void);

/* The stream behind a handle, or NULL (and a violation) if there is none. */
Stream *resolve_stream(void *handle, const char *caller);
int stream_device(const Stream *stream);

/* The device on which these bytes lie inside one live allocation, or -1. */
int memory_device(const void *start, size_t bytes);

/* Queues a kernel that waits for other GPUs. A device runs one of these at a time, in launch order: CUDA
 * promises no more, so code that needs two to overlap deadlocks here. */
void launch_exclusive(Stream *stream, Kernel kernel, void *argument);

/* Waits for all that is queued on the device, as cudaFree does. */
void wait_for_device(int device);
