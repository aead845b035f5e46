# The target graphkiln_core: everything but the bindings. It needs no Python.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(Threads REQUIRED)
get_filename_component(cpp "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

add_library(graphkiln_flags INTERFACE)
target_include_directories(graphkiln_flags INTERFACE ${cpp})
target_compile_options(graphkiln_flags INTERFACE -Wall -Wextra -Wno-missing-field-initializers)

# An object library, because operators, rules and kernels register themselves and nothing refers to
# them. It is apart from the module, which nanobind compiles for size.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  ${cpp}/base/*.cpp ${cpp}/graph/*.cpp ${cpp}/ops/*.cpp ${cpp}/onnx/*.cpp ${cpp}/optimizer/*.cpp
  ${cpp}/runtime/*.cpp ${cpp}/backends/cpu/*.cpp ${cpp}/backends/device/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/backends/cpu/microkernels/")
add_library(graphkiln_core OBJECT ${core_sources})
target_link_libraries(graphkiln_core PUBLIC graphkiln_flags Threads::Threads ${CMAKE_DL_LIBS})
# Parsing these again for each source would take a third of the build.
set(common_headers <array> <bit> <cmath> <functional> <map> <mutex> <numeric> <ranges> <set>
  <unordered_map> <graph/graph.h>)
target_precompile_headers(graphkiln_core PRIVATE ${common_headers})
include(${cpp}/backends/cpu/microkernels/variants.cmake)
