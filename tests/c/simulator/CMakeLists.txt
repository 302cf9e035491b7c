add_executable(test_simulator test_simulator.c links.c rank.c scenario.c world.c)
target_link_libraries(test_simulator PRIVATE pyc10d_core test_offline)
pyc10d_wrap(test_simulator _Exit clock_gettime ppoll pyc_eventcount_wait_since
            pyc_plan_for pyc_task_step pyc_watchdog_check_collective pyc_worker_caller_policy)
add_test(NAME simulator COMMAND test_simulator)
add_test(NAME simulator.replays COMMAND test_simulator replays)
set_tests_properties(simulator simulator.replays PROPERTIES LABELS single_threaded TIMEOUT 300)
