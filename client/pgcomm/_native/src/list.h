/* Circular lists whose nodes lie inside their items. A node that is in no list points to itself. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define SWAP(a, b)                                                                                           \
    do {                                                                                                     \
        __typeof__(a) first_ = (a);                                                                          \
        (a) = (b);                                                                                           \
        (b) = first_;                                                                                        \
    } while (0)
#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* The body may remove the item that it was given. */
#define FOR_EACH(type, item, head, member)                                                                   \
    for (struct list *node_ = (head)->next, *next_; next_ = node_->next, node_ != (head); node_ = next_)     \
        for (type *item = CONTAINER(node_, type, member); item; item = NULL)

#define FIRST(type, list, member) (list_empty(list) ? NULL : CONTAINER((list)->next, type, member))

struct list {
    struct list *next, *previous;
};

static inline void list_init(struct list *node) { node->next = node->previous = node; }

static inline bool list_empty(const struct list *node) { return node->next == node; }

static inline void list_remove(struct list *node) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

static inline void list_append(struct list *list, struct list *node) {
    *node = (struct list){list, list->previous};
    list->previous = list->previous->next = node;
}

static inline void list_prepend(struct list *list, struct list *node) { list_append(list->next, node); }
