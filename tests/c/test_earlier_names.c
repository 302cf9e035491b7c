/* A program of one rank that is written with every earlier name of pyc10d.h. */
#include "job.h"

static void use_a_group(pyc_node *node) {
    pyc_group_options options = {.id = 1,
                                 .members = (int32_t[]){0},
                                 .size = 1,
                                 .timeout_ns = JOB_TIMEOUT_NS,
                                 .crowded = true};
    pyc_group *group;
    CHECK(options.oversubscribed);
    CHECK_OK(pyc_group_create(node, &options, &group));
    pyc_board *board;
    CHECK_OK(pyc_board_create(&board));
    pyc_mail mail = {.is_send = true};
    pyc_work *work;
    CHECK_OK(pyc_group_start_transfer(group, &mail, &work));
    pyc_board_watch(board, work);
    mail.is_send = false;
    CHECK_OK(pyc_group_transfer(group, &mail, &(int32_t){0}));
    CHECK(pyc_board_take(board, JOB_TIMEOUT_NS) == work);
    pyc_work_free(work);
    pyc_board_free(board);
    pyc_group_free(group);
}

static void use_active_messages(pyc_node *node) {
    pyc_courier *courier;
    CHECK_OK(pyc_courier_create(node, true, &courier));
    pyc_courier_watch(courier, 0);
    pyc_parcel *taken, parcel = {.kind = PYC_PARCEL_FIRST_KIND | PYC_PARCEL_MARKED};
    for (pyc_tray tray = PYC_TRAY_REQUESTS; tray < PYC_TRAY_COUNT; tray++) {
        parcel.tray = tray;
        CHECK_OK(pyc_courier_send(courier, &parcel, 0, &(bool){0}));
        CHECK_OK(pyc_courier_take(courier, tray, 0, &taken));
        CHECK(taken->tray == tray && taken->queue == tray);
        CHECK(taken->kind != PYC_PARCEL_LOST && !(taken->kind & PYC_PARCEL_TOO_LARGE));
        pyc_parcel_free(taken);
    }
    parcel.tray = PYC_TRAY_REPLIES; /* it answers itself */
    CHECK_OK(pyc_courier_call(courier, &parcel, JOB_TIMEOUT_NS, &(bool){0}, &taken));
    pyc_parcel_free(taken);
    pyc_courier_hand_over(courier);
    pyc_courier_close(courier, 0);
    pyc_courier_free(courier);
}

int main(void) {
    pyc_node *node;
    CHECK_OK(pyc_node_create(&node));
    pyc_peer self = {.id = pyc_node_id(node)};
    CHECK(pyc_node_is_near(self.id));
    CHECK_OK(pyc_node_listen(node, "127.0.0.1", 0, 0, &self.port));
    CHECK_OK(pyc_node_start(node, &self, 1, 0, PYC_TRANSPORT_AUTO, (uint8_t[PYC_KEY_BYTES]){0}));
    use_a_group(node);
    use_active_messages(node);
    pyc_node_close(node);
    pyc_node_free(node);
    return 0;
}
