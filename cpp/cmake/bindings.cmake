# The target _core: the Python module around graphkiln_core.

file(GLOB binding_sources CONFIGURE_DEPENDS ${cpp}/python/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOSTRIP ${module_options} ${binding_sources})
target_link_libraries(_core PRIVATE graphkiln_core)
# Python.h must come before the standard headers.
target_precompile_headers(_core PRIVATE <nanobind/nanobind.h> ${common_headers})
