/* Every call on arrays that a binding offers, under torch.distributed's names, or else MPI's. */
#include "base/numbers.h"
#include "include/pyc10d_binding.h"

#define ARRAY(parameter) {parameter, PYC_LAYOUT_ARRAY}
#define LIST(parameter) {parameter, PYC_LAYOUT_LIST}
#define STACKED(parameter) {parameter, PYC_LAYOUT_STACKED}
#define SPLIT(parameter) {parameter, PYC_LAYOUT_SPLIT}
#define COALESCED(parameter) {parameter, PYC_LAYOUT_COALESCED}
#define CALL(call, COLLECTIVE, ...)                                                                \
    {.name = call, .collective = PYC_COLLECTIVE_##COLLECTIVE, __VA_ARGS__}
#define TRANSFER(call, ...) CALL(call, COUNT, __VA_ARGS__)

static const pyc_call_spec CALLS[] = {
    CALL("all_reduce", ALL_REDUCE, .output = ARRAY("tensor")),
    CALL("all_reduce_coalesced", ALL_REDUCE, .output = COALESCED("tensors")),
    CALL("reduce", REDUCE, .output = ARRAY("tensor"), .writers = PYC_WRITTEN_AT_ROOT,
         .peer = "dst"),
    CALL("reduce_scatter", REDUCE_SCATTER, .output = ARRAY("output"), .input = LIST("input_list")),
    CALL("reduce_scatter_tensor", REDUCE_SCATTER, .output = ARRAY("output"),
         .input = STACKED("input")),
    CALL("scan", SCAN, .output = ARRAY("output"), .input = ARRAY("input")),
    CALL("exscan", EXSCAN, .output = ARRAY("output"), .input = ARRAY("input")),
    CALL("broadcast", BROADCAST, .output = ARRAY("tensor"), .writers = PYC_WRITTEN_OFF_ROOT,
         .peer = "src"),
    CALL("all_gather", ALL_GATHER, .output = LIST("tensor_list"), .input = ARRAY("tensor")),
    CALL("all_gather_into_tensor", ALL_GATHER, .output = STACKED("output_tensor"),
         .input = ARRAY("input_tensor")),
    CALL("gather", GATHER, .output = LIST("gather_list"), .input = ARRAY("tensor"), .peer = "dst",
         .peer_defaults_to_zero = true),
    CALL("scatter", SCATTER, .output = ARRAY("tensor"), .input = LIST("scatter_list"),
         .peer = "src", .peer_defaults_to_zero = true),
    CALL("all_to_all", ALL_TO_ALL, .output = LIST("output_tensor_list"),
         .input = LIST("input_tensor_list")),
    CALL("all_to_all_single", ALL_TO_ALL, .output = SPLIT("output"), .input = SPLIT("input")),
    CALL("barrier", BARRIER, .output = {0}),
    TRANSFER("send", .input = ARRAY("tensor"), .peer = "dst"),
    TRANSFER("recv", .output = ARRAY("tensor"), .peer = "src"),
    TRANSFER("isend", .input = ARRAY("tensor"), .peer = "dst", .is_background = true),
    TRANSFER("irecv", .output = ARRAY("tensor"), .peer = "src", .is_background = true),
    TRANSFER("sendrecv", .output = ARRAY("recv_tensor"), .input = ARRAY("send_tensor"),
             .peer = "dst", .source = "src"),
    TRANSFER("recv_into", .output = ARRAY("tensor"), .peer = "src", .flags = PYC_RECEIVE_SHORTER),
    TRANSFER("irecv_into", .output = ARRAY("tensor"), .peer = "src", .flags = PYC_RECEIVE_SHORTER,
             .is_background = true),
    TRANSFER("recv_bytes", .peer = "src", .flags = PYC_RECEIVE_ALLOCATE),
    TRANSFER("irecv_bytes", .peer = "src", .flags = PYC_RECEIVE_ALLOCATE, .is_background = true),
    TRANSFER("probe", .peer = "src", .flags = PYC_RECEIVE_PROBE),
    TRANSFER("iprobe", .peer = "src", .flags = PYC_RECEIVE_PROBE | PYC_RECEIVE_IF_READY),
};

const pyc_call_spec *pyc_call_spec_at(int32_t index) {
    return (size_t)index < PYC_LENGTH(CALLS) ? &CALLS[index] : NULL;
}

bool pyc_call_spec_writes(const pyc_call_spec *spec, bool is_root) {
    return spec->writers != (is_root ? PYC_WRITTEN_OFF_ROOT : PYC_WRITTEN_AT_ROOT);
}
