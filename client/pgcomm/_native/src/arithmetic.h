/* The arithmetic of reductions. A fold gives the same bits on every processor and thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

// clang-format off
/* Each type of number under NumPy's name, with its size. */
#define NUMBERS(X) \
    X(bool_, 1) X(int8, 1) X(int16, 2) X(int32, 4) X(int64, 8) \
    X(uint8, 1) X(uint16, 2) X(uint32, 4) X(uint64, 8) \
    X(float16, 2) X(bfloat16, 2) X(float32, 4) X(float64, 8) X(longdouble, sizeof(long double)) \
    X(complex64, 8) X(complex128, 16) X(clongdouble, 2 * sizeof(long double))

/* `mean` is that of two operands. `divide`, `widen` and `narrow` take one: the last two go between a 16-bit
 * float and float32. */
#define KERNELS(X) X(sum) X(prod) X(min) X(max) X(mean) X(divide) X(widen) X(narrow)
// clang-format on

#define X(name, size) NUMBER_##name,
enum number { NUMBERS(X) NUMBER_COUNT };
#undef X
#define X(name) KERNEL_##name,
enum kernel { KERNELS(X) KERNEL_COUNT };
#undef X

/* Picks the widest instructions that this processor has, or with `portable` those that all have. */
void arithmetic_init(bool portable);
size_t number_size(enum number);
bool kernel_exists(enum kernel, enum number);
/* On AMD's Zen 3, the processor's own copy is 13 times slower if its target lies 1 to 31 bytes after its
 * source, modulo a page. Arrays that were allocated one after the other often do. */
static inline bool copies_slowly(const void *source, const void *target) {
    return ((size_t)target - (size_t)source - 1) % 4096 < 31;
}

/* Between memory that does not overlap, and fast at any distance. */
void copy_bytes(void *target, const void *source, size_t size);
/* Nothing need be aligned. `out` may be an operand. For `divide`, `second` points to the divisor's double. */
void compute(enum kernel, enum number, const void *first, const void *second, void *out, size_t count);
