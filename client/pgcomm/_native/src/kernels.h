/* Plain loops for the compiler to vectorise. arithmetic.c includes this once for each set of instructions,
 * which it names by VARIANT and TARGET, with its own `float16_load` and `float16_store` of LANES elements. */

#define KERNEL(name)                                                                                         \
    TARGET static void VARIANT(name)(const void *first, const void *second, void *out, size_t count)

#define ELEMENTWISE(name, T, expression)                                                                     \
    KERNEL(name) {                                                                                           \
        INDEPENDENT for (size_t i = 0; i < count; i++) {                                                     \
            T a = ((const T *)first)[i], b = ((const T *)second)[i];                                         \
            ((T *)out)[i] = expression;                                                                      \
        }                                                                                                    \
    }

#define INTEGERS(bits)                                                                                       \
    ELEMENTWISE(sum_##bits, u##bits, a + b)                                                                  \
    ELEMENTWISE(prod_##bits, u##bits, 1u * a * b)                                                            \
    ELEMENTWISE(min_int##bits, i##bits, a < b ? a : b)                                                       \
    ELEMENTWISE(max_int##bits, i##bits, a > b ? a : b)                                                       \
    ELEMENTWISE(min_uint##bits, u##bits, a < b ? a : b)                                                      \
    ELEMENTWISE(max_uint##bits, u##bits, a > b ? a : b)

#define FLOAT_FOLDS(FOLD, name, T)                                                                           \
    FOLD(sum_##name, T, ONE_NAN(a + b))                                                                      \
    FOLD(prod_##name, T, ONE_NAN(a *b))                                                                      \
    FOLD(min_##name, T, __builtin_isunordered(a, b) ? NAN : a < b ? a : b)                                   \
    FOLD(max_##name, T, __builtin_isunordered(a, b) ? NAN : a > b ? a : b)                                   \
    FOLD(mean_##name, T, ONE_NAN((a + b) / 2))

#define FLOATS(name, T)                                                                                      \
    FLOAT_FOLDS(ELEMENTWISE, name, T)                                                                        \
    KERNEL(divide_##name) {                                                                                  \
        T divisor = *(const double *)second;                                                                 \
        INDEPENDENT for (size_t i = 0; i < count; i++)((T *)out)[i] = ((const T *)first)[i] / divisor;       \
    }                                                                                                        \
    KERNEL(complex_prod_##name) {                                                                            \
        for (size_t i = 0; i < 2 * count; i += 2) {                                                          \
            const T *a = (const T *)first + i, *b = (const T *)second + i;                                   \
            /* Apart, or GCC fuses the two into one instruction that rounds differently. */                  \
            volatile T real = a[0] * b[0], imaginary = a[0] * b[1];                                          \
            T x = real - a[1] * b[1], y = imaginary + a[1] * b[0];                                           \
            ((T *)out)[i] = ONE_NAN(x);                                                                      \
            ((T *)out)[i + 1] = ONE_NAN(y);                                                                  \
        }                                                                                                    \
    }

/* Calls `lanes` on each LANES elements, and on a padded copy of those that are left. */
#define IN_LANES(name, From, To, lanes)                                                                      \
    TARGET static inline void VARIANT(name##_lanes)(const From *first, const From *second, To *out) {        \
        lanes;                                                                                               \
    }                                                                                                        \
    KERNEL(name) {                                                                                           \
        const From *a = first, *b = second;                                                                  \
        To *to = out;                                                                                        \
        for (; count >= LANES; count -= LANES, a += LANES, b += LANES, to += LANES)                          \
            VARIANT(name##_lanes)(a, b, to);                                                                 \
        From x[LANES] = {0}, y[LANES] = {0};                                                                 \
        To rest[LANES];                                                                                      \
        VARIANT(name##_lanes)(memcpy(x, a, count * sizeof *a), memcpy(y, b, count * sizeof *b), rest);       \
        memcpy(to, rest, count * sizeof *to);                                                                \
    }

#define FLOAT16_FOLD(name, T, expression)                                                                    \
    IN_LANES(name, u16, u16, {                                                                               \
        float x[LANES];                                                                                      \
        float y[LANES];                                                                                      \
        VARIANT(float16_load)(first, x);                                                                     \
        VARIANT(float16_load)(second, y);                                                                    \
        NOT_UNROLLED for (int i = 0; i < LANES; i++) {                                                       \
            float a = x[i];                                                                                  \
            float b = y[i];                                                                                  \
            x[i] = expression;                                                                               \
        }                                                                                                    \
        VARIANT(float16_store)(x, out);                                                                      \
    })

/* Two at a time, one from each half of a word: that needs no shuffles. */
#define BFLOAT16_FOLD(name, T, expression)                                                                   \
    TARGET static inline uint32_t VARIANT(name##_one)(uint32_t first, uint32_t second) {                     \
        float a = from_bits(first), b = from_bits(second);                                                   \
        return round_to_bfloat16(expression);                                                                \
    }                                                                                                        \
    KERNEL(name) {                                                                                           \
        INDEPENDENT for (size_t i = 0; i < count / 2; i++) {                                                 \
            uint32_t a = ((const u32 *)first)[i], b = ((const u32 *)second)[i];                              \
            ((u32 *)out)[i] = VARIANT(name##_one)(a << 16, b << 16) >> 16 |                                  \
                              (VARIANT(name##_one)(a & 0xffff0000, b & 0xffff0000) & 0xffff0000);            \
        }                                                                                                    \
        if (count % 2) {                                                                                     \
            uint32_t a = ((const u16 *)first)[count - 1], b = ((const u16 *)second)[count - 1];              \
            ((u16 *)out)[count - 1] = VARIANT(name##_one)(a << 16, b << 16) >> 16;                           \
        }                                                                                                    \
    }

// clang-format off
ELEMENTWISE(all, u8, (a != 0) & (b != 0))
ELEMENTWISE(any, u8, (a != 0) | (b != 0))
INTEGERS(8) INTEGERS(16) INTEGERS(32) INTEGERS(64)
FLOATS(float32, f32) FLOATS(float64, f64) FLOATS(longdouble, f80)
FLOAT_FOLDS(FLOAT16_FOLD, float16, u16)
FLOAT_FOLDS(BFLOAT16_FOLD, bfloat16, u16)
IN_LANES(widen_float16, u16, f32, (void)second; VARIANT(float16_load)(first, out))
IN_LANES(narrow_float16, f32, u16, (void)second; VARIANT(float16_store)(first, out))

KERNEL(widen_bfloat16) {
    (void)second;
    INDEPENDENT for (size_t i = 0; i < count; i++) ((u32 *)out)[i] = (uint32_t)((const u16 *)first)[i] << 16;
}

KERNEL(narrow_bfloat16) {
    (void)second;
    INDEPENDENT for (size_t i = 0; i < count; i++)
        ((u16 *)out)[i] = round_to_bfloat16(ONE_NAN(((const f32 *)first)[i])) >> 16;
}

#define INTEGER_ROW(name, bits) \
    [NUMBER_##name##bits] = {VARIANT(sum_##bits), VARIANT(prod_##bits), VARIANT(min_##name##bits), \
                             VARIANT(max_##name##bits)}
#define FLOAT_ROW(name, ...) \
    [NUMBER_##name] = {VARIANT(sum_##name), VARIANT(prod_##name), VARIANT(min_##name), VARIANT(max_##name), \
                       VARIANT(mean_##name), __VA_ARGS__}

/* Complex numbers are added as pairs of real ones. */
static const kernel_table VARIANT(kernels) = {
    [NUMBER_bool_] = {NULL, VARIANT(all), VARIANT(all), VARIANT(any)},
    INTEGER_ROW(int, 8), INTEGER_ROW(int, 16), INTEGER_ROW(int, 32), INTEGER_ROW(int, 64),
    INTEGER_ROW(uint, 8), INTEGER_ROW(uint, 16), INTEGER_ROW(uint, 32), INTEGER_ROW(uint, 64),
    FLOAT_ROW(float16, NULL, VARIANT(widen_float16), VARIANT(narrow_float16)),
    FLOAT_ROW(bfloat16, NULL, VARIANT(widen_bfloat16), VARIANT(narrow_bfloat16)),
    FLOAT_ROW(float32, VARIANT(divide_float32)),
    FLOAT_ROW(float64, VARIANT(divide_float64)),
    FLOAT_ROW(longdouble, VARIANT(divide_longdouble)),
    [NUMBER_complex64] = {NULL, VARIANT(complex_prod_float32)},
    [NUMBER_complex128] = {NULL, VARIANT(complex_prod_float64)},
    [NUMBER_clongdouble] = {NULL, VARIANT(complex_prod_longdouble)},
};
// clang-format on
