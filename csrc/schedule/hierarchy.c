#include "schedule/hierarchy.h"

/* ---- Hosts ---- */

static int32_t host_of(const pyc_topology *topology, int32_t rank) {
    return (pyc_topology_has_segments(topology) ? topology->host_of : topology->position)[rank];
}

/* Where a host's ranks start in the topology's order. */
static int32_t first_position(const pyc_topology *topology, int32_t host) {
    return pyc_topology_has_segments(topology) ? topology->host_start[host] : host;
}

int32_t pyc_lane_peer(const pyc_plan *plan, int32_t distance) {
    const pyc_striping *cut = &plan->striping;
    int32_t host = pyc_ring_step(cut->host, distance, cut->host_count);
    return plan->topology->order[first_position(plan->topology, host) + cut->local_rank];
}

int32_t pyc_host_place(const pyc_plan *plan) {
    const pyc_striping *cut = &plan->striping;
    return pyc_ring_step(cut->host, -host_of(plan->topology, plan->root), cut->host_count);
}

/* ---- Stripes and lanes ---- */

void pyc_pipeline_prepare(pyc_plan *plan, pyc_pipeline pipeline) {
    /* With more blocks than this the least lane grows, or their chunks would be too short to copy.
     */
    enum { MOST_BLOCKS_OF_A_LEAST_LANE = 1024 };
    enum { STRIPES_A_HOP = 4 };
    const pyc_topology *topology = plan->topology;
    bool has_segments = pyc_topology_has_segments(topology);
    int32_t host = host_of(topology, plan->rank), first = first_position(topology, host);
    int32_t host_count = has_segments ? topology->host_count : plan->size;
    uint64_t blocks = pipeline.has_blocks ? (uint64_t)plan->size : 1,
             total = blocks * plan->largest_count;

    uint64_t least =
        PYC_MAX(plan->least_lane_count,
                blocks * pyc_divide_up(plan->least_lane_count, MOST_BLOCKS_OF_A_LEAST_LANE));
    uint64_t most = plan->stripe_count;
    if (pipeline.follows_chain)
        most = PYC_MIN(most, PYC_MAX(least, total / STRIPES_A_HOP / (uint64_t)(host_count - 1)));
    uint64_t lanes = PYC_MIN(PYC_MAX(PYC_MIN(total, most) / least, 1), plan->most_lanes);
    uint64_t longest_chunk = PYC_MIN(plan->lane_count, most / lanes) / blocks;
    uint64_t stripes = pyc_chunk_total(plan->largest_count, lanes * longest_chunk);
    plan->striping =
        (pyc_striping){.host = host,
                       .host_count = host_count,
                       .local_rank = topology->position[plan->rank] - first,
                       .local_size = first_position(topology, host + 1) - first,
                       .lanes = (int32_t)lanes,
                       .blocks = (int32_t)blocks,
                       .chunk_count = pyc_divide_up(plan->largest_count, lanes * stripes),
                       .stripes = stripes,
                       .buffers = pipeline.buffers};
    plan->phase_count = stripes + pipeline.stages - 1;
}

static bool has_stripe(const pyc_plan *plan, uint64_t delay) {
    return plan->phase >= delay && plan->phase - delay < plan->striping.stripes;
}

static pyc_lane lane_of(const pyc_plan *plan, uint64_t delay, int32_t number) {
    const pyc_striping *cut = &plan->striping;
    uint64_t stripe = plan->phase - delay;
    pyc_range chunk = pyc_chunk(pyc_data_range(0, plan->largest_count), cut->chunk_count,
                                stripe * (uint64_t)cut->lanes + (uint64_t)number);
    return (pyc_lane){number, stripe, chunk, chunk.count * (uint64_t)cut->blocks};
}

bool pyc_own_lane(const pyc_plan *plan, uint64_t delay, pyc_lane *lane) {
    if (!has_stripe(plan, delay) || plan->striping.local_rank >= plan->striping.lanes)
        return false;
    *lane = lane_of(plan, delay, plan->striping.local_rank);
    return true;
}

pyc_range pyc_lane_range(const pyc_plan *plan, const pyc_lane *lane, pyc_space space) {
    const pyc_striping *cut = &plan->striping;
    bool is_staged = space == PYC_SPACE_STAGED;
    uint64_t buffer = lane->stripe % (is_staged ? PYC_STAGED_STRIPES : cut->buffers);
    uint64_t place = buffer * (uint64_t)cut->lanes + (uint64_t)lane->number;
    return (pyc_range){.space = space,
                       .block = is_staged ? cut->local_rank : 0,
                       .offset = place * cut->chunk_count * (uint64_t)cut->blocks,
                       .count = lane->count};
}

/* Where a host's part starts, before the rotation. Hosts may be counted on into a second lap. */
static uint64_t part_start(const pyc_plan *plan, const pyc_lane *lane, int32_t host) {
    const pyc_striping *cut = &plan->striping;
    if (host >= cut->host_count)
        return lane->count + part_start(plan, lane, host - cut->host_count);
    if (cut->blocks > 1)
        return (uint64_t)first_position(plan->topology, host) * lane->chunk.count;
    return pyc_slice(pyc_data_range(0, lane->count), cut->host_count, host).offset;
}

/* The parts of `hosts` hosts in a rotated lane, from the one at `distance` from this. */
static pyc_range parts_of(const pyc_plan *plan, const pyc_lane *lane, pyc_space space,
                          int32_t distance, int32_t hosts) {
    int32_t own = plan->striping.host;
    pyc_range range = pyc_lane_range(plan, lane, space);
    uint64_t start = part_start(plan, lane, own + distance);
    range.offset += start - part_start(plan, lane, own);
    range.count = part_start(plan, lane, own + distance + hosts) - start;
    return range;
}

/* ---- On the segment ---- */

/* A run of elements that lie side by side both in a rank's array and in a lane. */
typedef struct {
    pyc_lane lane;
    int32_t number;
    pyc_range array;
    uint64_t offset;        /* in the lane */
    uint64_t padding_count; /* after it in the lane, where its block is a shorter one */
} lane_run;

static int32_t runs_of_a_lane(const pyc_step_search *search) {
    int32_t blocks = search->plan->striping.blocks;
    return blocks > 1 ? blocks : 1 + search->is_rotated;
}

static lane_run run_of(const pyc_step_search *search, pyc_lane lane, int32_t number) {
    const pyc_plan *plan = search->plan;
    const pyc_striping *cut = &plan->striping;
    lane_run run = {.lane = lane, .number = number, .array = lane.chunk};
    if (cut->blocks > 1) {
        int32_t first = first_position(plan->topology, cut->host);
        run.array.block = plan->topology->order[pyc_ring_step(first, number, plan->size)];
        run.offset = (uint64_t)number * lane.chunk.count;
        pyc_space side = plan->input_parts ? PYC_SPACE_INPUT : PYC_SPACE_DATA;
        uint64_t length = pyc_block_of(plan, side, run.array.block).count;
        run.array.offset = PYC_MIN(lane.chunk.offset, length);
        run.array.count = PYC_MIN(lane.chunk.count, length - run.array.offset);
        run.padding_count = lane.chunk.count - run.array.count;
    } else if (search->is_rotated && number == 0) {
        uint64_t start = part_start(plan, &lane, cut->host);
        run.array.offset += start;
        run.array.count -= start;
    } else if (search->is_rotated) {
        run.array.count = part_start(plan, &lane, cut->host);
        run.offset = lane.count - run.array.count;
    }
    return run;
}

/* For a stage with that many steps for each lane. If the step is its own, `index` becomes the
 * number within the lane. */
static bool find_lane(pyc_step_search *search, uint64_t delay, int32_t steps, pyc_lane *lane) {
    const pyc_plan *plan = search->plan;
    uint64_t total = has_stripe(plan, delay) ? (uint64_t)steps * (uint64_t)plan->striping.lanes : 0;
    if (search->index >= total) {
        search->index -= total;
        return false;
    }
    *lane = lane_of(plan, delay, (int32_t)(search->index / (uint64_t)steps));
    search->index %= (uint64_t)steps;
    return true;
}

static pyc_range place_of(const pyc_plan *plan, const lane_run *run, pyc_space space) {
    pyc_range range = pyc_lane_range(plan, &run->lane, space);
    range.offset += run->offset;
    range.count = run->array.count;
    return range;
}

static lane_run cut_run(lane_run run, uint64_t start, uint64_t end) {
    run.offset += start;
    run.array.offset += start;
    run.array.count = end - start;
    return run;
}

/* Blocks are dealt out whole. */
static bool is_dealt_here(const pyc_striping *cut, const lane_run *run) {
    return run->number % cut->local_size == cut->local_rank;
}

/* What this rank reduces of a run, and so need not stage. */
static pyc_range share_of(const pyc_striping *cut, const lane_run *run) {
    pyc_range whole = pyc_data_range(0, run->array.count);
    if (cut->blocks == 1)
        return pyc_slice(whole, cut->local_size, cut->local_rank);
    return is_dealt_here(cut, run) ? whole : pyc_data_range(0, 0);
}

bool pyc_reduce_on_host(pyc_step_search *search, pyc_space input, uint64_t delay) {
    const pyc_plan *plan = search->plan;
    int32_t runs = runs_of_a_lane(search);
    pyc_lane lane;
    bool reduces = find_lane(search, delay + 1, runs, &lane);
    if (!reduces && !find_lane(search, delay, plan->striping.local_size > 1 ? 2 * runs : 0, &lane))
        return false;

    lane_run run = run_of(search, lane, (int32_t)(reduces ? search->index : search->index / 2));
    run.array.space = input;
    pyc_range share = share_of(&plan->striping, &run);
    uint64_t share_end = share.offset + share.count;
    if (reduces) {
        run = cut_run(run, share.offset, share_end);
        *search->step = (pyc_local_step){
            .kind = PYC_STEP_REDUCE,
            .target = place_of(plan, &run, PYC_SPACE_SUMS),
            .source = run.array,
            .staged_offset = place_of(plan, &run, PYC_SPACE_STAGED).offset,
            .padding_count = is_dealt_here(&plan->striping, &run) ? run.padding_count : 0};
    } else {
        run = search->index % 2 ? cut_run(run, share_end, run.array.count)
                                : cut_run(run, 0, share.offset);
        *search->step =
            (pyc_local_step){.target = place_of(plan, &run, PYC_SPACE_STAGED), .source = run.array};
    }
    return true;
}

typedef enum { ALL_RUNS, OWN_BLOCK } copied_runs;
typedef enum { INTO_LANE, OUT_OF_LANE } copy_direction;

static bool copy_runs(pyc_step_search *search, uint64_t delay, copied_runs which,
                      copy_direction direction) {
    const pyc_plan *plan = search->plan;
    bool is_own_block = which == OWN_BLOCK;
    pyc_lane lane;
    if (!find_lane(search, delay, is_own_block ? 1 : runs_of_a_lane(search), &lane))
        return false;
    lane_run run =
        run_of(search, lane, is_own_block ? plan->striping.local_rank : (int32_t)search->index);
    pyc_range array = run.array, place = place_of(plan, &run, PYC_SPACE_RESULTS);
    if (is_own_block)
        array =
            (direction == INTO_LANE ? pyc_input_range : pyc_data_range)(array.offset, array.count);
    *search->step =
        direction == INTO_LANE
            ? (pyc_local_step){.target = place, .source = array, .padding_count = run.padding_count}
            : (pyc_local_step){.target = array, .source = place};
    return true;
}

bool pyc_copy_lanes_out(pyc_step_search *search, uint64_t delay) {
    return copy_runs(search, delay, ALL_RUNS, OUT_OF_LANE);
}

bool pyc_copy_own_block_out(pyc_step_search *search, uint64_t delay) {
    return copy_runs(search, delay, OWN_BLOCK, OUT_OF_LANE);
}

bool pyc_copy_lanes_in(pyc_step_search *search, uint64_t delay) {
    return copy_runs(search, delay, ALL_RUNS, INTO_LANE);
}

bool pyc_copy_own_block_in(pyc_step_search *search, uint64_t delay) {
    return copy_runs(search, delay, OWN_BLOCK, INTO_LANE);
}

/* ---- Between hosts ---- */

void pyc_receive_sums(int32_t peer, pyc_range sums, pyc_range target, pyc_round *round) {
    round->receive = (pyc_transfer){peer, pyc_scratch_range(0, sums.count)};
    round->reduce = (pyc_reduce_step){.target = target,
                                      .own = sums,
                                      .received_count = 1,
                                      .stage.is_final = target.space == PYC_SPACE_RESULTS};
}

void pyc_halving_round(const pyc_plan *plan, const pyc_lane *lane, int32_t index,
                       pyc_round *round) {
    int32_t host_count = plan->striping.host_count;
    int32_t kept = 1 << (pyc_log2_up(host_count) - 1 - index);
    int32_t hosts = PYC_MIN(kept, host_count - kept);
    round->send = (pyc_transfer){pyc_lane_peer(plan, kept),
                                 parts_of(plan, lane, PYC_SPACE_SUMS, kept, hosts)};
    pyc_receive_sums(pyc_lane_peer(plan, -kept), parts_of(plan, lane, PYC_SPACE_SUMS, 0, hosts),
                     parts_of(plan, lane, kept == 1 ? PYC_SPACE_RESULTS : PYC_SPACE_SUMS, 0, hosts),
                     round);
}

void pyc_doubling_round(const pyc_plan *plan, const pyc_lane *lane, int32_t index,
                        pyc_round *round) {
    int32_t held = 1 << index, hosts = PYC_MIN(held, plan->striping.host_count - held);
    round->send = (pyc_transfer){pyc_lane_peer(plan, -held),
                                 parts_of(plan, lane, PYC_SPACE_RESULTS, 0, hosts)};
    round->receive = (pyc_transfer){pyc_lane_peer(plan, held),
                                    parts_of(plan, lane, PYC_SPACE_RESULTS, held, hosts)};
}

/* ---- Costs ---- */

pyc_cost pyc_pipeline_cost(const pyc_plan *plan, uint64_t rounds, uint64_t count) {
    if (!pyc_topology_has_segments(plan->topology))
        return pyc_cost_of_exchange(plan, rounds, count);
    return (pyc_cost){.far_rounds = rounds,
                      .far_count = count,
                      .barriers = plan->topology->fullest > 1 ? plan->phase_count - 1 : 0};
}

pyc_cost pyc_halving_cost(const pyc_plan *plan, bool moves_sums) {
    const pyc_striping *cut = &plan->striping;
    uint64_t total = plan->largest_count * (uint64_t)cut->blocks;
    /* The emptiest host keeps the fewest blocks, so its link has the most to do. */
    bool keeps_blocks = cut->blocks > 1 && pyc_topology_has_segments(plan->topology);
    uint64_t count = total - (keeps_blocks ? plan->largest_count * (uint64_t)plan->topology->lanes
                                           : total / (uint64_t)cut->host_count);
    uint64_t rounds = cut->stripes * (uint64_t)pyc_log2_up(cut->host_count);
    pyc_cost cost =
        pyc_pipeline_cost(plan, rounds, moves_sums ? pyc_sums_count(plan, count) : count);
    cost.copied_count = total + (moves_sums ? count / (uint64_t)cut->lanes : 0);
    return cost;
}
