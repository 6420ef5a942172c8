/* NCCL's data types and reductions, with the numbers that nccl.h gives them. */
#pragma once

#include <stddef.h>

enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, TYPES };
enum Reduction { SUM, PROD, MAX, MIN, AVG, REDUCTIONS };

size_t type_bytes(enum Type type);

/* Reduces `ranks` arrays of `count` elements, which lie one after another in `inputs`. */
void reduce(void *output, const void *inputs, int ranks, size_t count, enum Type type,
            enum Reduction reduction);
