// DequantizePacked: the block formats of GGUF files.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "base/tensor/minifloat.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

struct Block {
  const uint8_t* bytes;

  float half(int offset) const {
    uint16_t bits = 0;
    std::memcpy(&bits, bytes + offset, sizeof bits);
    double value = 0;
    decode_minifloats(DType::Float16, &bits, &value, 1);
    return static_cast<float>(value);
  }
  float single(int offset) const {
    float value = 0;
    std::memcpy(&value, bytes + offset, sizeof value);
    return value;
  }
  int signed_byte(int offset) const { return static_cast<int8_t>(bytes[offset]); }
  // The `index`-th field of `bits` bits from `offset` on. Fields fill the lowest bits of `span`
  // bytes, then the next bits of the same bytes, and move on when those are full.
  int field(int offset, int bits, int span, int index) const {
    const int planes = 8 / bits;
    const int byte = bytes[offset + index / (span * planes) * span + index % span];
    return byte >> (index / span % planes * bits) & ((1 << bits) - 1);
  }
  // A 4-bit field with higher bits kept elsewhere.
  int nibble(int offset, int span, int index, int high = 0) const {
    return field(offset, 4, span, index) | high << 4;
  }
};

// A run of elements is `scale * code + shift`.
struct Run {
  float scale, shift = -0.0F;
};

struct Format {
  std::string_view name;
  int elements, bytes, run_length;
  Run (*run)(Block, int run);
  int (*code)(Block, int element);
};

template <int Offset>
Run one_scale(Block b, int) {
  return {b.half(Offset)};
}

Run scale_and_shift(Block b, int) { return {b.half(0), b.half(2)}; }

// Eight 6-bit scales and as many minima in twelve bytes.
Run six_bit_run(Block b, int run) {
  const auto six_bits = [&](int which) {
    const int first = b.bytes[4 + 4 * which + run % 4];
    return static_cast<float>(run < 4 ? first & 63
                                      : b.nibble(12, 4, 4 * which + run % 4, first >> 6));
  };
  return {b.half(0) * six_bits(0), -b.half(2) * six_bits(1)};
}

Run scaled(float scale, int factor) { return {scale * static_cast<float>(factor)}; }

int nonlinear_level(int nibble) {
  constexpr std::array kLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
  return kLevels[nibble];
}

// Twice the value of a float4, so that it is whole.
int doubled_float4(int nibble) {
  const int exponent = nibble >> 1 & 3;
  const int size = exponent == 0 ? nibble & 1 : (2 + (nibble & 1)) << (exponent - 1);
  return nibble < 8 ? size : -size;
}

Run halved_float8(Block b, int run) {
  if (b.bytes[run] == 0x7f) return {0};
  const int exponent = b.bytes[run] >> 3 & 15;
  const int mantissa = (b.bytes[run] & 7) + (exponent > 0 ? 8 : 0);
  return {std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - 11)};
}

// A byte is a fraction whose leading base-3 digits are the codes.
int ternary_code(Block b, int i) {
  const auto [start, offset, span] = i < 160   ? std::array{0, 0, 32}
                                     : i < 240 ? std::array{160, 32, 16}
                                               : std::array{240, 48, 4};
  int fraction = b.bytes[offset + (i - start) % span];
  for (int digit = 0; digit < (i - start) / span; ++digit) fraction = fraction * 3 % 256;
  return fraction * 3 / 256 - 1;
}

// clang-format off
constexpr auto kFormats = std::to_array<Format>({
    {"gguf:q1_0", 128, 18, 128, one_scale<0>, [](Block b, int i) { return 2 * b.field(2, 1, 1, i) - 1; }},
    {"gguf:q2_0", 64, 18, 64, one_scale<0>, [](Block b, int i) { return b.field(2, 2, 1, i) - 1; }},
    {"gguf:q4_0", 32, 18, 32, one_scale<0>, [](Block b, int i) { return b.nibble(2, 16, i) - 8; }},
    {"gguf:q4_1", 32, 20, 32, scale_and_shift, [](Block b, int i) { return b.nibble(4, 16, i); }},
    {"gguf:q5_0", 32, 22, 32, one_scale<0>,
     [](Block b, int i) { return b.nibble(6, 16, i, b.field(2, 1, 1, i)) - 16; }},
    {"gguf:q5_1", 32, 24, 32, scale_and_shift,
     [](Block b, int i) { return b.nibble(8, 16, i, b.field(4, 1, 1, i)); }},
    {"gguf:q8_0", 32, 34, 32, one_scale<0>, [](Block b, int i) { return b.signed_byte(2 + i); }},
    {"gguf:q8_1", 32, 36, 32, one_scale<0>, [](Block b, int i) { return b.signed_byte(4 + i); }},
    {"gguf:q2_k", 256, 84, 16,
     [](Block b, int r) {
       return Run{scaled(b.half(80), b.bytes[r] & 15).scale, -scaled(b.half(82), b.bytes[r] >> 4).scale};
     },
     [](Block b, int i) { return b.field(16, 2, 32, i); }},
    {"gguf:q3_k", 256, 110, 16,
     [](Block b, int r) { return scaled(b.half(108), b.nibble(96, 8, r, b.field(104, 2, 4, r)) - 32); },
     [](Block b, int i) { return b.field(32, 2, 32, i) + 4 * b.field(0, 1, 32, i) - 4; }},
    {"gguf:q4_k", 256, 144, 32, six_bit_run, [](Block b, int i) { return b.nibble(16, 32, i); }},
    {"gguf:q5_k", 256, 176, 32, six_bit_run,
     [](Block b, int i) { return b.nibble(48, 32, i, b.field(16, 1, 32, i)); }},
    {"gguf:q6_k", 256, 210, 16,
     [](Block b, int r) { return scaled(b.half(208), b.signed_byte(192 + r)); },
     [](Block b, int i) { return b.nibble(0, 64, i, b.field(128, 2, 32, i)) - 32; }},
    {"gguf:q8_k", 256, 292, 256, [](Block b, int) { return Run{b.single(0)}; },
     [](Block b, int i) { return b.signed_byte(4 + i); }},
    {"gguf:iq4_nl", 32, 18, 32, one_scale<0>,
     [](Block b, int i) { return nonlinear_level(b.nibble(2, 16, i)); }},
    {"gguf:iq4_xs", 256, 136, 32,
     [](Block b, int r) { return scaled(b.half(0), b.nibble(4, 1, r, b.field(2, 2, 1, r)) - 32); },
     [](Block b, int i) { return nonlinear_level(b.nibble(8, 16, i)); }},
    {"gguf:tq1_0", 256, 54, 256, one_scale<52>, ternary_code},
    {"gguf:tq2_0", 256, 66, 256, one_scale<64>, [](Block b, int i) { return b.field(0, 2, 32, i) - 1; }},
    {"gguf:mxfp4", 32, 17, 32, [](Block b, int) { return Run{std::ldexp(1.0F, b.bytes[0] - 128)}; },
     [](Block b, int i) { return doubled_float4(b.nibble(1, 16, i)); }},
    {"gguf:nvfp4", 64, 36, 16, halved_float8,
     [](Block b, int i) { return doubled_float4(b.nibble(4, 8, i)); }},
});
// clang-format on

const Format& format_of(const Attributes& attributes) {
  const std::string_view name = attributes.get<std::string>("format");
  const auto* format = std::ranges::find(kFormats, name, &Format::name);
  if (format == kFormats.end()) unsupported("the format ", quote(name), " is not supported");
  return *format;
}

void infer_dequantize_packed(Inference& rule) {
  const DType dtype = dtype_from_onnx(
      rule.attributes.integer("output_dtype", static_cast<int64_t>(DType::Float32)));
  require(is(dtype, Floats), "cannot dequantize to ", dtype);
  rule.set_type(0, dtype);
  const Format& format = format_of(rule.attributes);
  const Shape& shape = rule.attributes.get<Ints>("shape");
  require(!shape.empty() && shape.back() % format.elements == 0, "the shape ", shape,
          " does not end in whole blocks of ", format.elements);
  rule.set_shape(to_dims(shape));
  const int64_t bytes = checked_multiply(count_of(shape) / format.elements, format.bytes);
  require(!differ(rule.shape(0, 1)[0], bytes), "it needs ", bytes, " bytes, but has ",
          rule.shape(0)[0]);
}

void dequantize_packed(Call& call) {
  const Format& format = format_of(call.attributes);
  const Tensor& y = call.out();
  const Tensor result = y.dtype == DType::Float32 ? y : Tensor::empty(DType::Float32, y.shape);
  parallel_ranges(y.count() / format.elements, int64_t{8} * format.elements,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t index = begin; index < end; ++index) {
                      const Block block{call.in(0).as<uint8_t>() + index * format.bytes};
                      float* to = result.as<float>() + index * format.elements;
                      for (int first = 0; first < format.elements; first += format.run_length) {
                        const Run run = format.run(block, first / format.run_length);
                        for (int i = first; i < first + format.run_length; ++i)
                          to[i] = run.scale * static_cast<float>(format.code(block, i)) + run.shift;
                      }
                    }
                  });
  if (result.data != y.data) convert(result, y);
}

const Operators registered{
    {.name = "DequantizePacked",
     .types = Unsigned,
     .infer = infer_dequantize_packed,
     .kernel = dequantize_packed},
};

}  // namespace
}  // namespace graphkiln
