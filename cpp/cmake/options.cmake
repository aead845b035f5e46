# Resolves the options of src/graphkiln/toolchain/options.py and checks the ABI. Afterwards each
# option is a variable named as in the environment: INFINI, INFINIRT_ROOT, GRAPHKILN_TEST, ...

if(PYTHON AND NOT Python_EXECUTABLE)
  set(Python_EXECUTABLE "${PYTHON}")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

block()
  get_filename_component(root "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)

  # Every -D definition is passed on, so that a misspelt one is refused rather than ignored.
  get_cmake_property(cached CACHE_VARIABLES)
  foreach(name IN LISTS cached)
    get_property(help CACHE "${name}" PROPERTY HELPSTRING)
    get_property(type CACHE "${name}" PROPERTY TYPE)
    # CMake 4 puts its own help on names that it recognizes, such as <Package>_ROOT.
    if(type STREQUAL "UNINITIALIZED" OR help MATCHES "on the command line" OR name MATCHES "_ROOT$")
      string(REPLACE ";" "\\;" value "$CACHE{${name}}")
      list(APPEND definitions "${name}=${value}")
      list(APPEND names "${name}")
      set(read "${${name}}")  # Or CMake would warn that the project did not use it.
    endif()
  endforeach()

  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B "${root}/cpp/cmake/configure.py"
            --write "${PROJECT_BINARY_DIR}" -- ${definitions}
    RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE problems
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(failed)
    # A misspelt name would otherwise stay in the cache, and fail every later run in this folder.
    foreach(name IN LISTS names)
      if(problems MATCHES "^${name} .* is not an option")
        unset("${name}" CACHE)
      endif()
    endforeach()
    string(REPLACE "\n" "\n " problems " ${problems}")  # CMake does not rewrap indented lines.
    message(FATAL_ERROR "${problems}")
  endif()
  message(NOTICE "${report}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
               "${root}/src/graphkiln/toolchain/options.py" "${root}/third_party/manifest.toml")
endblock()

include("${PROJECT_BINARY_DIR}/resolved.cmake")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE "${GRAPHKILN_TYPE}")
endif()
install(FILES "${PROJECT_BINARY_DIR}/build.json" DESTINATION graphkiln)
