add_library(test_reference OBJECT reference.c)
target_include_directories(test_reference PUBLIC "${PROJECT_SOURCE_DIR}/csrc")
target_link_libraries(test_reference PUBLIC m)

add_library(test_job OBJECT job.c exercise.c)
target_link_libraries(test_job PUBLIC pyc10d Threads::Threads)

# For tests that run the core with no other process.
add_library(test_offline OBJECT offline_group.c exercise.c)
target_include_directories(test_offline PUBLIC . "${PROJECT_SOURCE_DIR}/csrc"
                                               "${PROJECT_SOURCE_DIR}/csrc/include")

add_library(test_checker_parts OBJECT checker/arrays.c checker/claims.c checker/layouts.c
                                      checker/progress.c checker/steps.c checker/timing.c)
target_include_directories(test_checker_parts PUBLIC "${PROJECT_SOURCE_DIR}/csrc")

# Builds test_<name>.c. It runs once for each of VARIANTS, which it gets as its argument.
function(pyc10d_test name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "SINGLE_THREADED" "" "LINK;VARIANTS")
    add_executable(test_${name} test_${name}.c)
    target_link_libraries(test_${name} PRIVATE ${arg_LINK})
    set(tests)
    if(NOT arg_VARIANTS)
        add_test(NAME ${name} COMMAND test_${name})
        list(APPEND tests ${name})
    endif()
    foreach(variant IN LISTS arg_VARIANTS)
        add_test(NAME ${name}.${variant} COMMAND test_${name} ${variant})
        list(APPEND tests ${name}.${variant})
    endforeach()
    if(arg_SINGLE_THREADED)
        set_tests_properties(${tests} PROPERTIES LABELS single_threaded)
    endif()
endfunction()

# The target's calls of each function, from other files, go to its own __wrap_<function>.
function(pyc10d_wrap target)
    list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
    target_link_options(${target} PRIVATE ${ARGN})
endfunction()

pyc10d_test(reduce_kernels SINGLE_THREADED LINK pyc10d_core test_reference)
pyc10d_test(half_conversion SINGLE_THREADED LINK pyc10d_core test_reference)
pyc10d_test(copy_kernel SINGLE_THREADED LINK pyc10d_core)
pyc10d_test(staging SINGLE_THREADED LINK pyc10d_core)
pyc10d_test(many_ranks SINGLE_THREADED LINK pyc10d_core)
pyc10d_test(single_copy SINGLE_THREADED LINK pyc10d_core)
pyc10d_test(match_table SINGLE_THREADED LINK pyc10d_core)
pyc10d_test(hmac SINGLE_THREADED LINK pyc10d_core)
pyc10d_test(wait SINGLE_THREADED LINK pyc10d_core)
pyc10d_wrap(test_wait sched_getaffinity sched_setaffinity)
pyc10d_test(handshake LINK pyc10d_core)
pyc10d_test(links LINK pyc10d_core VARIANTS shm tcp striped)

set(checked_sizes up_to_64 up_to_4096)
if(NOT PYC10D_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    # Some 100 million rounds, which take seconds natively but minutes otherwise.
    list(APPEND checked_sizes quadratic_4096)
endif()
pyc10d_test(schedules SINGLE_THREADED LINK pyc10d_core test_checker_parts VARIANTS ${checked_sizes})
if(quadratic_4096 IN_LIST checked_sizes)
    set_property(TEST schedules.quadratic_4096 APPEND PROPERTY LABELS deep)
endif()
set(chosen_sizes up_to_39)
if(quadratic_4096 IN_LIST checked_sizes)
    list(APPEND chosen_sizes up_to_4096)
endif()
pyc10d_test(choices SINGLE_THREADED LINK pyc10d_core test_checker_parts VARIANTS ${chosen_sizes})
if(up_to_4096 IN_LIST chosen_sizes)
    set_property(TEST choices.up_to_4096 APPEND PROPERTY LABELS deep)
endif()
pyc10d_test(checker SINGLE_THREADED LINK pyc10d_core test_checker_parts)
pyc10d_test(selection SINGLE_THREADED LINK pyc10d_core test_checker_parts)

# These link the shared library, so they also show that it exports what the header declares.
set(layouts shm tcp two_hosts)
pyc10d_test(group_sizes LINK test_job VARIANTS ${layouts})
pyc10d_test(group_reductions LINK test_job test_reference VARIANTS ${layouts})
pyc10d_test(group_barrier LINK test_job VARIANTS ${layouts})
pyc10d_test(group_mismatch LINK test_job VARIANTS ${layouts})
pyc10d_test(group_blocks LINK test_job VARIANTS ${layouts})
pyc10d_test(group_block_mismatch LINK test_job VARIANTS ${layouts})
pyc10d_test(group_background LINK test_job VARIANTS ${layouts})
pyc10d_test(group_transfers LINK test_job VARIANTS ${layouts})
pyc10d_test(group_task_farm LINK test_job VARIANTS ${layouts})
pyc10d_test(group_subgroups LINK test_job VARIANTS ${layouts})
pyc10d_test(group_shared_arrays LINK test_job VARIANTS ${layouts})
pyc10d_test(group_killed_rank LINK test_job VARIANTS ${layouts})
pyc10d_test(group_waits LINK test_job VARIANTS shm tcp)
pyc10d_test(group_float_mode LINK test_job test_reference VARIANTS ${layouts})
pyc10d_test(active_messages LINK test_job VARIANTS ${layouts})
pyc10d_test(earlier_names LINK test_job)

# It links the core's objects, so that it can make their calls fail.
pyc10d_test(group_shortages LINK pyc10d_core test_offline VARIANTS shm tcp)
target_sources(test_group_shortages PRIVATE job.c)
pyc10d_wrap(test_group_shortages malloc calloc realloc mmap pthread_create sendmsg recvmsg
            pyc_control_send)

add_subdirectory(fuzz)
add_subdirectory(simulator)

get_directory_property(all_tests TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT 300)
if(PYC10D_SANITIZE MATCHES "thread")
    # Otherwise a rank that is killed later would take its report's exit status with it.
    set_tests_properties(${all_tests} PROPERTIES
                         ENVIRONMENT_MODIFICATION "TSAN_OPTIONS=string_append: halt_on_error=1")
endif()
foreach(test IN LISTS all_tests)
    get_property(labels TEST ${test} PROPERTY LABELS)
    if("deep" IN_LIST labels) # minutes of computing, even on an idle machine
        set_tests_properties(${test} PROPERTIES TIMEOUT 1800)
    endif()
endforeach()
