// A matrix product whose weights stay packed: only one column at a time is ever expanded.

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

void infer_matmul_nbits(Inference& rule) {
  const Packing packing(rule.attributes);
  Dims shape = rule.shape(kA);
  require(!shape.empty() && !differ(shape.back(), packing.depth), "its input has shape ", shape,
          ", but K is ", packing.depth);
  shape.back() = packing.columns;
  rule.set_shape(std::move(shape));
  // Older models flatten these, so only the counts matter.
  const auto expect_count = [&](Input input, int64_t per_column, std::string_view what) {
    const Dim expected = Dim(packing.columns) * per_column;
    require(!differ(product(rule.shape(input)), expected), "its ", what, " have shape ",
            rule.shape(input), ", but need ", expected, " elements");
  };
  expect_count(kWeights, packing.weight_bytes(), "weights");
  expect_count(kScales, packing.blocks(), "scales");
  if (rule.has(kZeros)) {
    const bool packed = rule.dtype(kZeros) == DType::UInt8;
    expect_count(kZeros, packed ? packing.zero_bytes() : packing.blocks(), "zero points");
  }
}

// A bias becomes an addition, which fuses like any other.
void expand_matmul_nbits(Builder& b) {
  helpers::refuse_input(b, kGroupIndex, "g_idx");
  helpers::refuse_flag(b, "weight_prepacked");
  if (b.in(kBias) == nullptr) return;
  Value* product =
      b.op(b.node.type, {b.in(kA), b.in(kWeights), b.in(kScales), b.in(kZeros)}, b.attributes);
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

void matmul_nbits(Call& call) {
  const Packing packing(call.attributes);
  const Tensor a = converted(call.in(kA), DType::Float32);
  const Tensor scales = converted(call.in(kScales), DType::Float32);
  const Tensor zeros = unpack_zero_points(call.has(kZeros) ? call.in(kZeros) : Tensor{},
                                          packing.columns, packing.blocks(), packing.bits);
  const auto zero_of = [&](int64_t column, int64_t block) {
    return zeros ? zeros.as<float>()[column * packing.blocks() + block]
                 : static_cast<float>(1 << (packing.bits - 1));
  };
  const Tensor y = Tensor::empty(DType::Float32, call.out().shape);
  const int64_t depth = packing.depth;
  const int64_t rows = y.count() / packing.columns;
  const auto expand = packing.bits == 2   ? expand_block<2>
                      : packing.bits == 4 ? expand_block<4>
                                          : expand_block<8>;
  parallel_ranges(packing.columns, (rows + 4) * depth, [&](int64_t begin, int64_t end) {
    std::vector<float> weights(packing.blocks() * packing.block);
    for (int64_t n = begin; n < end; ++n) {
      const uint8_t* codes = call.in(kWeights).as<uint8_t>() + n * packing.weight_bytes();
      for (int64_t block = 0; block < packing.blocks(); ++block) {
        const int64_t first = block * packing.block;
        expand(codes + first * packing.bits / 8, packing.block, zero_of(n, block),
               scales.as<float>()[n * packing.blocks() + block], &weights[first]);
      }
      for (int64_t m = 0; m < rows; ++m)
        y.as<float>()[m * packing.columns + n] =
            dot(a.as<float>() + m * depth, weights.data(), depth);
    }
  });
  convert(y, call.out());
}

const Operators registered{
    {.name = "com.microsoft.MatMulNBits",
     .inputs = {3, 6},
     .types = Floats,
     .infer = infer_matmul_nbits,
     .kernel = matmul_nbits,
     .expand = expand_matmul_nbits},
};

}  // namespace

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
