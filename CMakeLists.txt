# libpyc10d and the C tests. setup.py builds the Python extension from the same list of sources.
cmake_minimum_required(VERSION 3.21)

file(READ pyc10d/_version.py version)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(pyc10d VERSION ${version} DESCRIPTION "Fast collective communication for CPUs" LANGUAGES C)

find_package(Threads REQUIRED)

if(PROJECT_IS_TOP_LEVEL)
    option(BUILD_TESTING "Build the C tests and the example" ON)
else()
    option(PYC10D_ALWAYS_OPTIMIZE "Optimise libpyc10d whatever the project's build type" ON)
endif()
option(PYC10D_WERROR "Treat warnings as errors" OFF)
set(PYC10D_SANITIZE "" CACHE STRING "A list for -fsanitize=, such as address,undefined or thread")
set(PYC10D_FUZZ_SECONDS 0 CACHE STRING "How long libFuzzer runs each fuzz target; needs Clang")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_definitions(_GNU_SOURCE)
# These come after the flags of a project that includes this one. The core uses GNU extensions, and
# fast math or contraction would let the bits of a result depend on the instruction set.
add_compile_options(-Wall -Wextra -Wno-pedantic -fno-fast-math -ffp-contract=off)
if(PYC10D_ALWAYS_OPTIMIZE)
    add_compile_options(-O3)
endif()
if(PYC10D_WERROR)
    add_compile_options(-Werror)
endif()

if(PYC10D_SANITIZE)
    # Instrumented kernels are slow to optimise further, and to describe in full for a debugger.
    add_compile_options(-fsanitize=${PYC10D_SANITIZE} -fno-sanitize-recover=all -O1 -g1
                        -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${PYC10D_SANITIZE})
    if(PYC10D_SANITIZE MATCHES "thread" AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
        # GCC warns that the sanitizer ignores fences. Ours order wake-ups, and never data.
        add_compile_options(-Wno-tsan)
    endif()
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/sources.txt)
file(STRINGS csrc/sources.txt core_sources REGEX "^[^#]")
list(TRANSFORM core_sources PREPEND csrc/)

# Tests of the internals link these objects, since the library hides their symbols.
add_library(pyc10d_core OBJECT ${core_sources})
set_target_properties(pyc10d_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_options(pyc10d_core PRIVATE -fno-semantic-interposition)
target_include_directories(pyc10d_core PUBLIC csrc)
target_link_libraries(pyc10d_core PUBLIC Threads::Threads m)

if(PYC10D_FUZZ_SECONDS)
    # Tracing the comparisons of its sweeps through empty tables would take most of the time.
    set_source_files_properties(csrc/p2p/matching.c PROPERTIES COMPILE_OPTIONS
                                -fno-sanitize-coverage=trace-cmp)
endif()

add_library(pyc10d SHARED)
add_library(pyc10d::pyc10d ALIAS pyc10d)
set_target_properties(pyc10d PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                                        PUBLIC_HEADER "${PROJECT_SOURCE_DIR}/csrc/include/pyc10d.h")
target_include_directories(pyc10d INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>")
target_link_libraries(pyc10d PRIVATE pyc10d_core)
include(cmake/install.cmake)

if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
    add_executable(example_all_reduce examples/c/all_reduce.c)
    target_link_libraries(example_all_reduce PRIVATE pyc10d)
    enable_testing()
    add_subdirectory(tests/c)
endif()
