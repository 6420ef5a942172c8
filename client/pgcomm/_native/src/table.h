/* A hash table whose entries lie inside their items. Entries with one key keep their order. */
#pragma once

#include "list.h"
#include <stdint.h>

struct entry {
    struct list node;
    struct table *table; /* NULL while it is in none */
    uint64_t key;
};

struct table {
    struct list *buckets, only_bucket;
    size_t mask, count;
};

void table_init(struct table *);
/* Takes every entry out, and gives it to `dispose` if there is one. */
void table_clear(struct table *, void (*dispose)(struct entry *));
void table_append(struct table *, struct entry *, uint64_t key);
void table_prepend(struct table *, struct entry *, uint64_t key);
struct entry *table_find(const struct table *, uint64_t key);
void table_replace(struct entry *old, struct entry *new); /* in its place, and under its key */
void table_remove(struct entry *);
