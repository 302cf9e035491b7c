# Builds the example against an installed libpyc10d; see docs/c-library.md.
cmake_minimum_required(VERSION 3.21)
project(all_reduce LANGUAGES C)

find_package(pyc10d 0.2 REQUIRED)

add_executable(all_reduce all_reduce.c)
target_link_libraries(all_reduce PRIVATE pyc10d::pyc10d)
