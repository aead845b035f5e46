cmake_minimum_required(VERSION 3.25)
project(graphkiln LANGUAGES CXX)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

include(cpp/cmake/options.cmake)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let clones share results. Without the sloppiness, ccache passes over whatever
  # uses a precompiled header. Depend mode hashes the headers themselves: their preprocessed text
  # would not show a changed #define.
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_DEPEND=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_ctime,include_file_mtime
      sh "${PROJECT_SOURCE_DIR}/cpp/cmake/fresh_output.sh" "${CCACHE_PROGRAM}")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

include(cpp/cmake/core.cmake)

include(cpp/cmake/bindings.cmake)
install(TARGETS _core LIBRARY DESTINATION graphkiln)
include(cpp/cmake/module.cmake)

if(INFINI)
  add_subdirectory(cpp/backends/infini)
endif()

if(GRAPHKILN_TEST)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
