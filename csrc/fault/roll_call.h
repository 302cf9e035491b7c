/* How a rank learns what all members are doing, over the control links that it has anyway.
 *
 * Roll calls are numbered, and those that begin at about the same time are one. A member that hears
 * of a new one probes its neighbours, and reports on itself and on each neighbour that is outside
 * the group. Reports are passed on in batches, so they find their way round frozen ranks. In a
 * small group everybody is a neighbour, and the probes are all there is to it.
 *
 * This file keeps the reports, and membership.c sends them. All with the context's lock. */
#ifndef PYC_FAULT_ROLL_CALL_H
#define PYC_FAULT_ROLL_CALL_H

#include "fault/membership.h"

/* One asker's part in it. */
typedef struct {
    int64_t asked_ns;
    uint64_t number;
    int32_t awaited_rank; /* was probed although it may be no neighbour; or PYC_NOBODY */
} pyc_roll_call;

typedef enum {
    PYC_ROLL_ANSWERED,
    PYC_ROLL_LEFT,
    PYC_ROLL_SILENT,
    PYC_ROLL_UNASKED, /* none of its neighbours has taken part */
} pyc_roll_answer;

bool pyc_roll_call_needs_reports(const pyc_team *team);
bool pyc_roll_call_are_neighbours(const pyc_team *team, int32_t rank, int32_t other);
/* Keeps the report if it is new, and then sees to it that it is passed on. */
void pyc_roll_call_keep(pyc_membership *membership, const pyc_report *report);
/* Fills in reports that the neighbour has not had, from rank *next on. False if there are none. */
bool pyc_roll_call_next_batch(const pyc_membership *membership, int32_t neighbour, int32_t *next,
                              pyc_reports *batch);
/* Sets the timer if the neighbour has not had all reports. */
void pyc_roll_call_catch_up(pyc_membership *membership, int32_t neighbour);
pyc_roll_answer pyc_roll_call_answer_of(const pyc_membership *membership, pyc_roll_call roll_call,
                                        int32_t rank);

#endif
