#include "table.h"
#include <stdlib.h>

static struct list *bucket(const struct table *table, uint64_t key) {
    key = (key ^ key >> 32) * 0x9e3779b97f4a7c15u;
    return &table->buckets[key >> 32 & table->mask];
}

/* Without the memory to grow, the table only gets slower. */
static void grow(struct table *table) {
    size_t before = table->mask + 1, after = 4 * before;
    struct list *old = table->buckets, *new = malloc(after * sizeof *new);
    if (!new) return;
    for (size_t i = 0; i < after; i++) list_init(&new[i]);
    table->buckets = new;
    table->mask = after - 1;
    for (size_t i = 0; i < before; i++)
        FOR_EACH(struct entry, entry, &old[i], node) list_append(bucket(table, entry->key), &entry->node);
    if (old != &table->only_bucket) free(old);
}

static struct list *admit(struct table *table, struct entry *entry, uint64_t key) {
    if (table->count++ > table->mask) grow(table);
    entry->table = table;
    entry->key = key;
    return bucket(table, key);
}

void table_init(struct table *table) {
    *table = (struct table){.buckets = &table->only_bucket};
    list_init(table->buckets);
}

void table_clear(struct table *table, void (*dispose)(struct entry *)) {
    for (size_t i = 0; i <= table->mask; i++) FOR_EACH(struct entry, entry, &table->buckets[i], node) {
            table_remove(entry);
            if (dispose) dispose(entry);
        }
    if (table->buckets != &table->only_bucket) free(table->buckets);
    table_init(table);
}

void table_append(struct table *table, struct entry *entry, uint64_t key) {
    list_append(admit(table, entry, key), &entry->node);
}

void table_prepend(struct table *table, struct entry *entry, uint64_t key) {
    list_prepend(admit(table, entry, key), &entry->node);
}

struct entry *table_find(const struct table *table, uint64_t key) {
    struct list *list = bucket(table, key);
    FOR_EACH(struct entry, entry, list, node)
    if (entry->key == key) return entry;
    return NULL;
}

void table_replace(struct entry *old, struct entry *new) {
    *new = *old;
    list_append(&old->node, &new->node);
    list_remove(&old->node);
    old->table = NULL;
}

void table_remove(struct entry *entry) {
    if (!entry->table) return;
    list_remove(&entry->node);
    entry->table->count--;
    entry->table = NULL;
}
