/* scan and exscan on one host. A rank offers its input in its slot if that is small, and otherwise
 * chunk by chunk in its buffers. Each reduces the offers of the ranks below it, in rank order and
 * in one pass, so the last rank reads all P inputs. */
#include "intranode/steps.h"

/* The segment's `sources` point to the lower ranks' offers. */
static void reduce_prefix(const pyc_intranode_call *host, pyc_span span) {
    const pyc_segment *segment = host->segment;
    const pyc_call *call = host->call;
    segment->sources[segment->rank] = (const char *)call->input + span.offset;
    segment->targets[0] = (char *)call->data + span.offset;
    pyc_reduction reduction = pyc_reduction_for(call, segment->size, false);
    pyc_reduce_args args = {.sources = segment->sources,
                            .targets = segment->targets,
                            .source_count =
                                segment->rank + (call->collective == PYC_COLLECTIVE_SCAN),
                            .target_count = 1,
                            .count = span.bytes / pyc_dtype_bytes(call->dtype)};
    if (args.source_count)
        pyc_reduce(&reduction, PYC_WHOLE_REDUCTION, &args);
}

static pyc_progress reduce_slots(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    for (int32_t rank = 0; rank < segment->rank; rank++)
        segment->sources[rank] = pyc_slot_of(segment, rank)->payload;
    reduce_prefix(host, (pyc_span){0, host->bytes});
    return PYC_DONE;
}

static void stage(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    pyc_span chunk = pyc_intranode_chunk(host, host->next_staged);
    if (segment->rank + 1 < segment->size)
        pyc_intranode_copy_in(host, pyc_buffer_of(segment, segment->rank, host->next_staged),
                              (const char *)host->call->input + chunk.offset, chunk.bytes);
    pyc_intranode_mark_staged(host);
}

static void serve(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    for (int32_t rank = 0; rank < segment->rank; rank++)
        segment->sources[rank] = pyc_buffer_of(segment, rank, host->next_served);
    reduce_prefix(host, pyc_intranode_chunk(host, host->next_served));
    pyc_intranode_mark_served(host);
}

static pyc_progress move_chunks(pyc_intranode_call *host) {
    if (pyc_intranode_may_stage(host))
        stage(host);
    else if (pyc_intranode_may_serve(host))
        serve(host);
    else if (pyc_intranode_may_finish(host))
        return pyc_intranode_mark_finished(host);
    else
        return PYC_BLOCKED;
    return PYC_MOVED;
}

void pyc_intranode_prepare_scan(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    if (pyc_intranode_fits_slot(host)) {
        pyc_copy(pyc_slot_of(segment, segment->rank)->payload, host->call->input, host->bytes);
        host->proceed = reduce_slots;
        return;
    }
    pyc_intranode_cut_into_chunks(host, PYC_MIN(segment->buffer_bytes, PYC_SHARE_MAX_BYTES),
                                  PYC_STAGING_OWN);
    /* Nothing is exposed: a rank's output may be the input that a higher rank still reads. */
    *pyc_intranode_preface_of(host, segment->rank) = (pyc_preface){0};
    stage(host);
    host->proceed = move_chunks;
}
