// MatMulNBits and MatMulBnb4, with weights that stay narrow in memory.

#include "backends/cpu/quantized/matmul_nbits.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/gemm/rounding.h"
#include "backends/cpu/weight_cache.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/quantized/matmul_nbits.h"
#include "ops/support/indexing.h"

namespace graphkiln::cpu {
namespace {

using enum Operands;
enum Input : uint8_t { kA, kCodes, kScales, kZeros, kGroupIndex };

struct MatMulNBits {
  static constexpr std::string_view kType = "graphkiln.MatMulNBits";
  Packing weights;  // depth by columns

  void parameters(Parameters p) { weights.parameters(p); }

  void infer(Inference& rule) const {
    weights.check({F32xQ4, F32xQ8, I8xQ4, I8xQ8, F32xCodebook});
    expect_packed(rule, 1, weights.panels());
    infer_product(rule, weights);
  }

  void bind(Binder& binder) const {
    const View a = binder.dense_input(kA);
    Shape shape = a.shape;
    shape.back() = weights.shape[1];
    Gemm{.name = "matmul-nbits",
         .a = matrix_rows(a),
         .b = binder.input(1),
         .panels = weights.panels(),
         .result = {.shape = shape, .spaced = true}}
        .emit(binder);
  }
};

// Level 4 lets the rows be rounded to 8 bits. Where ONNX Runtime stays in float32 all the same, a
// model's author has not seen that error.
bool asks_for_bytes(const Attributes& attributes, const Packing& weights) {
  return attributes.integer("accuracy_level", 0) == 4 && !weights.real_zeros &&
         (attributes.integer("bits", 4) > 2 || weights.block <= 128);
}

Value* lower(Builder& b, const Match& m) {
  if (!can_pack_codes(b.node)) return nullptr;
  MatMulNBits node;
  Packing& weights = node.weights;
  Value* panels = b.constant(pack_codes(b.node, weights));
  allow_byte_rows(weights, precision_of(b.node), asks_for_bytes(b.attributes, weights));
  return build_anchor(b, node, {left_operand(b, m["a"], weights), panels});
}

// Each row of `codes` in another order.
Tensor reordered(const Tensor& codes, int64_t rows, int64_t bits, const Ints& order) {
  const Tensor result = Tensor::zeros(DType::UInt8, codes.shape);
  const int64_t row_bytes = codes.count() / rows;
  parallel_for(rows, 4 * rows * std::ssize(order), [&](int64_t row, int) {
    const uint8_t* from = codes.as<uint8_t>() + row * row_bytes;
    uint8_t* to = result.as<uint8_t>() + row * row_bytes;
    for (int64_t bit = 0; const int64_t k : order) {
      to[bit / 8] |= (from[k * bits / 8] >> k * bits % 8 & ((1 << bits) - 1)) << bit % 8;
      bit += bits;
    }
  });
  return result;
}

// GPTQ's `g_idx` shuffles the depth among the blocks. Sorting it again leaves a plain product.
Value* sort_by_group(Builder& b, const Match& m) {
  const Tensor& codes = m["w"]->constant();
  if (!m["a"]->fact.shape || codes.dtype != DType::UInt8 || codes.count() == 0) return nullptr;
  const Ints groups = m["groups"]->constant().to_ints();
  const int64_t block = b.attributes.get<int64_t>("block_size");
  const int64_t columns = b.attributes.get<int64_t>("N");
  const int64_t bits = b.attributes.integer("bits", 4);
  Ints order = first_integers(b.attributes.get<int64_t>("K"));
  std::ranges::stable_sort(order, {}, [&](int64_t k) { return groups[k]; });
  for (int64_t k = 0; k < std::ssize(order); ++k) {
    if (groups[order[k]] != k / block) return nullptr;
  }
  Value* a = m["a"];
  Value* sorted = m["w"];
  if (!std::ranges::is_sorted(order)) {
    a = b.op("Gather", {a, b.ints(order)}, {{"axis", int64_t{-1}}});
    sorted = b.constant(WeightCache::once({codes, m["groups"]->constant()},
                                          cat("sorted", Ints{columns, bits}),
                                          [&] { return reordered(codes, columns, bits, order); }));
  }
  Attributes attributes = b.attributes;
  attributes.erase("accuracy_level");  // as in ONNX Runtime
  return b.op(b.node.type, {a, sorted, m["scales"], m["zeros"]}, std::move(attributes));
}

// Its blocks run on from one column into the next, so they must divide the depth.
Value* lower_bnb4(Builder& b, const Match& m) {
  const Tensor& codes = m["w"]->constant();
  const int64_t depth = b.attributes.get<int64_t>("K");
  const int64_t block = b.attributes.get<int64_t>("block_size");
  if (!is_float(m["a"]) || !m["a"]->fact.shape || codes.count() == 0 || depth % block != 0 ||
      !b.attributes.flag("transB", true)) {
    return nullptr;
  }
  const Tensor scales = converted(m["scales"]->constant(), DType::Float32);
  const MatMulNBits node{{.shape = {depth, b.attributes.get<int64_t>("N")},
                          .operands = F32xCodebook,
                          .block = block,
                          .symmetric = true,
                          .narrow_scales = is_exact_in(DType::Float16, scales),
                          .codebook = b.attributes.get<int64_t>("quant_type")}};
  const std::string form = cat("bnb4", node.weights.shape, block);
  const Tensor panels = WeightCache::once({codes, m["scales"]->constant()}, form, [&] {
    const Tensor low_first = codes.clone();
    for (uint8_t& pair : low_first.span<uint8_t>()) pair = std::rotl(pair, 4);
    return packed(node.weights.panels(),
                  {.data = low_first.data, .bits = 4, .scales = scales.as<float>()},
                  {node.weights.shape, {0, depth / 2}}, 1);
  });
  return build_anchor(b, node, {m["a"], b.constant(panels)});
}

const Registration registered({
    .nodes = {lowered<MatMulNBits>({2, kMany})},
    .node_rules = {{"matmul-nbits", {"com.microsoft.MatMulNBits(a, $w, $scales, zeros?)"}, lower},
                   {"matmul-nbits-groups",
                    {"com.microsoft.MatMulNBits(a, $w, $scales, zeros?, $groups)"},
                    sort_by_group},
                   {"matmul-bnb4", {"com.microsoft.MatMulBnb4(a, $w, $scales)"}, lower_bnb4}},
});

}  // namespace

bool can_pack_codes(const Node& node) {
  const Tensor& codes = node.inputs[kCodes]->constant();
  const Value* zeros = node.input(kZeros);
  const int64_t per_word = node.attributes.integer("bits", 4) == 8 ? 4 : 8;
  // With a known rank, the shape rule has checked the sizes of all these.
  return is_float(node.inputs[kA]) && node.inputs[kA]->fact.shape && codes.dtype == DType::UInt8 &&
         codes.count() > 0 && node.inputs[kScales]->constant() &&
         (zeros == nullptr || zeros->constant()) && node.input(kGroupIndex) == nullptr &&
         node.attributes.get<int64_t>("K") % per_word == 0;
}

Tensor pack_codes(const Node& node, Packing& packing) {
  const Tensor& codes = node.inputs[kCodes]->constant();
  const Tensor& given_scales = node.inputs[kScales]->constant();
  const Tensor scales = converted(given_scales, DType::Float32);
  const Tensor zeros = node.input(kZeros) != nullptr ? node.inputs[kZeros]->constant() : Tensor{};
  const int64_t bits = node.attributes.integer("bits", 4);
  const int64_t depth = node.attributes.get<int64_t>("K");
  const int64_t columns = node.attributes.get<int64_t>("N");
  const int64_t block = node.attributes.get<int64_t>("block_size");
  packing = {.shape = {depth, columns},
             .operands = bits == 8 ? F32xQ8 : F32xQ4,
             .block = block,
             .real_zeros = zeros && zeros.dtype != DType::UInt8,
             .symmetric = !zeros,
             .narrow_scales = is_exact_in(DType::Float16, scales)};
  const std::string form = cat("codes", packing.shape, block, " ", bits);
  return WeightCache::once({codes, given_scales, zeros}, form, [&] {
    const int64_t blocks = ceil_div(depth, block);
    const Tensor reals = unpack_zero_points(zeros, columns, blocks, bits);
    const PanelSource source{.data = codes.data,
                             .bits = bits,
                             .scales = scales.as<float>(),
                             .zeros = static_cast<float*>(reals.data)};
    return packed(packing.panels(), source, {packing.shape, {0, blocks * block * bits / 8}}, 1);
  });
}

}  // namespace graphkiln::cpu
