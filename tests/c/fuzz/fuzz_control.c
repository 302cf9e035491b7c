/* A rank hears damaged control messages, and then words its errors from what they left behind. */
#include "fault/describe.h"
#include "fault/membership.h"
#include "fault/watchdog.h"
#include "fuzz.h"

enum { RANKS = 4, MOST_MESSAGES = 16 };

static pyc_signature record_call(pyc_group *group, uint8_t choice) {
    pyc_signature call = {.collective = choice % PYC_COLLECTIVE_COUNT, .count = choice};
    pyc_recorder_add(&group->recorder, &call);
    return call;
}

static pyc_message forge_message(const pyc_group *group, script *input) {
    pyc_message message = {.group_id = group->id};
    message.kind = take_byte(input) % PYC_MESSAGE_KIND_COUNT;
    message.rank = take_byte(input) % RANKS;
    if (message.kind == PYC_MESSAGE_FAILURE)
        message.failure.error = (pyc_error){.status = PYC_ERROR_TIMEOUT, .message = "too late"};
    else
        pyc_recorder_excerpt(&group->recorder, &message.excerpt);
    /* Most of the fields that are acted on come first. */
    damage(input, &message, 128);
    damage(input, &message, sizeof message);
    if (take_byte(input) == UINT8_MAX)
        memset(message.failure.error.message, 'x', sizeof message.failure.error.message);
    return message;
}

static void hear(pyc_group *group, script *input) {
    int32_t peer = 1 + take_byte(input) % (RANKS - 1);
    pyc_message message = forge_message(group, input);
    pyc_health before = group->health;
    if (!pyc_message_is_valid(&message, RANKS))
        return;
    pyc_context_lock(group->node);
    pyc_health_hear(group->node, peer, &message);
    pyc_context_unlock(group->node);

    const pyc_health *health = &group->health;
    CHECK(health->dead_rank >= PYC_NOBODY && health->dead_rank < RANKS);
    if (health->has_failed)
        check_error_is_sound(&health->failure.error);
    if (before.has_failed) /* the first cause stays */
        CHECK(strcmp(before.failure.error.message, health->failure.error.message) == 0);
    if (message.group_id != group->id)
        CHECK(health->has_failed == before.has_failed && health->dead_rank == before.dead_rank);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    script input = {data, size};
    pyc_group *group = offline_group_create(0, RANKS, NULL);
    for (uint8_t calls = take_byte(&input) % (2 * PYC_EXCERPT_CALLS); calls; calls--)
        record_call(group, calls);
    for (int messages = 0; input.left && messages < MOST_MESSAGES; messages++) {
        hear(group, &input);
        uint8_t choice = take_byte(&input);
        if (choice % 4)
            continue;
        pyc_signature call = record_call(group, choice / 4);
        if (pyc_watch_admit(group, &call, choice & 4) != PYC_OK)
            check_error_is_sound(pyc_last_error());
        pyc_error timeout = pyc_describe_wait(group, &call, "timed out", PYC_SECOND, 1, 1);
        check_error_is_sound(&timeout);
    }
    if (pyc_group_close(group) != PYC_OK)
        check_error_is_sound(pyc_last_error());
    offline_group_free(group);
    return 0;
}
