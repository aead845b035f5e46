# A model runner for AArch64, which `nox -s test-neon` builds with a cross-compiler.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
project(graphkiln_neon LANGUAGES CXX)

# Only the vector routines are optimized, by their own flags. The rest builds faster without.
include(../../cpp/cmake/core.cmake)
target_compile_options(graphkiln_flags INTERFACE -Wno-psabi)

add_executable(runner runner.cpp)
target_link_libraries(runner PRIVATE graphkiln_core -static)
