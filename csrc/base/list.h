/* Intrusive, circular, doubly linked lists. The head is a node like any other. */
#ifndef PYC_BASE_LIST_H
#define PYC_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

#define PYC_CONTAINER_OF(pointer, type, member)                                                    \
    ((type *)((char *)(pointer) - offsetof(type, member)))

typedef struct pyc_list {
    struct pyc_list *next, *previous;
} pyc_list;

/* The body may remove `node`, but no other. */
#define PYC_LIST_FOR_EACH(node, head)                                                              \
    for (pyc_list *node = (head)->next, *after_##node = node->next; node != (head);                \
         node = after_##node, after_##node = node->next)

static inline void pyc_list_init(pyc_list *node) {
    node->next = node->previous = node;
}

static inline bool pyc_list_is_empty(const pyc_list *head) {
    return head->next == head;
}

/* Before the head is at the end. */
static inline void pyc_list_insert_before(pyc_list *successor, pyc_list *node) {
    *node = (pyc_list){successor, successor->previous};
    node->previous->next = successor->previous = node;
}

/* Does nothing to a node that is on no list. */
static inline void pyc_list_remove(pyc_list *node) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
    pyc_list_init(node);
}

#endif
