/* Broadcast on one host. The root posts a small array in its slot, and stages a large one chunk by
 * chunk while the others copy the chunk before. It leaves once all is staged. */
#include "intranode/steps.h"

/* Nobody else works while the first chunk is staged, nor the root while the last is read. */
#define WANTED_CHUNKS 8
#define LEAST_CHUNK_BYTES (16 * PYC_KIB)

static pyc_progress read_slot(pyc_intranode_call *host) {
    const pyc_slot *slot = pyc_slot_of(host->segment, host->call->root);
    pyc_copy(host->call->data, slot->payload, host->bytes);
    return PYC_DONE;
}

/* Small chunks lie side by side, so that the root seldom waits to use a place again. */
static char *place_of(const pyc_intranode_call *host, uint64_t chunk) {
    return pyc_intranode_buffers_of(host->segment, host->call->root) +
           (chunk - host->first_chunk) % host->most_staged * host->chunk_bytes;
}

static void stage(pyc_intranode_call *host) {
    pyc_span chunk = pyc_intranode_chunk(host, host->next_staged);
    pyc_intranode_copy_in(host, place_of(host, host->next_staged),
                          (char *)host->call->data + chunk.offset, chunk.bytes);
    pyc_intranode_mark_staged(host);
}

static pyc_progress write_chunks(pyc_intranode_call *host) {
    if (pyc_intranode_may_stage(host)) {
        stage(host);
        return PYC_MOVED;
    }
    if (host->next_staged == host->end_chunk && !host->is_in_place)
        return pyc_intranode_leave_unread(host);
    bool is_read = pyc_intranode_others_have_served(host, host->next_finished);
    return is_read ? pyc_intranode_mark_finished(host) : PYC_BLOCKED;
}

static pyc_progress read_chunks(pyc_intranode_call *host) {
    if (!pyc_intranode_has_staged(host, host->call->root, host->next_served))
        return PYC_BLOCKED;
    pyc_span chunk = pyc_intranode_chunk(host, host->next_served);
    int32_t root = host->call->root;
    const char *source = host->is_in_place ? pyc_intranode_exposed_by(host, root) + chunk.offset
                                           : place_of(host, host->next_served);
    host->copy_out((char *)host->call->data + chunk.offset, source, chunk.bytes);
    pyc_intranode_mark_served(host);
    return pyc_intranode_mark_finished(host);
}

void pyc_intranode_prepare_broadcast(pyc_intranode_call *host) {
    const pyc_segment *segment = host->segment;
    bool is_root = segment->rank == host->call->root;
    if (pyc_intranode_fits_slot(host) && is_root) {
        pyc_copy(pyc_slot_of(segment, segment->rank)->payload, host->call->data, host->bytes);
        host->needs_nobody = true;
    } else if (pyc_intranode_fits_slot(host)) {
        host->proceed = read_slot;
    } else {
        size_t even_share =
            pyc_round_up(pyc_divide_up(host->bytes, WANTED_CHUNKS), LEAST_CHUNK_BYTES);
        pyc_intranode_cut_into_chunks(host, PYC_MIN(even_share, segment->buffer_bytes),
                                      pyc_intranode_staging_of(host));
        host->most_staged = PYC_STAGING_BUFFERS * segment->buffer_bytes / host->chunk_bytes;
        pyc_intranode_expect_output(host, host->bytes);
        if (!pyc_intranode_expose(host, host->call->data, host->bytes) && is_root) {
            stage(host);
            host->needs_nobody = host->end_chunk - host->first_chunk <= host->most_staged;
        }
        host->proceed = is_root ? write_chunks : read_chunks;
    }
}
