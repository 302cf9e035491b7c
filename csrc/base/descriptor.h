/* Every descriptor of the core is on one list, which a forked child closes. A child that kept a
 * socket open would hide its parent's death from the other ranks. */
#ifndef PYC_BASE_DESCRIPTOR_H
#define PYC_BASE_DESCRIPTOR_H

/* Grows in each forked child. An object made under another value belongs to an ancestor. */
extern unsigned pyc_fork_generation;

/* Holds off forks from before a descriptor exists until it is on the list. `open_call` must not
 * block. Gives its result, and keeps its errno. */
#define PYC_OPEN(open_call) (pyc_descriptor_begin_open(), pyc_descriptor_end_open(open_call))
void pyc_descriptor_begin_open(void);
int pyc_descriptor_end_open(int fd);

/* Closes *fd unless it is -1, and sets it to -1. Keeps errno. */
void pyc_descriptor_close(int *fd);

/* How many this process may have open. */
int pyc_descriptor_limit(void);

/* An event is a descriptor that polls as readable from a signal until it is cleared. */
int pyc_event_open(void);
void pyc_event_signal(int fd);
void pyc_event_clear(int fd);

#endif
