// MatMulNBits with weights that stay narrow in memory.

#include "backends/cpu/quantized/matmul_nbits.h"

#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/microkernels/gemm/byte_blocks.h"
#include "backends/cpu/quantized/quantize_rows.h"
#include "backends/cpu/weight_cache.h"
#include "base/tensor/convert.h"
#include "ops/quantized/matmul_nbits.h"

namespace graphkiln::cpu {
namespace {

using enum Operands;
enum Input : uint8_t { kA, kCodes, kScales, kZeros, kGroupIndex };

// The `accuracy_level` at which a file lets the rows be rounded to 8 bits.
constexpr int64_t kInt8Accuracy = 4;

struct MatMulNBits {
  static constexpr std::string_view kType = "graphkiln.MatMulNBits";
  Packing weights;  // depth by columns

  void parameters(Parameters p) { weights.parameters(p); }
  bool takes_bytes() const { return weights.operands == I8xQ4 || weights.operands == I8xQ8; }

  void infer(Inference& rule) const {
    weights.check({F32xQ4, F32xQ8, I8xQ4, I8xQ8});
    expect_packed(rule, 1, weights.panels());
    if (!takes_bytes()) return infer_anchor(rule, "MatMul", weights.shape);
    require(weights.block >= ByteBlock::kSize, "its blocks are shorter than those of its rows");
    rule.set_type(0, DType::Float32);
    const Fact a = expect_quantized_rows(rule, kA, weights.shape[0]);
    std::vector<const Fact*> inputs{&a};
    for (size_t i = 1; i < rule.input_count(); ++i) inputs.push_back(&rule.in(i));
    Inference real(rule.node, inputs);
    infer_anchor(real, "MatMul", weights.shape);
    rule.out().shape = real.out().shape;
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

Value* lower(Builder& b, const Match& m) {
  if (!can_pack_codes(b.node)) return nullptr;
  MatMulNBits node;
  Packing& weights = node.weights;
  Value* panels = b.constant(pack_codes(b.node, weights));
  Value* a = m["a"];
  if (b.attributes.integer("accuracy_level", 0) == kInt8Accuracy &&
      weights.block >= ByteBlock::kSize) {
    weights.operands = weights.operands == F32xQ4 ? I8xQ4 : I8xQ8;
    a = quantized_rows(b, a, weights.shape[0]);
  }
  return build_anchor(b, node, {a, panels});
}

const Registration registered({
    .nodes = {lowered<MatMulNBits>({2, kMany})},
    .node_rules = {{"matmul-nbits", {"com.microsoft.MatMulNBits(a, $w, $scales, zeros?)"}, lower}},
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
