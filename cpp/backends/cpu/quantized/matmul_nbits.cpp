// MatMulNBits with weights that stay narrow in memory.

#include <bit>

#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/weight_cache.h"
#include "base/tensor/convert.h"
#include "ops/quantized/matmul_nbits.h"

namespace graphkiln::cpu {
namespace {

struct MatMulNBits {
  static constexpr std::string_view kType = "graphkiln.MatMulNBits";
  Packing weights;  // depth by columns
  int64_t block = 0;
  bool real_zeros = false;

  void parameters(Parameters p) {
    weights.parameters(p);
    p("block_size", block);
    p("real_zeros", real_zeros);
  }

  Panels panels() const {
    return panels_for(weights.operands, {.depth = weights.shape[0],
                                         .columns = weights.shape[1],
                                         .block = block,
                                         .has_zeros = real_zeros});
  }
  bool fills_words() const {
    return weights.shape[0] * micro_kernel(weights.operands).weight_bits % 32 == 0;
  }

  void infer(Inference& rule) const {
    weights.check({Operands::F32xQ4, Operands::F32xQ8});
    require(weights.shape.size() == 2 && fills_words() && block >= 16 && block <= INT32_MAX &&
                std::has_single_bit(static_cast<uint64_t>(block)),
            "its sizes do not describe packed weights");
    expect_packed(rule, 1, panels());
    infer_anchor(rule, "MatMul", weights.shape);
  }

  void bind(Binder& binder) const {
    const View a = binder.dense_input(0);
    Shape shape = a.shape;
    shape.back() = weights.shape[1];
    Gemm{.name = "matmul-nbits",
         .a = matrix_rows(a),
         .b = binder.input(1),
         .panels = panels(),
         .result = {.shape = shape, .spaced = true}}
        .emit(binder);
  }
};

Value* lower(Builder& b, const Match& m) {
  const Tensor& codes = m["w"]->constant();
  const Tensor zeros = m["zeros"] != nullptr ? m["zeros"]->constant() : Tensor{};
  // With a known rank, the shape rule has checked the sizes of all these.
  if (!is_float(m["a"]) || !m["a"]->fact.shape || (m["zeros"] != nullptr && !zeros) ||
      codes.dtype != DType::UInt8 || codes.count() == 0) {
    return nullptr;
  }
  const int64_t bits = b.attributes.integer("bits", 4);
  const int64_t depth = b.attributes.get<int64_t>("K");
  const int64_t columns = b.attributes.get<int64_t>("N");
  const MatMulNBits node{{{depth, columns}, bits == 8 ? Operands::F32xQ8 : Operands::F32xQ4},
                         b.attributes.get<int64_t>("block_size"),
                         zeros && zeros.dtype != DType::UInt8};
  if (!node.fills_words()) return nullptr;
  const std::string form = cat("codes", node.weights.shape, node.block, " ", bits);
  const Tensor panels = WeightCache::once({codes, m["scales"]->constant(), zeros}, form, [&] {
    const int64_t blocks = ceil_div(depth, node.block);
    const Tensor scales = converted(m["scales"]->constant(), DType::Float32);
    const Tensor reals = unpack_zero_points(zeros, columns, blocks, bits);
    const PanelSource source{.data = codes.data,
                             .bits = bits,
                             .scales = scales.as<float>(),
                             .zeros = static_cast<float*>(reals.data)};
    return packed(node.panels(), source, {{depth, columns}, {0, blocks * node.block * bits / 8}},
                  1);
  });
  return build_anchor(b, node, {m["a"], b.constant(panels)});
}

const Registration registered({
    .nodes = {lowered<MatMulNBits>({2, kMany})},
    .node_rules = {{"matmul-nbits", {"com.microsoft.MatMulNBits(a, $w, $scales, zeros?)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
