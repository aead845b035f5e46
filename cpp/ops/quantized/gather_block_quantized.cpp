// A Gather from a table that stays quantized: only the slices that are picked are expanded.

#include <algorithm>

#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/quantized/matmul_nbits.h"
#include "ops/support/axes.h"
#include "ops/support/indexing.h"

namespace graphkiln {
namespace {

enum Input : uint8_t { kData, kIndices, kScales, kZeros };

struct Blocks {
  size_t gather_axis, axis;
  int64_t size, bits;
  bool in_bytes;  // the codes share bytes along the last axis, as do the zero points

  Blocks(const Attributes& attributes, DType dtype, size_t rank)
      : gather_axis(normalize_axis(attributes.integer("gather_axis", 0), rank)),
        axis(normalize_axis(attributes.integer("quantize_axis", 1), rank)),
        size(attributes.integer("block_size", 128)),
        bits(is(dtype, Floats) ? bits_of(dtype) : attributes.integer("bits", 4)),
        in_bytes(dtype == DType::UInt8) {
    require(in_bytes || bits_of(dtype) == 4 || (is(dtype, Floats) && bits_of(dtype) == 8),
            "its data cannot have type ", dtype);
    require(in_bytes ? bits == 2 || bits == 4 || bits == 8 : bits == bits_of(dtype),
            "its data of type ", dtype, " cannot hold codes of ", bits, " bits");
    require(!in_bytes || (gather_axis == 0 && axis > 0 && axis + 1 == rank),
            "data of type uint8 must be gathered along its first axis, and quantized along its "
            "last");
    if (size != 0 || !is(dtype, Floats)) check_block_size(size);
  }

  int64_t per_element() const { return in_bytes ? 8 / bits : 1; }
};

void infer_gather_block_quantized(Inference& rule) {
  rule.set_type(0, rule.dtype(kScales));
  rule.expect(kIndices, Integers);
  rule.expect(kScales, Floats);
  rule.expect_same_types(kData, kZeros);
  Dims shape = rule.shape(kData);
  const Blocks blocks(rule.attributes, rule.dtype(kData), shape.size());
  const bool is_real = is(rule.dtype(kData), Floats);
  require(!is_real || !rule.has(kZeros), "data of type ", rule.dtype(kData),
          " takes no zero points");
  shape.back() = shape.back() * blocks.per_element();

  Dims expected = shape;
  Dim& count = expected[blocks.axis];
  count = blocks.size == 0 ? Dim(1) : ceil_div(count, Dim(blocks.size));
  const auto expect_shape = [&](Input input, std::string_view what) {
    const Dims& given = rule.shape(input, expected.size());
    for (size_t i = 0; i < given.size(); ++i) {
      require(
          !differ(given[i], expected[i]) || (is_real && i != blocks.axis && !differ(given[i], 1)),
          "its ", what, " have shape ", given, " instead of ", expected);
    }
  };
  expect_shape(kScales, "scales");
  count = ceil_div(count, Dim(blocks.per_element()));
  if (rule.has(kZeros)) expect_shape(kZeros, "zero points");

  const Dims& indices = rule.shape(kIndices);
  shape.insert(shape.erase(shape.begin() + static_cast<int64_t>(blocks.gather_axis)),
               indices.begin(), indices.end());
  rule.set_shape(std::move(shape));
}

// Goes through the result in runs that lie along the last axis of the data.
void gather_block_quantized(Call& call) {
  const Tensor& data = call.in(kData);
  const Tensor& scales = call.in(kScales);
  const Tensor& y = call.out();
  const Blocks blocks(call.attributes, data.dtype, data.rank());
  const Ints indices = call.in(kIndices).to_ints();
  const size_t last = data.rank() - 1;
  const int64_t block = blocks.size > 0 ? blocks.size : INT64_MAX;
  const int64_t entries = data.shape[blocks.gather_axis];
  const int64_t run = blocks.gather_axis == last ? 1 : data.shape[last] * blocks.per_element();
  const int64_t per_scale = blocks.axis == last ? block : scales.shape[last] == 1 ? run : 1;
  const int64_t run_scales = (run - 1) / per_scale + 1;
  Shape runs = data.shape;
  runs[last] = 1;
  runs[blocks.gather_axis] = std::ssize(indices);

  const auto read = [&](const Tensor& codes, int64_t first, std::vector<float>& to) {
    if (blocks.in_bytes) return unpack_codes(codes.as<uint8_t>() + first, blocks.bits, to);
    convert(codes.dtype, codes.at(first), DType::Float32, to.data(), std::ssize(to));
  };
  parallel_ranges(y.count() / run, 4 * run, [&](int64_t begin, int64_t end) {
    std::vector<float> values(run);
    std::vector<float> scale(run_scales);
    std::vector<float> zero(run_scales,
                            blocks.in_bytes ? static_cast<float>(1 << (blocks.bits - 1)) : 0);
    for (int64_t i = begin; i < end; ++i) {
      Ints position = position_of(i, runs);
      int64_t& index = position[blocks.gather_axis];
      index = indices[index] < 0 ? indices[index] + entries : indices[index];
      if (index < 0 || index >= entries) {  // Unlike in Gather, this is no error.
        std::ranges::fill(values, 0);
      } else {
        const auto offset_in = [&](const Tensor& tensor) {
          int64_t offset = 0;
          for (size_t a = 0; a <= last; ++a)
            offset = offset * tensor.shape[a] + (tensor.shape[a] == 1 ? 0 : position[a]);
          return offset;
        };
        read(data, offset_in(data), values);
        position[blocks.axis] /= block;
        convert(scales.dtype, scales.at(offset_in(scales)), DType::Float32, scale.data(),
                run_scales);
        if (call.has(kZeros)) read(call.in(kZeros), offset_in(call.in(kZeros)), zero);
        for (int64_t s = 0, k = 0; s < run_scales; ++s) {
          for (const int64_t stop = k + std::min(per_scale, run - k); k < stop; ++k)
            values[k] = (values[k] - zero[s]) * scale[s];
        }
      }
      convert(DType::Float32, values.data(), y.dtype, y.at(i * run), run);
    }
  });
}

const Operators registered{
    {.name = "com.microsoft.GatherBlockQuantized",
     .inputs = {3, 4},
     .types = Numbers,
     .infer = infer_gather_block_quantized,
     .kernel = gather_block_quantized},
};

}  // namespace
}  // namespace graphkiln
