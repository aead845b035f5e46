// MatMul in float32, with constant weights packed at load.

#include "backends/cpu/fusion.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/map.h"
#include "backends/cpu/product.h"
#include "ops/axes.h"

namespace graphkiln::cpu {
namespace {

Value* lower(Builder& b, const Match& m) {
  Value* right = m["b"];
  if (!is_float(m["a"]) || !is_float(right)) return nullptr;
  const Tensor& weights = right->constant();
  if (weights && weights.rank() >= 2 && weights.count() > 0) {
    right = b.constant(pack_weights(weights, weights.layout()));
  }
  return head(b, "graphkiln.MatMul", {m["a"], right}, m["b"]);
}

// The optimizer leaves large weights untransposed, since packing can do that on the way.
Value* lower_transposed(Builder& b, const Match& m) {
  const Tensor& weights = m["w"]->constant();
  if (!is_float(m["a"]) || !is_float(m["w"]) || weights.rank() != 2 || weights.count() == 0)
    return nullptr;
  const Layout layout = weights.layout().transposed(permutation_of(m.node("b").attributes, 2));
  Value* packed = b.constant(pack_weights(weights, layout));
  return head(b, "graphkiln.MatMul", {m["a"], packed}, packed, {{"packed_from", layout.shape}});
}

// A vector stands for a matrix with an axis of one at `axis`.
View as_matrices(View view, size_t axis) {
  if (view.rank() > 1) return view;
  view.shape.insert(view.shape.begin() + static_cast<int64_t>(axis), 1);
  view.strides.insert(view.strides.begin() + static_cast<int64_t>(axis), 1);
  return view;
}

Layout batch_axes(const Layout& layout) {
  return {{layout.shape.begin(), layout.shape.end() - 2},
          {layout.strides.begin(), layout.strides.end() - 2}};
}

bool bind(Binder& binder) {
  const bool is_row = binder.input(0).rank() == 1;
  const bool is_column = binder.input(1).rank() == 1;
  View a = as_matrices(binder.input(0), 0);
  View b = as_matrices(binder.input(1), 1);
  const int64_t columns = binder.attributes().ints("packed_from", b.shape).back();
  Product product{.rows = a.shape[a.rank() - 2],
                  .depth = a.shape.back(),
                  .columns = columns,
                  .tuned_block_rows = binder.attributes().integer("block_rows", 0)};
  const Shape batches =
      *to_ints(broadcast(to_dims(batch_axes(a).shape), to_dims(batch_axes(b).shape)));
  Shape shape = batches;
  if (!is_row) shape.push_back(product.rows);
  if (!is_column) shape.push_back(product.columns);

  if (product.depth == 0) {
    const View zero = binder.constant(Tensor::scalar(0.0F));
    emit_map(binder, zero.with(zero.broadcast(shape)));
    return true;
  }
  if (a.strides.back() != 1 && product.depth > 1) a = as_matrices(binder.dense_input(0), 0);
  if (!binder.attributes().has("packed_from")) b = pack_in_run(binder, b);

  // The addresses of the rows, and of each batch's weights.
  Layout rows = batch_axes(a).broadcast(batches);
  rows.shape.push_back(product.rows);
  rows.strides.push_back(a.strides[a.rank() - 2]);
  coalesce({&rows, 1});
  const Layout weights = Layout::dense(batch_axes(b).shape).broadcast(batches);
  (batch_axes(b).count() == 1 ? product.rows : product.batches) *= count_of(batches);

  Launch launch{.kernel = "matmul",
                .reads = {a, b},
                .workspace = product.workspace(),
                .flops = product.flops()};
  const Epilogue epilogue(binder, launch, shape, {}, product.columns, {}, !is_column);
  launch.run = [=, half = b.dtype == DType::BFloat16](const Frame& frame) {
    product.run(frame, epilogue,
                [&](int64_t batch, int64_t, int64_t first, int64_t count, const float** table) {
                  for (int64_t r = 0; r < count; ++r) {
                    table[r] = frame.at(0) +
                               offset_of(rows, batch * product.rows + first + r, rows.rank());
                  }
                  return Panels{frame.operands[1], product.depth, product.columns, half}.nth(
                      offset_of(weights, batch, weights.rank()));
                });
  };
  epilogue.emit(binder, std::move(launch));
  return true;
}

void infer(Inference& rule) {
  infer_head(rule, "MatMul");
  if (!rule.attributes.has("packed_from")) return;
  const Shape& weights = rule.attributes.get<Ints>("packed_from");
  require(weights.size() >= 2, "it packs a vector");
  expect_packed(rule, packed_shape(Layout::dense(weights)));
}

const Lowerings lowerings{
    Pass::Nodes,
    {{"matmul-transposed", {"MatMul(a, b:Transpose($w))"}, lower_transposed, 1},
     {"matmul", {"MatMul(a, b)"}, lower}}};
const Operators operators{{.name = "graphkiln.MatMul", .inputs = {2, kMany}, .infer = infer}};
const Restorable restorable{"graphkiln.MatMul"};
const Kernels kernels{{"graphkiln.MatMul", bind}};

}  // namespace
}  // namespace graphkiln::cpu
