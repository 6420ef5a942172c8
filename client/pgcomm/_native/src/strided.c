#include "strided.h"
#include "list.h"
#include <stdlib.h>
#include <string.h>

#define TILE (64 * 1024)
#define SCATTERED_COLUMNS 128 /* so that a transpose finds its cache lines again in the next row */
#define LEAST_COST 64         /* of a tile, in bytes of the budget */

struct axis {
    ptrdiff_t count, from, to, tile, at;
};

struct copy {
    struct copy *next;
    char *source, *target;
    size_t itemsize;
    bool swap;
    int ndim;
    struct axis axes[]; /* columns, rows, and the others */
};

static bool is_dense(const struct copy *copy) {
    ptrdiff_t size = copy->itemsize;
    return !copy->swap && copy->axes[0].from == size && copy->axes[0].to == size;
}

static ptrdiff_t closeness(struct axis axis) { return MIN(labs(axis.from), labs(axis.to)); }

bool copy_add(struct copy **chain, struct strided source, struct strided target, int ndim,
              const ptrdiff_t *shape, size_t itemsize, bool swap) {
    for (int i = 0; i < ndim; i++)
        if (!shape[i]) return true;
    struct copy *copy = malloc(sizeof *copy + (ndim + 2) * sizeof(struct axis));
    if (!copy) return false;
    *copy = (struct copy){*chain, source.data, target.data, itemsize, swap, 0};
    struct axis *axes = copy->axes;
    int n = 0;
    for (int i = ndim - 1; i >= 0; i--) {
        struct axis axis = {shape[i], source.strides[i], target.strides[i], 1, 0}, *last = &axes[n - !!n];
        if (n && axis.from == last->from * last->count && axis.to == last->to * last->count)
            last->count *= axis.count;
        else if (axis.count > 1) axes[n++] = axis;
    }
    while (n < 2) axes[n++] = (struct axis){1, 0, 0, 1, 0};
    for (int i = 2; i < n; i++)
        if (closeness(axes[i]) < closeness(axes[1])) {
            struct axis rows = axes[i];
            axes[i] = axes[1];
            axes[1] = rows;
        }
    ptrdiff_t elements = MAX(TILE / itemsize, 1);
    axes[0].tile = MIN(axes[0].count, is_dense(copy) || axes[1].count == 1 ? elements : SCATTERED_COLUMNS);
    axes[1].tile = MAX(elements / axes[0].tile, 1);
    copy->ndim = n;
    *chain = copy;
    return true;
}

static void copy_row(const struct copy *copy, const char *from, char *to, ptrdiff_t count) {
    ptrdiff_t from_step = copy->axes[0].from, to_step = copy->axes[0].to;
    size_t size = copy->itemsize;
#define EACH for (ptrdiff_t i = 0; i < count; i++)
#define COPY(size) memcpy(to + i * to_step, from + i * from_step, size)
    if (is_dense(copy)) memcpy(to, from, count * size);
    else if (copy->swap)
        EACH for (size_t byte = 0; byte < size; byte++)(to + i * to_step)[byte] =
            (from + i * from_step)[size - 1 - byte];
    else if (size == 1) EACH COPY(1);
    else if (size == 2) EACH COPY(2);
    else if (size == 4) EACH COPY(4);
    else if (size == 8) EACH COPY(8);
    else EACH COPY(size);
}

static void drop_first(struct copy **chain) {
    struct copy *first = *chain;
    *chain = first->next;
    free(first);
}

void copy_some(struct copy **chain, size_t budget) {
    for (size_t spent = 0; *chain && spent < budget;) {
        struct copy *copy = *chain;
        struct axis *axes = copy->axes;
        char *from = copy->source, *to = copy->target;
        for (int i = 0; i < copy->ndim; i++) from += axes[i].at * axes[i].from, to += axes[i].at * axes[i].to;
        ptrdiff_t columns = MIN(axes[0].tile, axes[0].count - axes[0].at);
        ptrdiff_t rows = MIN(axes[1].tile, axes[1].count - axes[1].at);
        for (ptrdiff_t row = 0; row < rows; row++)
            copy_row(copy, from + row * axes[1].from, to + row * axes[1].to, columns);
        spent += MAX(rows * columns * copy->itemsize, LEAST_COST);
        int i = 0;
        while (i < copy->ndim && (axes[i].at += axes[i].tile) >= axes[i].count) axes[i++].at = 0;
        if (i == copy->ndim) drop_first(chain);
    }
}

void copy_free(struct copy **chain) {
    while (*chain) drop_first(chain);
}
