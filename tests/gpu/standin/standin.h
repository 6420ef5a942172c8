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

/* The card that a device is, or is a slice of. */
int bus_of(int device);

/* The kernels of one communicator. They run in launch order, whatever their streams. */
typedef struct Peers Peers;
Peers *new_peers(void);
void wait_for_kernels(Peers *peers);
void wait_for_graphs(Peers *peers); /* until none that captured one of them is left */

/* Queues a kernel that waits for other GPUs, with a copy of its argument. A device runs one of these at a
 * time, in launch order: CUDA promises no more, so code that needs two to overlap deadlocks here. With
 * NCCL_LAUNCH_ORDER_IMPLICIT=1 they only begin in that order. */
void launch_among(Peers *peers, Stream *stream, Kernel kernel, void *argument, size_t bytes);

/* Waits for all that is queued on the device, as cudaFree does. */
void wait_for_device(int device);
