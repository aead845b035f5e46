// A table that a product also reads, transposed, is held once: its rows are looked up among the
// product's packed columns.

#include <algorithm>

#include "backends/cpu/gemm/packing.h"
#include "base/system/thread_pool.h"
#include "ops/support/axes.h"
#include "ops/support/indexing.h"

namespace graphkiln::cpu {
namespace {

struct PackedGather {
  static constexpr std::string_view kType = "graphkiln.PackedGather";
  Packing table;

  void parameters(Parameters p) { table.parameters(p); }
  Panels panels() const { return panels_for(table.operands, {table.shape[0], table.shape[1]}); }

  void infer(Inference& rule) const {
    rule.expect(0, Integers);
    rule.set_type(0, DType::Float32);
    table.check();
    require(table.shape.size() == 2, "it packs no matrix");
    expect_packed(rule, 1, panels());
    Dims shape = rule.shape(0);
    shape.emplace_back(table.shape[0]);
    rule.set_shape(std::move(shape));
  }

  void bind(Binder& binder) const {
    const View given = binder.dense_input(0);
    const auto run = [given, p = panels()](const Frame& frame) {
      const Ints indices = Tensor{given.dtype, given.shape, frame.at(0), nullptr}.to_ints();
      parallel_for(std::ssize(indices), std::ssize(indices) * p.depth * 4, [&](int64_t i, int) {
        p.kernel->unpack_column(p.nth(frame.at(1)), checked_index(indices[i], p.columns),
                                frame.at(2) + i * p.depth);
      });
    };
    binder.emit({.kernel = "packed-gather",
                 .reads = {given, binder.input(1)},
                 .writes = {binder.output()},
                 .run = run});
  }
};

bool transposes_for_products(const Node* node) {
  return node->type == "Transpose" && permutation_of(node->attributes, 2) == Ints{1, 0} &&
         std::ranges::all_of(node->output()->users, [&](const Node* user) {
           return user->type == "MatMul" && user->inputs[0] != node->output();
         });
}

Value* lower(Builder& b, const Match& m) {
  const Tensor& table = m["table"]->constant();
  const auto& users = m["table"]->users;
  if (!is_float(m["table"]) || table.rank() != 2 || table.count() == 0 || users.size() != 2 ||
      normalize_axis(b.attributes.integer("axis", 0), 2) != 0 ||
      std::ranges::none_of(users, transposes_for_products)) {
    return nullptr;
  }
  const Layout turned = table.layout().transposed({1, 0});
  PackedGather node{{turned.shape}};
  Value* panels = b.constant(pack_floats(table, turned, node.table.operands));
  return build_node(b, node, {m["indices"], panels})[0];
}

const Registration registered({
    .nodes = {lowered<PackedGather>({2})},
    .node_rules = {{"tied-embedding", {"Gather($table, indices)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
