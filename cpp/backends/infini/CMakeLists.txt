# The Infini plugin. Reads INFINIRT_ROOT, INFINIOPS_ROOT and INFINIOPS_CXX11_ABI.

# The operators that the device backend can use. Each has a trial in graphkiln/devices/trials.py.
set(used_operators
    Abs Acos Acosh Add Addcmul Addmm Amax Amin Argmax Argmin Asin Asinh Atan Atanh BitwiseAnd
    BitwiseOr BitwiseXor Cast Ceil Clamp Convolution Copy Cos Cosh CudnnConvolution Cumsum Div Eq
    Erf Erfc Exp Expm1 Floor Fmod Gelu Gemm Hardswish IndexSelect InternalConvDepthwise2d Le
    LeakyRelu Linear Log Log1p LogSoftmax Lt Matmul MaxPool2dWithIndices Maximum Mean Minimum Mul
    NativeBatchNorm Neg Pow Reciprocal Relu Remainder RmsNorm RotaryEmbedding Round Rsqrt
    ScaledDotProductAttention Sigmoid Sign Silu SiluAndMul Sin Sinh Softmax Sort Sqrt Sub Sum Tan
    Tanh ThnnConv2d Tril Triu Where)

# Nothing here is cached, so that a changed prefix takes effect in an old build folder.
if(POLICY CMP0144)
  cmake_policy(SET CMP0144 NEW)
endif()
unset(InfiniRT_DIR CACHE)
find_package(InfiniRT CONFIG REQUIRED NO_DEFAULT_PATH PATHS "${INFINIRT_ROOT}"
             "${INFINIRT_ROOT}/lib64/cmake")
find_library(infiniops_library infiniops REQUIRED NO_CACHE NO_DEFAULT_PATH
             PATHS "${INFINIOPS_ROOT}/lib" "${INFINIOPS_ROOT}/lib64")

# Every operator's header is installed whatever was built; only this file says what really exists.
set(instantiations "${INFINIOPS_ROOT}/include/infini/operator_call_instantiations.h")
set(runtime_header "${INFINIRT_ROOT}/include/infini/rt/generated.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${instantiations}" "${runtime_header}")
file(READ "${instantiations}" declarations)
list(JOIN used_operators "|" any_used)
string(REGEX MATCHALL "::(${any_used})>::Call<Tensor[^(]*>\\(const Handle" calls "${declarations}")
list(TRANSFORM calls REPLACE "::([A-Za-z0-9]+)>::Call<(.*)>\\(const Handle" "GK_OVERLOAD(\\1, \\2)")
list(JOIN calls "\n" overloads)
file(CONFIGURE OUTPUT generated/overloads.inc CONTENT "${overloads}\n")

add_library(graphkiln_infini MODULE operators.cpp plugin.cpp)
target_compile_features(graphkiln_infini PRIVATE cxx_std_20)
target_include_directories(graphkiln_infini PRIVATE ../.. "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_include_directories(graphkiln_infini SYSTEM PRIVATE "${INFINIOPS_ROOT}/include")
target_link_libraries(graphkiln_infini PRIVATE InfiniRT::infinirt "${infiniops_library}")
target_compile_definitions(graphkiln_infini PRIVATE _GLIBCXX_USE_CXX11_ABI=$<BOOL:${INFINIOPS_CXX11_ABI}>)
file(STRINGS "${runtime_header}" graph_capture REGEX "StreamBeginCapture")
if(graph_capture)
  target_compile_definitions(graphkiln_infini PRIVATE GK_INFINIRT_HAS_GRAPHS)
endif()

# No search path is recorded: the loader opens both libraries first, from wherever they now are.
set_target_properties(graphkiln_infini PROPERTIES
    CXX_VISIBILITY_PRESET hidden
    SKIP_BUILD_RPATH ON
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
install(TARGETS graphkiln_infini LIBRARY DESTINATION graphkiln)
