/* Messages that have arrived, and the threads that wait for one. */
#include "am/am.h"

#include <stdlib.h>
#include <sys/mman.h>

#define HUGE_PAGE_BYTES (2 * PYC_MIB)

const pyc_error pyc_am_closed_error = {.status = PYC_ERROR_STATE,
                                       .message = "RPC has been shut down"};

void *pyc_am_allocate_part(uint64_t bytes) {
    void *memory = NULL;
    if (bytes < 2 * HUGE_PAGE_BYTES)
        return malloc(PYC_MAX(bytes, 1));
    /* Faulting small pages in would cost more than filling them. */
    if (bytes <= INT64_MAX && posix_memalign(&memory, HUGE_PAGE_BYTES, bytes) == 0)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

pyc_am_received *pyc_am_received_create(int32_t peer, const pyc_am_header *header) {
    size_t bytes = sizeof(pyc_am_received) + header->part_count * sizeof(pyc_part);
    pyc_am_received *received = calloc(1, bytes);
    if (!received)
        return NULL;
    received->message = (pyc_am_message){.peer = peer,
                                         .queue = (pyc_am_queue)header->queue,
                                         .kind = header->kind,
                                         .part_count = (uint32_t)header->part_count,
                                         .id = header->id,
                                         .parts = received->parts};
    received->bytes = bytes;
    return received;
}

void pyc_am_received_free(pyc_am_received *received) {
    for (uint32_t i = 0; received && i < received->message.part_count; i++)
        free(received->message.parts[i].data);
    free(received);
}

void pyc_am_deliver(pyc_am *am, pyc_am_received *received) {
    const pyc_am_message *message = &received->message;
    bool is_reply = message->queue == PYC_AM_REPLIES && message->kind != PYC_AM_LOST;
    am->worker.has_moved = true;
    for (pyc_list *node = am->calls.next; is_reply && node != &am->calls; node = node->next) {
        pyc_am_request *call = PYC_CONTAINER_OF(node, pyc_am_request, node);
        if (!call->reply && call->message.id == message->id &&
            call->message.peer == message->peer) {
            call->reply = received;
            return;
        }
    }
    pyc_list_insert_before(&am->queues[message->queue].messages, &received->node);
    am->queues[message->queue].bytes += received->bytes;
}

typedef struct {
    pyc_waiter waiter;
    pyc_list *messages;
} receiver;

static bool has_message(pyc_worker *worker, const pyc_waiter *waiter) {
    return !pyc_list_is_empty(((const receiver *)waiter)->messages) || worker->is_closed;
}

pyc_am_received *pyc_am_receive(pyc_am *am, pyc_am_queue queue, int64_t timeout_ns) {
    pyc_list *messages = &am->queues[queue].messages;
    if (pyc_list_is_empty(messages) && !am->worker.is_closed) {
        /* Only the thread that took the latest request is alert for the next. Two that took them in
         * turn would only fight over the GIL. */
        bool is_alert =
            queue == PYC_AM_REQUESTS && pthread_equal(am->serving_thread, pthread_self());
        int64_t now_ns = pyc_now_ns();
        pyc_wait wait = {.alert_ns = is_alert ? now_ns : now_ns - PYC_YIELD_NS};
        receiver self = {{.is_served = has_message,
                          .rivals = 1u << queue,
                          .policy.yield_ns = PYC_YIELD_NS,
                          .wait = &wait},
                         messages};
        pyc_worker_wait(&am->worker, &self.waiter, now_ns + pyc_bounded_ns(timeout_ns));
    }
    if (pyc_list_is_empty(messages))
        return NULL;
    pyc_am_received *received = PYC_CONTAINER_OF(messages->next, pyc_am_received, node);
    pyc_list_remove(&received->node);
    am->queues[queue].bytes -= received->bytes;
    if (queue == PYC_AM_REQUESTS)
        am->serving_thread = pthread_self();
    return received;
}
