# Each source here is compiled once per instruction set, into a namespace of that name.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(variants Baseline Avx2 Avx512)
  set(Avx2_flags -mavx2 -mfma -mf16c)
  set(Avx512_flags ${Avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
else()
  set(variants Baseline)
endif()

file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/*.cpp")
foreach(variant IN LISTS variants)
  add_library(graphkiln_${variant} OBJECT ${simd_sources})
  target_compile_definitions(graphkiln_${variant} PRIVATE GRAPHKILN_ISA=${variant})
  target_compile_options(graphkiln_${variant} PRIVATE
    ${${variant}_flags} -O2 -ffp-contract=fast -fno-math-errno)
  target_link_libraries(graphkiln_${variant} PRIVATE graphkiln_flags)
  # Objects, because micro-kernels register themselves.
  target_sources(graphkiln_core INTERFACE $<TARGET_OBJECTS:graphkiln_${variant}>)
endforeach()
