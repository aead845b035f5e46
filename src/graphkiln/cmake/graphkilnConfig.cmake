# The target graphkiln::operator, and a function that builds a library of custom operators:
#
#   graphkiln_add_operators(NAME SCHEMAS file SOURCES file...)
#
# The sources include "NAME.h", which is generated from the schemas. Nothing of Graphkiln is linked.

include(CMakeFindDependencyMacro)
find_dependency(Python 3.11 COMPONENTS Interpreter)

if(NOT TARGET graphkiln::operator)
  add_library(graphkiln::operator INTERFACE IMPORTED)
  target_include_directories(graphkiln::operator INTERFACE "${CMAKE_CURRENT_LIST_DIR}/../include")
  target_compile_features(graphkiln::operator INTERFACE cxx_std_20)
endif()

function(graphkiln_add_operators name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" SCHEMAS SOURCES)
  if(NOT arg_SCHEMAS OR NOT arg_SOURCES OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Usage: graphkiln_add_operators(NAME SCHEMAS file SOURCES file...)")
  endif()
  get_filename_component(schemas "${arg_SCHEMAS}" ABSOLUTE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}_glue")
  file(MAKE_DIRECTORY "${folder}")
  add_custom_command(
    OUTPUT "${folder}/${name}.h"
    COMMAND Python::Interpreter -m graphkiln.custom --glue "${schemas}" "${folder}/${name}.h"
    DEPENDS "${schemas}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../custom/glue.py"
    VERBATIM)
  add_library(${name} MODULE ${arg_SOURCES} "${folder}/${name}.h")
  target_include_directories(${name} PRIVATE "${folder}")
  target_link_libraries(${name} PRIVATE graphkiln::operator)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
endfunction()
