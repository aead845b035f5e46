# Finishes the module _core: its symbols, its type stubs and its stack traces.

# The plan in a .kiln file is keyed by this hash.
target_link_options(_core PRIVATE LINKER:--build-id=sha1)

if(GRAPHKILN_BACKTRACE)
  find_path(LIBDW_INCLUDE_DIR elfutils/libdwfl.h)
  find_library(LIBDW_LIBRARY dw)
  if(NOT LIBDW_INCLUDE_DIR OR NOT LIBDW_LIBRARY)
    message(FATAL_ERROR "BACKTRACE=ON needs libdw: install libdw-dev or elfutils-devel.")
  endif()
  target_compile_options(graphkiln_flags INTERFACE -g1)
  target_sources(_core PRIVATE cpp/debug/backtrace.cpp)
  target_include_directories(_core SYSTEM PRIVATE "${LIBDW_INCLUDE_DIR}")
  target_link_libraries(_core PRIVATE "${LIBDW_LIBRARY}")
elseif(SKBUILD_STATE STREQUAL "wheel")
  # Development builds keep their symbols, for profilers.
  target_link_options(_core PRIVATE $<$<CONFIG:Release>:-s>)
endif()

# Writing stubs imports the module, which another machine's build cannot do.
if(SKBUILD AND NOT CMAKE_CROSSCOMPILING)
  nanobind_add_stub(stubs MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core>
                    DEPENDS _core)
  install(FILES "${PROJECT_BINARY_DIR}/_core.pyi" DESTINATION graphkiln)
endif()
