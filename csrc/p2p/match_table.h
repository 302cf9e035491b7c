/* A letter is a send, a receive, or something that arrived before its receive. It is on one list at
 * a time. */
#ifndef PYC_ENGINE_MAIL_LETTERS_H
#define PYC_ENGINE_MAIL_LETTERS_H

#include "msg/request.h"

/* A small send goes with its envelope. A large one asks first, and so is never buffered. */
typedef enum {
    PYC_ENVELOPE_EAGER, /* the elements follow */
    PYC_ENVELOPE_ASK,
    PYC_ENVELOPE_GRANT,
    PYC_ENVELOPE_DECLINE, /* the receiver is leaving */
    PYC_ENVELOPE_DATA,    /* the elements of the oldest grant follow */
} pyc_envelope_kind;

#define PYC_EAGER_MAX_BYTES (64 * 1024)

typedef struct {
    uint32_t kind, dtype;
    int64_t tag;
    uint64_t count;
    uint64_t label; /* of a dtype that is moved as bytes */
    uint64_t id;    /* of an ask */
} pyc_envelope;

typedef enum { PYC_LETTER_SEND, PYC_LETTER_RECEIVE, PYC_LETTER_ARRIVAL } pyc_letter_role;

typedef struct pyc_letter pyc_letter;

struct pyc_letter {
    pyc_work work; /* an arrival uses only its peer */
    pyc_letter *next, *previous;
    pyc_letter_role role;
    uint64_t key; /* while in a table */
    pyc_envelope envelope;
    char *data;
    int64_t posted_ns;    /* if the group is traced */
    uint64_t moved_bytes; /* ever, so that a waiter can tell progress */
};

typedef struct {
    pyc_letter *first, *last;
} pyc_letters;

void pyc_letters_append(pyc_letters *letters, pyc_letter *letter);
void pyc_letters_remove(pyc_letters *letters, pyc_letter *letter);

enum { PYC_TABLE_BITS = 13 };

typedef struct {
    pyc_letters buckets[1 << PYC_TABLE_BITS];
} pyc_letter_table;

void pyc_table_add(pyc_letter_table *table, uint64_t key, pyc_letter *letter);
/* Removes the oldest letter with that key and peer. PYC_ANY_RANK, on either side, matches all. */
pyc_letter *pyc_table_take(pyc_letter_table *table, uint64_t key, int32_t peer);

#endif
