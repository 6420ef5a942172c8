#include "arithmetic.h"
#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define ANYWHERE __attribute__((aligned(1), may_alias))
typedef int8_t i8;
typedef uint8_t u8;
typedef int16_t i16 ANYWHERE;
typedef uint16_t u16 ANYWHERE;
typedef int32_t i32 ANYWHERE;
typedef uint32_t u32 ANYWHERE;
typedef int64_t i64 ANYWHERE;
typedef uint64_t u64 ANYWHERE;
typedef float f32 ANYWHERE;
typedef double f64 ANYWHERE;
typedef long double f80 ANYWHERE;
typedef void (*kernel_table[NUMBER_COUNT][KERNEL_COUNT])(const void *, const void *, void *, size_t);

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define NOT_UNROLLED
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#endif

#define LANES 8
/* Which NaN comes out depends on the processor, and on the order that the compiler gave the operands. */
#define ONE_NAN(value) ((value) == (value) ? (value) : NAN)

static inline float from_bits(uint32_t bits) {
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    return memcpy(&bits, &value, sizeof bits), bits;
}

/* To the nearest even, in the upper half. A NaN must be ONE_NAN's, which cannot carry. */
static inline uint32_t round_to_bfloat16(float value) {
    return to_bits(value) + 0x7fff + (to_bits(value) >> 16 & 1);
}

#ifdef __aarch64__
typedef __fp16 f16 ANYWHERE;

static inline void float16_load_portable(const u16 *halves, f32 *out) {
    for (int i = 0; i < LANES; i++) out[i] = ((const f16 *)halves)[i];
}

static inline void float16_store_portable(const f32 *floats, u16 *out) {
    for (int i = 0; i < LANES; i++) ((f16 *)out)[i] = floats[i];
}
#else
/* Scaling by the difference of the two exponents' biases also gets subnormal numbers right. */
static inline void float16_load_portable(const u16 *halves, f32 *out) {
    for (int i = 0; i < LANES; i++) {
        uint32_t sign = (halves[i] & 0x8000u) << 16, rest = (halves[i] & 0x7fffu) << 13;
        uint32_t special = rest >= 0x7c00u << 13 ? 0x7f800000 : 0;
        out[i] = from_bits(sign | special | to_bits(from_bits(rest) * 0x1p112f));
    }
}

/* Adding a number whose last place is the result's makes the processor do the rounding. */
static inline void float16_store_portable(const f32 *floats, u16 *out) {
    for (int i = 0; i < LANES; i++) {
        float size = fabsf(floats[i]);
        uint32_t exponent = to_bits(size < 0x1p-14f ? 0x1p-14f : size) >> 23;
        uint32_t places = to_bits(size + from_bits((exponent + 13) << 23)) & 0xfff;
        uint32_t half = size < 65520 ? ((exponent - 113) << 10) + places : size == size ? 0x7c00 : 0x7e00;
        out[i] = (to_bits(floats[i]) >> 16 & 0x8000) | half;
    }
}
#endif

#define VARIANT(name) name##_portable
#define TARGET
#include "kernels.h"
#undef VARIANT
#undef TARGET

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define VARIANT(name) name##_avx2
#define TARGET __attribute__((target("avx2,f16c")))

TARGET static inline void float16_load_avx2(const u16 *halves, f32 *out) {
    _mm256_storeu_ps((void *)out, _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves)));
}

TARGET static inline void float16_store_avx2(const f32 *floats, u16 *out) {
    __m256 wide = _mm256_loadu_ps((const void *)floats);
    _mm_storeu_si128((void *)out, _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels.h"
#endif

static const kernel_table *kernels = &kernels_portable;

void arithmetic_init(bool portable) {
    kernels = &kernels_portable;
    if (portable) return;
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C)
        kernels = &kernels_avx2;
#endif
}

size_t number_size(enum number number) {
#define X(name, size) size,
    static const size_t sizes[] = {NUMBERS(X)};
#undef X
    return sizes[number];
}

bool kernel_exists(enum kernel kernel, enum number number) { return (*kernels)[number][kernel]; }

/* The caller's thread may flush subnormal numbers, round in another direction or trap, and a peer's not. */
void compute(enum kernel kernel, enum number number, const void *first, const void *second, void *out,
             size_t count) {
#ifdef __x86_64__
    /* Saving the environment takes longer than a small reduction. Only long doubles depend on more of it. */
    bool is_long = number == NUMBER_longdouble || number == NUMBER_clongdouble;
    if (!is_long && (_mm_getcsr() & ~_MM_EXCEPT_MASK) == _MM_MASK_MASK) {
        (*kernels)[number][kernel](first, second, out, count);
        return;
    }
#endif
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    (*kernels)[number][kernel](first, second, out, count);
    fesetenv(&callers);
}

void copy_bytes(void *target, const void *source, size_t size) {
    if (copies_slowly(source, target)) (*kernels)[NUMBER_uint8][KERNEL_max](source, source, target, size);
    else memcpy(target, source, size);
}
