/* NCCL's arithmetic: every step is rounded to the array's own type, integers wrap, a float average scales
 * before it sums, and min and max skip NaN. */
#include "reduce.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

size_t type_bytes(enum Type type) {
    static const size_t bytes[TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return bytes[type];
}

/* The two 16-bit formats differ only in how many of their bits are fraction. */
static double widen(uint16_t bits, int fraction_bits) {
    int top = 0x7fff >> fraction_bits, bias = top / 2;
    int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    double magnitude;
    if (exponent == top) magnitude = fraction ? NAN : INFINITY;
    else if (exponent == 0) magnitude = ldexp(fraction, 1 - bias - fraction_bits);
    else magnitude = ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static uint16_t narrow(double value, int fraction_bits) {
    int top = 0x7fff >> fraction_bits, bias = top / 2, sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value)) return 0x7fff;
    if (fabs(value) >= ldexp(1, bias + 1)) return sign | top << fraction_bits;
    int exponent = fabs(value) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
    /* The leading bit, and a carry from rounding, both add to the exponent field. */
    int significand = rint(ldexp(fabs(value), fraction_bits - exponent));
    return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}

#define REDUCE_INTEGERS(T)                                                                                   \
    for (size_t i = 0; i < count; i++) {                                                                     \
        T total = ((const T *)inputs)[i];                                                                    \
        for (int rank = 1; rank < ranks; rank++) {                                                           \
            T next = ((const T *)inputs)[rank * count + i];                                                  \
            if (reduction == MAX) total = next > total ? next : total;                                       \
            else if (reduction == MIN) total = next < total ? next : total;                                  \
            else if (reduction == PROD) total = (uint64_t)total * (uint64_t)next;                            \
            else total = (uint64_t)total + (uint64_t)next;                                                   \
        }                                                                                                    \
        ((T *)output)[i] = reduction == AVG ? total / (T)ranks : total;                                      \
    }                                                                                                        \
    break

#define REDUCE_FLOATS(T, LOAD, STORE)                                                                        \
    for (size_t i = 0; i < count; i++) {                                                                     \
        double scale = LOAD(STORE(reduction == AVG ? 1.0 / ranks : 1.0)), total = 0;                         \
        for (int rank = 0; rank < ranks; rank++) {                                                           \
            double next = LOAD(STORE(scale * LOAD(((const T *)inputs)[rank * count + i])));                  \
            total = rank == 0 ? next : LOAD(STORE(combine(total, next, reduction)));                         \
        }                                                                                                    \
        ((T *)output)[i] = STORE(total);                                                                     \
    }                                                                                                        \
    break

static double combine(double a, double b, enum Reduction reduction) {
    return reduction == MAX ? fmax(a, b) : reduction == MIN ? fmin(a, b) : reduction == PROD ? a * b : a + b;
}

static double from_float16(uint16_t bits) { return widen(bits, 10); }
static double from_bfloat16(uint16_t bits) { return widen(bits, 7); }
static uint16_t to_float16(double value) { return narrow(value, 10); }
static uint16_t to_bfloat16(double value) { return narrow(value, 7); }

void reduce(void *output, const void *inputs, int ranks, size_t count, enum Type type,
            enum Reduction reduction) {
    switch (type) {
    case INT8: REDUCE_INTEGERS(int8_t);
    case UINT8: REDUCE_INTEGERS(uint8_t);
    case INT32: REDUCE_INTEGERS(int32_t);
    case UINT32: REDUCE_INTEGERS(uint32_t);
    case INT64: REDUCE_INTEGERS(int64_t);
    case UINT64: REDUCE_INTEGERS(uint64_t);
    case FLOAT16: REDUCE_FLOATS(uint16_t, from_float16, to_float16);
    case BFLOAT16: REDUCE_FLOATS(uint16_t, from_bfloat16, to_bfloat16);
    case FLOAT32: REDUCE_FLOATS(float, (double), (float));
    case FLOAT64: REDUCE_FLOATS(double, (double), (double));
    case TYPES: break;
    }
}
