#include "wireup/context.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"

#include <stdlib.h>

int32_t pyc_context_count_on_this_host(const pyc_context *context) {
    int32_t count = 0;
    for (int32_t peer = 0; peer < context->peer_count; peer++)
        count += pyc_context_is_on_this_host(context, peer);
    return count;
}

void pyc_context_init(pyc_context *context) {
    for (int state = 0; state < PYC_CONNECTION_STATE_COUNT; state++)
        pyc_list_init(&context->connections[state]);
    pyc_list_init(&context->listeners);
    pthread_mutex_init(&context->lock, NULL);
}

void pyc_context_retain(pyc_context *context) {
    pyc_context_lock(context);
    context->references++;
    pyc_context_unlock(context);
}

void pyc_context_release(pyc_context *context) {
    pyc_context_lock(context);
    bool is_last = --context->references == 0;
    pyc_context_unlock(context);
    if (!is_last)
        return;
    for (int32_t i = 0; i < context->peer_count; i++)
        free(context->peers[i].outbox);
    free(context->peers);
    pthread_mutex_destroy(&context->lock);
    free(context);
}

void pyc_context_set_peer(pyc_context *context, int32_t index, const pyc_peer *peer) {
    pyc_peer *entry = &context->peers[index].entry;
    *entry = *peer;
    entry->ip[sizeof entry->ip - 1] = entry->label[sizeof entry->label - 1] = 0;
}

void pyc_context_set_timer(pyc_context *context, int64_t due_ns) {
    if (context->timer_ns && context->timer_ns <= due_ns)
        return;
    context->timer_ns = due_ns;
    if (context->is_serving)
        pyc_event_signal(context->wake_fd);
}

static pyc_listener *listener_at(pyc_list *node) {
    return PYC_CONTAINER_OF(node, pyc_listener, node);
}

void pyc_context_report_news(pyc_context *context, uint64_t scope) {
    PYC_LIST_FOR_EACH (node, &context->listeners) {
        pyc_listener *each = listener_at(node);
        if (each->scope == scope && each->methods->on_news)
            each->methods->on_news(each);
    }
}

bool pyc_context_report_message(pyc_context *context, int32_t peer,
                                const pyc_control_message *message, pyc_control_message *answer) {
    PYC_LIST_FOR_EACH (node, &context->listeners) {
        pyc_listener *each = listener_at(node);
        if (each->scope == message->scope && each->methods->on_message)
            return each->methods->on_message(each, peer, message, answer);
    }
    return true;
}

void pyc_context_report_peer_gone(pyc_context *context, int32_t peer, bool has_died) {
    if (!context->peers[peer].gone_ns)
        context->peers[peer].gone_ns = pyc_now_ns();
    PYC_LIST_FOR_EACH (node, &context->listeners) {
        pyc_listener *each = listener_at(node);
        if (each->methods->on_peer_gone)
            each->methods->on_peer_gone(each, peer, has_died);
    }
}

void pyc_context_report_reconnected(pyc_context *context, int32_t peer) {
    PYC_LIST_FOR_EACH (node, &context->listeners) {
        pyc_listener *each = listener_at(node);
        if (each->methods->on_reconnected)
            each->methods->on_reconnected(each, peer);
    }
}

void pyc_context_report_timer(pyc_context *context) {
    context->timer_ns = 0;
    PYC_LIST_FOR_EACH (node, &context->listeners) {
        pyc_listener *each = listener_at(node);
        if (each->methods->on_timer)
            each->methods->on_timer(each);
    }
}

void pyc_context_report_errno(pyc_context *context, const char *action) {
    pyc_fail_errno(action);
    pyc_error cause = *pyc_last_error(); /* a listener may overwrite the thread's last error */
    PYC_LIST_FOR_EACH (node, &context->listeners) {
        pyc_listener *each = listener_at(node);
        if (each->methods->on_failure)
            each->methods->on_failure(each, &cause);
    }
}
