/* Strided copies, against one that goes element by element. */
#include "harness.h"

#define MOST_AXES 5

struct array {
    char *block;
    size_t size;
    ptrdiff_t first, strides[MOST_AXES];
};

/* Its axes lie in any order, some backwards and some with gaps. A source may repeat along one. */
static struct array lay_out(uint64_t *random, int ndim, const ptrdiff_t *shape, size_t item, bool source) {
    struct array array = {.size = item};
    int order[MOST_AXES];
    for (int i = 0; i < ndim; i++) order[i] = ndim - 1 - i;
    for (int i = one_in(random, 2) ? ndim : 0; i > 1; i--) {
        int other = below(random, i);
        SWAP(order[i - 1], order[other]);
    }
    for (int i = 0; i < ndim; i++) {
        ptrdiff_t stride = array.size + (one_in(random, 4) ? below(random, 9) : 0);
        if (source && one_in(random, 10)) stride = 0;
        ptrdiff_t reach = stride * MAX(shape[order[i]] - 1, 0);
        bool backwards = one_in(random, 5);
        array.strides[order[i]] = backwards ? -stride : stride;
        array.first += backwards ? reach : 0;
        array.size += reach;
    }
    array.block = malloc(array.size);
    for (size_t i = 0; i < array.size; i++) array.block[i] = draw(random);
    return array;
}

void try_copies(uint64_t random) {
    static const size_t items[] = {1, 2, 3, 4, 8, 16, 70000};
    size_t item = items[below(&random, COUNT(items))], count = 1;
    int ndim = below(&random, MOST_AXES + 1);
    bool swap = one_in(&random, 4);
    ptrdiff_t shape[MOST_AXES];
    for (int i = 0; i < ndim; i++) {
        size_t length = some_size(&random, 18 / ndim + 3), most = 300000 / item / MAX(count, 1);
        count *= shape[i] = MIN(length, most);
    }
    struct array from = lay_out(&random, ndim, shape, item, true);
    struct array to = lay_out(&random, ndim, shape, item, false);

    char *expected = memcpy(malloc(to.size), to.block, to.size);
    for (size_t element = 0; element < count; element++) {
        ptrdiff_t source = from.first, target = to.first, rest = element;
        for (int i = 0; i < ndim; rest /= shape[i++]) {
            source += rest % shape[i] * from.strides[i];
            target += rest % shape[i] * to.strides[i];
        }
        for (size_t i = 0; i < item; i++)
            expected[target + i] = from.block[source + (swap ? item - 1 - i : i)];
    }

    struct copy *chain = NULL;
    CHECK(copy_add(&chain, (struct strided){from.block + from.first, from.strides},
                   (struct strided){to.block + to.first, to.strides}, ndim, shape, item, swap));
    int calls = 0;
    for (; chain; calls++) copy_some(&chain, 1 + some_size(&random, 18));
    CHECK(!memcmp(to.block, expected, to.size));
    saw(calls > 1 ? "several tiles" : calls ? "one tile" : "no elements");
    free(expected);
    free(from.block);
    free(to.block);
}
