/* A rank hears damaged control messages, and then words its errors from what they left behind. */
#include "fault/describe.h"
#include "fault/membership.h"
#include "fault/watchdog.h"
#include "fuzz.h"

enum { RANKS = 4, MOST_MESSAGES = 16 };

static pyc_signature record_call(pyc_group *group, uint8_t choice) {
    pyc_signature call = {.collective = choice % PYC_COLLECTIVE_COUNT, .count = choice};
    pyc_recorder_add(&group->membership.recorder, &call);
    return call;
}

static pyc_control_message forge_message(const pyc_membership *membership, script *input) {
    pyc_control_message message = {.scope = OFFLINE_GROUP_ID};
    message.kind =
        PYC_CONTROL_NOTICE + take_byte(input) % (PYC_CONTROL_KIND_COUNT - PYC_CONTROL_NOTICE);
    message.topic = take_byte(input) % PYC_TOPIC_COUNT;
    pyc_news news = {0};
    if (message.topic == PYC_TOPIC_FAILURE || message.topic == PYC_TOPIC_CAUSE)
        news.failure.error = (pyc_error){.status = PYC_ERROR_TIMEOUT, .message = "too late"};
    else if (message.topic == PYC_TOPIC_DEATH)
        news.dead_peer = take_byte(input) % RANKS;
    else if (message.topic == PYC_TOPIC_REPORTS)
        news.reports = (pyc_reports){1, {{.rank = take_byte(input) % RANKS, .roll_call = 1}}};
    else
        pyc_recorder_excerpt(&membership->recorder, &news.excerpt);
    if (take_byte(input) == UINT8_MAX)
        memset(news.failure.error.message, 'x', sizeof news.failure.error.message);
    memcpy(message.body, &news, sizeof news);
    /* Most of the fields that are acted on come first. */
    damage(input, &message, 128);
    damage(input, &message, sizeof message);
    return message;
}

static void hear(const pyc_membership *membership, script *input) {
    int32_t peer = 1 + take_byte(input) % (RANKS - 1);
    pyc_control_message message = forge_message(membership, input), answer;
    pyc_membership before = *membership;
    pyc_membership_lock(membership);
    pyc_context_report_message(membership->team->context, peer, &message, &answer);
    pyc_membership_unlock(membership);

    CHECK(membership->dead_rank >= PYC_NOBODY && membership->dead_rank < RANKS);
    if (membership->has_failed)
        check_error_is_sound(&membership->failure.error);
    if (before.has_failed) /* the first cause stays */
        CHECK(strcmp(before.failure.error.message, membership->failure.error.message) == 0);
    if (message.scope != OFFLINE_GROUP_ID)
        CHECK(membership->has_failed == before.has_failed &&
              membership->dead_rank == before.dead_rank);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    script input = {data, size};
    pyc_group *group = offline_group_create(0, RANKS, NULL);
    for (uint8_t calls = take_byte(&input) % (2 * PYC_EXCERPT_CALLS); calls; calls--)
        record_call(group, calls);
    for (int messages = 0; input.left && messages < MOST_MESSAGES; messages++) {
        hear(&group->membership, &input);
        uint8_t choice = take_byte(&input);
        if (choice % 4)
            continue;
        pyc_signature call = record_call(group, choice / 4);
        if (pyc_watchdog_admit(&group->membership, &call, choice & 4) != PYC_OK)
            check_error_is_sound(pyc_last_error());
        pyc_error timeout = pyc_describe_stall(
            (pyc_stall){&group->membership, NULL, &call, 1, PYC_SECOND, {.asked_ns = 1}, {0}},
            "timed out");
        check_error_is_sound(&timeout);
    }
    if (pyc_group_close(group) != PYC_OK)
        check_error_is_sound(pyc_last_error());
    offline_group_free(group);
    return 0;
}
