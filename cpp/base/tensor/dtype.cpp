#include "base/tensor/dtype.h"

#include <array>
#include <vector>

namespace graphkiln {
namespace {

struct Traits {
  std::string_view name;
  int bits;
  int family;
};

constexpr auto kTraits = std::to_array<Traits>({
    {"undefined", 0, 0},
    {"float32", 32, Floats},
    {"uint8", 8, Unsigned},
    {"int8", 8, Signed},
    {"uint16", 16, Unsigned},
    {"int16", 16, Signed},
    {"int32", 32, Signed},
    {"int64", 64, Signed},
    {"string", 8 * sizeof(std::string), Strings},
    {"bool", 8, Bools},
    {"float16", 16, Floats},
    {"float64", 64, Floats},
    {"uint32", 32, Unsigned},
    {"uint64", 64, Unsigned},
    {"complex64", 64, Complexes},
    {"complex128", 128, Complexes},
    {"bfloat16", 16, Floats},
    {"float8_e4m3fn", 8, Floats},
    {"float8_e4m3fnuz", 8, Floats},
    {"float8_e5m2", 8, Floats},
    {"float8_e5m2fnuz", 8, Floats},
    {"uint4", 4, Unsigned},
    {"int4", 4, Signed},
    {"float4_e2m1fn", 4, Floats},
    {"float8_e8m0fnu", 8, Floats},
    {"uint2", 2, Unsigned},
    {"int2", 2, Signed},
    {"float6_e2m3fn", 6, Floats},
    {"float6_e3m2fn", 6, Floats},
    {"sequence", 8 * sizeof(std::vector<int>), Containers},
    {"map", 8 * sizeof(std::vector<int>), Containers},
});

const Traits& traits(DType dtype) { return kTraits[static_cast<size_t>(dtype)]; }

}  // namespace

bool is(DType dtype, int types) { return (traits(dtype).family & types) != 0; }
size_t size_of(DType dtype) { return (traits(dtype).bits + 7) / 8; }
int bits_of(DType dtype) { return traits(dtype).bits; }
std::string_view name_of(DType dtype) { return traits(dtype).name; }

DType dtype_from_onnx(int64_t code) {
  if (code <= 0 || code >= static_cast<int64_t>(DType::Sequence)) {
    unsupported("element type number ", code, " is unknown");
  }
  return static_cast<DType>(code);
}

DType widened(DType dtype) {
  if (bits_of(dtype) == 64) return dtype;
  if (is(dtype, Floats)) return DType::Float32;
  return is(dtype, Integers) ? DType::Int64 : dtype;
}

}  // namespace graphkiln
