# GoogleTest as installed, or from the sources that `nox -s test-cpp` unpacks into build/.
find_package(GTest CONFIG QUIET)
if(NOT GTest_FOUND)
  find_path(GOOGLETEST_SOURCE_DIR googletest/src/gtest-all.cc
    PATHS ${CMAKE_CURRENT_LIST_DIR}/../../build/googletest/usr/src/googletest /usr/src/googletest
    NO_CMAKE_FIND_ROOT_PATH)
  if(NOT GOOGLETEST_SOURCE_DIR)
    message(FATAL_ERROR "TEST=ON needs GoogleTest. Install it, or let `nox -s test-cpp` obtain it.")
  endif()
  set(INSTALL_GTEST OFF)
  add_subdirectory(${GOOGLETEST_SOURCE_DIR} googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -w)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(graphkiln_tests ${sources})
target_link_libraries(graphkiln_tests PRIVATE graphkiln_core GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(graphkiln_tests DISCOVERY_MODE PRE_TEST)
