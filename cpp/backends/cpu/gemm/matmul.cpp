// MatMul on float32, with constant weights packed at load.

#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/gemm/rounding.h"
#include "ops/support/axes.h"

namespace graphkiln::cpu {
namespace {

// A vector stands for a matrix with an axis of one at `axis`.
View as_matrices(View view, size_t axis) {
  if (view.rank() > 1) return view;
  view.shape.insert(view.shape.begin() + static_cast<int64_t>(axis), 1);
  view.strides.insert(view.strides.begin() + static_cast<int64_t>(axis), 1);
  return view;
}

Shape batch_axes(const Ints& sizes) { return {sizes.begin(), sizes.end() - 2}; }

struct MatMul {
  static constexpr std::string_view kType = "graphkiln.MatMul";
  Packing weights;

  void parameters(Parameters p) { weights.parameters(p); }

  void infer(Inference& rule) const {
    weights.check_for_gemm();
    infer_product(rule, weights);
    const Shape& shape = weights.shape;
    if (shape.empty()) return;
    require(shape.size() >= 2, "it packs a vector");
    expect_packed(rule, 1, panels_for(weights.operands, {shape.end()[-2], shape.back()}),
                  count_of(batch_axes(shape)));
  }

  void bind(Binder& binder) const {
    const bool is_packed = !weights.shape.empty();
    const bool is_row = binder.input(0).rank() == 1;
    const bool is_column = binder.input(1).rank() == 1;
    View a = as_matrices(binder.input(0), 0);
    const View b = as_matrices(binder.input(1), 1);
    const Shape& right = is_packed ? weights.shape : b.shape;
    const Shape batches =
        *to_ints(broadcast(to_dims(batch_axes(a.shape)), to_dims(batch_axes(right))));
    Shape shape = batches;
    if (!is_row) shape.push_back(a.shape.end()[-2]);
    if (!is_column) shape.push_back(right.back());

    if (a.shape.back() == 0) {
      const View zero = binder.constant(Tensor::scalar(0.0F));
      return emit_program(binder, zero.with(zero.broadcast(shape)));
    }
    if (a.strides.back() != 1 && a.shape.back() > 1) a = as_matrices(binder.dense_input(0), 0);
    Layout rows = Layout{batch_axes(a.shape), batch_axes(a.strides)}.broadcast(batches);
    rows.shape.push_back(a.shape.end()[-2]);
    rows.strides.push_back(a.strides.end()[-2]);
    // With one matrix of weights, the batches are just more rows.
    const Layout matrices = Layout::dense(batch_axes(right));
    Gemm{.name = "matmul",
         .a = matrix_rows(a, std::move(rows)),
         .b = is_packed ? b : pack_in_run(binder, b),
         .panels = panels_for(is_packed ? weights.operands : Operands::F32xF32,
                              {right.end()[-2], right.back()}),
         .batches = matrices.count() == 1 ? Layout{} : matrices.broadcast(batches),
         .result = {.shape = shape, .spaced = !is_column}}
        .emit(binder);
  }
};

Value* with_weights(Builder& b, Value* a, const Tensor& weights, const Layout& layout) {
  MatMul node{{layout.shape}};
  Value* panels = b.constant(
      pack_floats(weights, layout, precision_of(b.node), node.weights.operands, 1, true));
  return build_anchor(b, node, {left_operand(b, a, node.weights), panels});
}

Value* lower(Builder& b, const Match& m) {
  if (!is_float(m["a"]) || !is_float(m["b"])) return nullptr;
  const Tensor& weights = m["b"]->constant();
  return weights && weights.rank() >= 2 && weights.count() > 0
             ? with_weights(b, m["a"], weights, weights.layout())
             : build_anchor(b, MatMul{}, {m["a"], m["b"]});
}

// The optimizer leaves large weights untransposed, since packing can do that on the way.
Value* lower_transposed(Builder& b, const Match& m) {
  const Tensor& weights = m["w"]->constant();
  if (!is_float(m["a"]) || !is_float(m["w"]) || weights.rank() != 2 || weights.count() == 0)
    return nullptr;
  return with_weights(b, m["a"], weights,
                      weights.layout().transposed(permutation_of(m.node("b").attributes, 2)));
}

const Registration registered({
    .nodes = {lowered<MatMul>({2, kMany})},
    .node_rules = {{"matmul-transposed", {"MatMul(a, b:Transpose($w))"}, lower_transposed, 1},
                   {"matmul", {"MatMul(a, b)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
