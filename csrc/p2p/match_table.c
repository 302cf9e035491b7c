#include "p2p/match_table.h"

#include "base/signature.h"

void pyc_letters_append(pyc_letters *letters, pyc_letter *letter) {
    letter->next = NULL;
    letter->previous = letters->last;
    *(letters->last ? &letters->last->next : &letters->first) = letter;
    letters->last = letter;
}

void pyc_letters_remove(pyc_letters *letters, pyc_letter *letter) {
    *(letter->previous ? &letter->previous->next : &letters->first) = letter->next;
    *(letter->next ? &letter->next->previous : &letters->last) = letter->previous;
}

static pyc_letters *bucket_of(pyc_letter_table *table, uint64_t key) {
    return &table->buckets[pyc_hash_word(0, key) >> (64 - PYC_TABLE_BITS)];
}

void pyc_table_add(pyc_letter_table *table, uint64_t key, pyc_letter *letter) {
    letter->key = key;
    pyc_letters_append(bucket_of(table, key), letter);
}

pyc_letter *pyc_table_take(pyc_letter_table *table, uint64_t key, int32_t peer) {
    pyc_letters *bucket = bucket_of(table, key);
    for (pyc_letter *letter = bucket->first; letter; letter = letter->next) {
        int32_t its_peer = letter->work.peer;
        if (letter->key == key &&
            (its_peer == peer || its_peer == PYC_ANY_RANK || peer == PYC_ANY_RANK)) {
            pyc_letters_remove(bucket, letter);
            return letter;
        }
    }
    return NULL;
}
