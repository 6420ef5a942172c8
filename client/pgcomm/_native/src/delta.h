/* What changed between two versions of some arrays, and a checksum that proves the result of applying it.
 *
 * A list of arrays counts as one string of bytes, with the elements of each in row-major order. So the two
 * sides may lay their arrays out differently.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

struct delta_array {
    char *data;
    size_t size, itemsize;
    int ndim;
    const ssize_t *shape, *strides;
};

struct delta_list {
    const struct delta_array *arrays;
    size_t count, size;
};

/* Picks the widest instructions that this processor has, or with `portable` those that all have. */
void delta_init(bool portable);

/* `seed` chooses the function, from a family in which two given strings collide once in about 2^64. */
uint64_t delta_checksum(struct delta_list list, uint64_t seed);

/* The lists have one size. Gives the length of the changes, or -1 if they, or a sample, do not fit. */
ssize_t delta_compare(struct delta_list old, struct delta_list new, uint64_t seed, char *changes, size_t room,
                      uint64_t *checksum);

/* False if the changes are garbled. Then some may have been applied. */
bool delta_apply(struct delta_list list, uint64_t seed, const char *changes, size_t length,
                 uint64_t *checksum);
