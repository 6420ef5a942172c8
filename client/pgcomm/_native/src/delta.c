/* The changes have a record for each chunk of the string: a 16-bit count, and that many pairs of a word's
 * index and its new value. The count WHOLE is followed by the chunk itself. The last chunk is padded with
 * zeros. Each chunk is compared, or patched, and hashed while it is in the cache.
 */
#include "delta.h"
#include <string.h>
#include <sys/param.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define CHUNK 4096
#define WORDS (CHUNK / 2)
#define WHOLE UINT16_MAX
#define SAMPLE 61 /* one chunk in so many is looked at first */
#define LONGEST_RECORD (2 + CHUNK + 4 * 64)

/* Walks over a list in runs of bytes that lie together. */
struct cursor {
    const struct delta_array *array, *next;
    int outer; /* the axes that a run does not span */
    size_t run, runs, index;
    char *at;
    size_t left;
};

static void next_run(struct cursor *cursor) {
    while (cursor->index == cursor->runs) {
        const struct delta_array *array = cursor->array = cursor->next++;
        size_t run = array->itemsize;
        int outer = array->ndim;
        while (outer && (array->shape[outer - 1] == 1 || array->strides[outer - 1] == (ssize_t)run))
            run *= array->shape[--outer];
        cursor->outer = outer, cursor->run = run, cursor->index = 0;
        cursor->runs = array->size ? array->size / run : 0;
    }
    const struct delta_array *array = cursor->array;
    size_t rest = cursor->index++;
    cursor->at = array->data, cursor->left = cursor->run;
    for (int axis = cursor->outer - 1; axis >= 0; rest /= array->shape[axis--])
        cursor->at += (ssize_t)(rest % array->shape[axis]) * array->strides[axis];
}

static void move(struct cursor *cursor, char *chunk, size_t size, bool writing) {
    for (size_t done = 0, step; done < size; done += step, cursor->at += step, cursor->left -= step) {
        if (!cursor->left) next_run(cursor);
        step = MIN(size - done, cursor->left);
        if (writing) memcpy(cursor->at, chunk + done, step);
        else memcpy(chunk + done, cursor->at, step);
    }
}

static void skip(struct cursor *cursor, size_t size) {
    for (size_t step; size; size -= step, cursor->at += step, cursor->left -= step) {
        if (!cursor->left) next_run(cursor);
        step = MIN(size, cursor->left);
    }
}

/* The next chunk, where it lies or else gathered in `spare`. */
static char *take(struct cursor *cursor, size_t remaining, char *spare) {
    if (cursor->left >= CHUNK) {
        cursor->left -= CHUNK;
        return (cursor->at += CHUNK) - CHUNK;
    }
    if (remaining < CHUNK) memset(spare, 0, CHUNK);
    move(cursor, spare, MIN(remaining, CHUNK), false);
    return spare;
}

/* UMAC's NH over each chunk, twice with shifted keys, and a chain of bijections over the results. */
struct hash {
    uint32_t key[CHUNK / 4 + 8];
    uint64_t state;
};

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static void hash_init(struct hash *hash, uint64_t seed) {
    hash->state = seed = mix(seed);
    for (size_t i = 0; i < sizeof hash->key / sizeof *hash->key; i++)
        hash->key[i] = mix(seed += 0x9e3779b97f4a7c15);
}

static void nh_portable(const char *chunk, const uint32_t *key, uint64_t sums[2]) {
    for (size_t i = 0; i < CHUNK / 4; i += 2) {
        uint32_t pair[2];
        memcpy(pair, chunk + 4 * i, sizeof pair);
        sums[0] += (uint64_t)(pair[0] + key[i]) * (pair[1] + key[i + 1]);
        sums[1] += (uint64_t)(pair[0] + key[i + 8]) * (pair[1] + key[i + 9]);
    }
}

/* A bit for each word that differs. */
static void compare_portable(const char *old, const char *new, uint64_t bits[WORDS / 64]) {
    memset(bits, 0, WORDS / 8);
    for (int first = 0; first < WORDS; first += 4)
        if (memcmp(old + 2 * first, new + 2 * first, 8))
            for (int word = first; word < first + 4; word++)
                bits[word / 64] |= (uint64_t)(memcmp(old + 2 * word, new + 2 * word, 2) != 0) << word % 64;
}

static void (*nh)(const char *, const uint32_t *, uint64_t[2]) = nh_portable;
static void (*compare)(const char *, const char *, uint64_t[WORDS / 64]) = compare_portable;

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))
#define LOAD(at) _mm256_loadu_si256((const void *)(at))

/* The processor's own prefetching stops at the end of each page. The address need not be valid. */
static void fetch_ahead(const char *at) { __builtin_prefetch((const void *)((uintptr_t)at + CHUNK)); }

AVX2 static void nh_avx2(const char *chunk, const uint32_t *key, uint64_t sums[2]) {
    __m256i wide[2] = {_mm256_setzero_si256(), _mm256_setzero_si256()};
    for (size_t line = 0; line < CHUNK; line += 64) {
        fetch_ahead(chunk + line);
        for (size_t at = line; at < line + 64; at += 32)
            for (int half = 0; half < 2; half++) {
                __m256i keyed = _mm256_add_epi32(LOAD(chunk + at), LOAD(key + at / 4 + 8 * half));
                wide[half] =
                    _mm256_add_epi64(wide[half], _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)));
            }
    }
    uint64_t lanes[8];
    memcpy(lanes, wide, sizeof lanes);
    for (int lane = 0; lane < 8; lane++) sums[lane / 4] += lanes[lane];
}

AVX2 static void compare_avx2(const char *old, const char *new, uint64_t bits[WORDS / 64]) {
    for (size_t line = 0; line < CHUNK; line += 64) {
        fetch_ahead(old + line), fetch_ahead(new + line);
        __m256i low = _mm256_cmpeq_epi16(LOAD(old + line), LOAD(new + line));
        __m256i high = _mm256_cmpeq_epi16(LOAD(old + line + 32), LOAD(new + line + 32));
        uint32_t differing =
            ~_mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xd8));
        memcpy((char *)bits + line / 16, &differing, sizeof differing);
    }
}
#endif

void delta_init(bool portable) {
    nh = nh_portable, compare = compare_portable;
    if (portable) return;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) nh = nh_avx2, compare = compare_avx2;
#endif
}

static void hash_chunk(struct hash *hash, const char *chunk) {
    uint64_t sums[2] = {0, 0};
    nh(chunk, hash->key, sums);
    hash->state = mix(mix(hash->state ^ sums[0]) ^ sums[1]);
}

uint64_t delta_checksum(struct delta_list list, uint64_t seed) {
    struct cursor cursor = {.next = list.arrays};
    struct hash hash;
    char spare[CHUNK];
    hash_init(&hash, seed);
    for (size_t done = 0; done < list.size; done += CHUNK)
        hash_chunk(&hash, take(&cursor, list.size - done, spare));
    return hash.state;
}

static size_t write_record(char *record, const char *old, const char *new) {
    char *end = record + 2;
    uint64_t differing[WORDS / 64];
    compare(old, new, differing);
    for (uint16_t first = 0; first < WORDS && end - record < CHUNK; first += 64)
        for (uint64_t bits = differing[first / 64]; bits; bits &= bits - 1, end += 4) {
            uint16_t index = first + __builtin_ctzll(bits);
            memcpy(end, &index, 2);
            memcpy(end + 2, new + 2 * index, 2);
        }
    uint16_t count = end - record < CHUNK ? (end - record) / 4 : WHOLE;
    memcpy(record, &count, 2);
    if (count == WHOLE) end = (char *)mempcpy(record + 2, new, CHUNK);
    return end - record;
}

static size_t estimate(struct delta_list old, struct delta_list new) {
    struct cursor olds = {.next = old.arrays}, news = {.next = new.arrays};
    char spares[2][CHUNK], record[LONGEST_RECORD];
    size_t length = 0;
    for (size_t count = new.size / (SAMPLE * CHUNK); count; count--) {
        skip(&olds, (SAMPLE - 1) * CHUNK), skip(&news, (SAMPLE - 1) * CHUNK);
        length += SAMPLE * write_record(record, take(&olds, CHUNK, spares[0]), take(&news, CHUNK, spares[1]));
    }
    return length;
}

ssize_t delta_compare(struct delta_list old, struct delta_list new, uint64_t seed, char *changes, size_t room,
                      uint64_t *checksum) {
    struct cursor olds = {.next = old.arrays}, news = {.next = new.arrays};
    struct hash hash;
    char spares[2][CHUNK], record[LONGEST_RECORD];
    size_t length = 0;
    if (estimate(old, new) > room - room / 8) return -1;
    hash_init(&hash, seed);
    for (size_t done = 0; done < new.size; done += CHUNK) {
        const char *chunk = take(&news, new.size - done, spares[0]);
        size_t size = write_record(record, take(&olds, old.size - done, spares[1]), chunk);
        if (size > room - length) return -1;
        memcpy(changes + length, record, size);
        length += size;
        hash_chunk(&hash, chunk);
    }
    *checksum = hash.state;
    return length;
}

/* Gives the record's size, or 0 if it is garbled. */
static size_t apply_record(char *chunk, const char *record, size_t length) {
    uint16_t count, index;
    if (length < 2) return 0;
    memcpy(&count, record, 2);
    size_t size = 2 + (count == WHOLE ? CHUNK : 4 * (size_t)count);
    if (size > length) return 0;
    if (count == WHOLE) memcpy(chunk, record + 2, CHUNK);
    else
        for (const char *pair = record + 2; pair < record + size; pair += 4) {
            memcpy(&index, pair, 2);
            memcpy(chunk + 2 * (index % WORDS), pair + 2, 2);
        }
    return size;
}

bool delta_apply(struct delta_list list, uint64_t seed, const char *changes, size_t length,
                 uint64_t *checksum) {
    struct cursor cursor = {.next = list.arrays};
    struct hash hash;
    char spare[CHUNK];
    hash_init(&hash, seed);
    for (size_t done = 0; done < list.size; done += CHUNK) {
        struct cursor start = cursor;
        char *chunk = take(&cursor, list.size - done, spare);
        size_t size = apply_record(chunk, changes, length);
        if (!size) return false;
        if (chunk == spare && size > 2) move(&start, spare, MIN(list.size - done, CHUNK), true);
        changes += size, length -= size;
        hash_chunk(&hash, chunk);
    }
    *checksum = hash.state;
    return !length;
}
