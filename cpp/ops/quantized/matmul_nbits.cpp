// Matrix products whose weights stay packed: only one column at a time is ever expanded.

#include "ops/quantized/matmul_nbits.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln {
namespace {

enum Input : uint8_t { kA, kWeights, kScales, kZeros, kGroupIndex, kBias };

constexpr int kRun = 16;

struct Packing {
  int64_t depth, columns, bits, block;

  explicit Packing(const Attributes& attributes)
      : depth(attributes.get<int64_t>("K")),
        columns(attributes.get<int64_t>("N")),
        bits(attributes.integer("bits", 4)),
        block(attributes.get<int64_t>("block_size")) {
    require(std::min(depth, columns) >= 0 && std::max(depth, columns) <= INT32_MAX,
            "K or N is out of range");
    check_block_size(block);
    if (bits != 2 && bits != 4 && bits != 8) unsupported("bits = ", bits, " is not supported");
  }

  // All three are per column.
  int64_t blocks() const { return ceil_div(depth, block); }
  int64_t weight_bytes() const { return blocks() * block * bits / 8; }
  int64_t zero_bytes() const { return ceil_div(blocks() * bits, 8); }
};

// Older models flatten their operands, so only the counts matter.
void expect_count(Inference& rule, Input input, const Dim& expected, std::string_view what) {
  require(!differ(product(rule.shape(input)), expected), "its ", what, " have shape ",
          rule.shape(input), ", but need ", expected, " elements");
}

void infer_product(Inference& rule, int64_t depth, int64_t columns) {
  Dims shape = rule.shape(kA);
  require(!shape.empty() && !differ(shape.back(), depth), "its input has shape ", shape,
          ", but its weights have depth ", depth);
  shape.back() = columns;
  rule.set_shape(std::move(shape));
}

void infer_matmul_nbits(Inference& rule) {
  const Packing packing(rule.attributes);
  infer_product(rule, packing.depth, packing.columns);
  const Dim columns = packing.columns;
  expect_count(rule, kWeights, columns * packing.weight_bytes(), "weights");
  expect_count(rule, kScales, columns * packing.blocks(), "scales");
  if (rule.has(kZeros)) {
    const bool packed = rule.dtype(kZeros) == DType::UInt8;
    expect_count(rule, kZeros, columns * (packed ? packing.zero_bytes() : packing.blocks()),
                 "zero points");
  }
  if (rule.has(kGroupIndex)) {
    rule.expect(kGroupIndex, Integers);
    const Dim& count = rule.shape(kGroupIndex, 1)[0];
    require(!differ(count, packing.depth) || !differ(count, packing.blocks() * packing.block),
            "g_idx has ", count, " elements, but K is ", packing.depth);
  }
}

// A bias becomes an addition, which fuses like any other.
void expand_matmul_nbits(Builder& b) {
  helpers::refuse_flag(b, "weight_prepacked");
  if (b.in(kBias) == nullptr) return;
  Value* product =
      b.op(b.node.type, {b.in(kA), b.in(kWeights), b.in(kScales), b.in(kZeros), b.in(kGroupIndex)},
           b.attributes);
  b.replace(b.op("Add", {product, b.in(kBias)}));
}

// Runs have a fixed length, which every block is a multiple of, so that the loop vectorizes.
template <int Bits>
void expand_block(const uint8_t* __restrict bytes, int64_t count, float zero, float scale,
                  float* __restrict to) {
  constexpr int kPerByte = 8 / Bits;
  constexpr int kMask = (1 << Bits) - 1;
  for (int64_t done = 0; done < count; done += kRun, bytes += kRun / kPerByte, to += kRun) {
    for (int i = 0; i < kRun / kPerByte; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kPerByte; ++j)
        to[i * kPerByte + j] = (static_cast<float>(bytes[i] >> (j * Bits) & kMask) - zero) * scale;
    }
  }
}

float dot(const float* a, const float* b, int64_t count) {
  std::array<float, kRun> sums{};
  int64_t k = 0;
  for (; k + kRun <= count; k += kRun) {
#pragma GCC unroll kRun
    for (int64_t lane = 0; lane < kRun; ++lane) sums[lane] += a[k + lane] * b[k + lane];
  }
  return std::inner_product(a + k, a + count, b + k,
                            std::accumulate(sums.begin(), sums.end(), 0.0F));
}

// `expand(n, weights)` writes a column, and may run over to a multiple of `block`.
void multiply_by_columns(Call& call, int64_t block, FunctionRef<void(int64_t, float*)> expand) {
  const Tensor a = converted(call.in(kA), DType::Float32);
  const Tensor y = Tensor::empty(DType::Float32, call.out().shape);
  const int64_t depth = a.shape.back();
  const int64_t columns = y.shape.back();
  const int64_t rows = y.count() / columns;
  parallel_ranges(columns, (rows + 4) * depth, [&](int64_t begin, int64_t end) {
    std::vector<float> weights(round_up(depth, block));
    for (int64_t n = begin; n < end; ++n) {
      expand(n, weights.data());
      for (int64_t m = 0; m < rows; ++m)
        y.as<float>()[m * columns + n] = dot(a.as<float>() + m * depth, weights.data(), depth);
    }
  });
  convert(y, call.out());
}

void matmul_nbits(Call& call) {
  const Packing packing(call.attributes);
  const int64_t blocks = packing.blocks();
  const Tensor scales = converted(call.in(kScales), DType::Float32);
  const Tensor zeros = unpack_zero_points(call.has(kZeros) ? call.in(kZeros) : Tensor{},
                                          packing.columns, blocks, packing.bits);
  Ints groups = call.has(kGroupIndex) ? call.in(kGroupIndex).to_ints() : Ints{};
  if (!groups.empty()) groups.resize(packing.depth);
  for (const int64_t group : groups)
    require(group >= 0 && group < blocks, "g_idx names block ", group, " of ", blocks);
  const auto expand = packing.bits == 2   ? expand_block<2>
                      : packing.bits == 4 ? expand_block<4>
                                          : expand_block<8>;
  multiply_by_columns(call, packing.block, [&](int64_t n, float* weights) {
    const uint8_t* codes = call.in(kWeights).as<uint8_t>() + n * packing.weight_bytes();
    const float* scale = scales.as<float>() + n * blocks;
    const auto zero = [&](int64_t block) {
      return zeros ? zeros.as<float>()[n * blocks + block]
                   : static_cast<float>(1 << (packing.bits - 1));
    };
    if (!groups.empty()) {
      expand(codes, blocks * packing.block, 0, 1, weights);
      for (const int64_t group : groups) {
        *weights = (*weights - zero(group)) * scale[group];
        ++weights;
      }
      return;
    }
    for (int64_t block = 0, first = 0; block < blocks; ++block, first += packing.block)
      expand(codes + first * packing.bits / 8, packing.block, zero(block), scale[block],
             weights + first);
  });
}

// Its weights are a flattened matrix of N by K, in blocks that pay no heed to its rows.
void infer_matmul_bnb4(Inference& rule) {
  const Packing packing(rule.attributes);
  bnb4_codebook(rule.attributes.get<int64_t>("quant_type"));
  rule.expect(kScales, Floats);
  require(rule.dtype(kWeights) == DType::UInt8 || rule.dtype(kWeights) == DType::Undefined,
          "its weights have type ", rule.dtype(kWeights));
  if (rule.attributes.flag("transB", true)) {
    infer_product(rule, packing.depth, packing.columns);
  } else {
    infer_product(rule, packing.columns, packing.depth);
  }
  const int64_t count = packing.depth * packing.columns;
  expect_count(rule, kWeights, ceil_div(count, int64_t{2}), "weights");
  expect_count(rule, kScales, ceil_div(count, packing.block), "scales");
}

void matmul_bnb4(Call& call) {
  const Packing packing(call.attributes);
  const auto& codebook = bnb4_codebook(call.attributes.get<int64_t>("quant_type"));
  const Tensor scales = converted(call.in(kScales), DType::Float32);
  const bool transposed = call.attributes.flag("transB", true);
  const int64_t step = transposed ? 1 : packing.depth;
  const int64_t depth = call.in(kA).shape.back();
  const int block_bits = std::countr_zero(static_cast<uint64_t>(packing.block));
  multiply_by_columns(call, 1, [&](int64_t n, float* weights) {
    const uint8_t* codes = call.in(kWeights).as<uint8_t>();
    const float* scale = scales.as<float>();
    for (int64_t k = 0, i = transposed ? n * depth : n; k < depth; ++k, i += step)
      weights[k] = codebook[codes[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15] * scale[i >> block_bits];
  });
}

const Operators registered{
    {.name = "com.microsoft.MatMulNBits",
     .inputs = {3, 6},
     .types = Floats,
     .infer = infer_matmul_nbits,
     .kernel = matmul_nbits,
     .expand = expand_matmul_nbits},
    {.name = "com.microsoft.MatMulBnb4",
     .inputs = {3},
     .types = Floats,
     .infer = infer_matmul_bnb4,
     .kernel = matmul_bnb4},
};

}  // namespace

const std::array<float, 16>& bnb4_codebook(int64_t quant_type) {
  // clang-format off
  static constexpr std::array<float, 16> kFloat4{
      0.0F,  1 / 192.0F,  2 / 3.0F,  1,  1 / 3.0F,  0.5,  1 / 6.0F,  0.25,
     -0.0F, -1 / 192.0F, -2 / 3.0F, -1, -1 / 3.0F, -0.5, -1 / 6.0F, -0.25};
  // Quantiles of the normal distribution.
  static constexpr std::array<float, 16> kNormalFloat4{
      -1, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363, 0,
      0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1};
  // clang-format on
  require(quant_type == 0 || quant_type == 1, "quant_type must be 0 (FP4) or 1 (NF4), but is ",
          quant_type);
  return quant_type == 0 ? kFloat4 : kNormalFloat4;
}

void check_block_size(int64_t size) {
  require(size >= kRun && size <= INT32_MAX && std::has_single_bit(static_cast<uint64_t>(size)),
          "block_size must be a power of two from 16 up, but is ", size);
}

void unpack_codes(const uint8_t* bytes, int64_t bits, std::span<float> to) {
  for (size_t i = 0, bit = 0; i < to.size(); ++i, bit += bits)
    to[i] = static_cast<float>(bytes[bit / 8] >> bit % 8 & ((1 << bits) - 1));
}

// Each column's whole zero points are packed like its weights, from a new byte on.
Tensor unpack_zero_points(const Tensor& zeros, int64_t columns, int64_t blocks, int64_t bits) {
  if (zeros.dtype != DType::UInt8) return zeros ? converted(zeros, DType::Float32) : zeros;
  Tensor result = Tensor::empty(DType::Float32, {columns, blocks});
  for (int64_t n = 0; n < columns; ++n) {
    unpack_codes(zeros.as<uint8_t>() + n * ceil_div(blocks * bits, 8), bits,
                 result.span<float>().subspan(n * blocks, blocks));
  }
  return result;
}

}  // namespace graphkiln
