/* Copies between arrays of one shape and any strides, a tile at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct copy;

struct strided {
    char *data;
    const ptrdiff_t *strides;
};

/* Puts one more copy in the chain. With `swap`, each element's bytes are reversed. False without memory. */
bool copy_add(struct copy **chain, struct strided source, struct strided target, int ndim,
              const ptrdiff_t *shape, size_t itemsize, bool swap);
/* Does about `budget` bytes, and frees the copies that it finishes. */
void copy_some(struct copy **chain, size_t budget);
void copy_free(struct copy **chain);
