# The module and the C++ tests under Clang's sanitizers. instrumented.py builds this.
cmake_minimum_required(VERSION 3.25)
project(graphkiln_instrumented LANGUAGES CXX)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-fsanitize=${SANITIZERS} -fno-sanitize=vptr,function -gline-tables-only)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${SANITIZERS} -fno-sanitize=vptr,function LINKER:--build-id)

include(../../cpp/cmake/core.cmake)
# Optimizing doubles the build time, and pays only for the fuzzers.
if(SANITIZERS MATCHES "address")
  target_compile_options(graphkiln_core PRIVATE -O1 -fsanitize-coverage=inline-8bit-counters,pc-table)
else()
  target_compile_options(graphkiln_flags INTERFACE -O0)
  # Unoptimized, it meets the fault of Clang 19 that ops/math/unary.cpp describes.
  set_source_files_properties(${cpp}/ops/math/reductions.cpp PROPERTIES
    COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
set(module_options NOMINSIZE)
include(${cpp}/cmake/bindings.cmake)

enable_testing()
add_subdirectory(../cpp tests)
