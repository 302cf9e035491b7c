#include "fault/message.h"

static bool error_is_valid(const pyc_error *error) {
    return error->status >= PYC_ERROR_MISMATCH && error->status <= PYC_ERROR_SYSTEM &&
           error->rank_count >= 0 && error->rank_count <= PYC_ERROR_MAX_RANKS &&
           memchr(error->message, 0, sizeof error->message);
}

bool pyc_message_is_valid(const pyc_message *message, int32_t peer_count) {
    if (message->kind == PYC_MESSAGE_FAILURE || message->kind == PYC_MESSAGE_CAUSE)
        return error_is_valid(&message->failure.error);
    return message->kind < PYC_MESSAGE_KIND_COUNT && message->rank >= 0 &&
           message->rank < peer_count;
}
