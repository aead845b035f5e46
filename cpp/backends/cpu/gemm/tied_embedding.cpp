// A table that a product also reads, transposed, is held once: its rows are looked up among the
// product's packed columns.

#include <algorithm>

#include "backends/cpu/gemm/packing.h"
#include "backends/cpu/quantized/matmul_nbits.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/support/axes.h"
#include "ops/support/indexing.h"

namespace graphkiln::cpu {
namespace {

struct PackedGather {
  static constexpr std::string_view kType = "graphkiln.PackedGather";
  Packing table;

  void parameters(Parameters p) { table.parameters(p); }

  void infer(Inference& rule) const {
    rule.expect(0, Integers);
    rule.set_type(0, DType::Float32);
    table.check({Operands::F32xF32, Operands::F32xBF16, Operands::F32xF16, Operands::F32xQ4,
                 Operands::F32xQ8, Operands::Rounded16, Operands::Rounded8, Operands::PairedF32,
                 Operands::PairedBF16, Operands::PairedF16});
    require(table.shape.size() == 2, "it packs no matrix");
    expect_packed(rule, 1, table.panels());
    Dims shape = rule.shape(0);
    shape.emplace_back(table.shape[0]);
    rule.set_shape(std::move(shape));
  }

  void bind(Binder& binder) const {
    const View given = binder.dense_input(0);
    const auto run = [given, p = table.panels()](const Frame& frame) {
      const Ints indices = Tensor{given.dtype, given.shape, frame.at(0), nullptr}.to_ints();
      parallel_for(std::ssize(indices), std::ssize(indices) * p.depth * 4, [&](int64_t i, int) {
        float* const row = frame.at(2) + i * p.depth;
        // GatherBlockQuantized gives zeros for an index out of range.
        if (p.block > 0 && (indices[i] < -p.columns || indices[i] >= p.columns)) {
          std::fill_n(row, p.depth, 0.0F);
        } else {
          unpack_column(p.nth(frame.at(1)), checked_index(indices[i], p.columns), row);
        }
      });
    };
    // A profile counts only the columns that are looked up.
    const View all = binder.input(1);
    const int64_t columns = std::max(table.panels().columns, int64_t{1});
    const int64_t used = all.count() / columns * std::min(given.count(), columns);
    binder.emit({.kernel = "packed-gather",
                 .reads = {given, all.with(Layout::dense({used}))},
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
  // The product decides, so that both ask for the same panels.
  const Value* transposed = users[users[0] == &b.node ? 1 : 0]->output();
  const Precision precision =
      precision_of(transposed->users.empty() ? b.node : *transposed->users[0]);
  Value* panels = b.constant(pack_floats(table, turned, precision, node.table.operands, 1, true));
  return build_node(b, node, {m["indices"], panels})[0];
}

bool is_same_memory(const Value* a, const Value* b) {
  return a->constant() && a->constant().data == b->constant().data &&
         a->constant().count() == b->constant().count();
}

// Whether two optional inputs are constants with the same numbers, in any shapes and types.
bool has_same_numbers(const Value* a, const Value* b) {
  if (a == nullptr || b == nullptr) return a == b;
  const auto flat = [](const Tensor& t) {
    return converted(t, DType::Float32).reshaped({t.count()});
  };
  return a->constant() && b->constant() &&
         (a->fact.dtype == DType::UInt8) == (b->fact.dtype == DType::UInt8) &&
         (is_same_memory(a, b) || identical(flat(a->constant()), flat(b->constant())));
}

// The table is the product's codes under another shape, so no value of the graph links the two.
Value* lower_codes(Builder& b, const Match& m) {
  const Tensor& table = m["table"]->constant();
  if (table.dtype != DType::UInt8 || table.rank() != 2) return nullptr;
  const int64_t bits = b.attributes.integer("bits", 4);
  const auto product = std::ranges::find_if(b.graph.nodes, [&](const Node& node) {
    const Attributes& its = node.attributes;
    return node.type == "com.microsoft.MatMulNBits" && is_same_memory(node.inputs[1], m["table"]) &&
           can_pack_codes(node) && its.integer("bits", 4) == bits &&
           its.get<int64_t>("block_size") == b.attributes.integer("block_size", 128) &&
           its.get<int64_t>("N") == table.shape[0] &&
           its.get<int64_t>("K") * bits == table.shape[1] * 8 &&
           has_same_numbers(node.inputs[2], m["scales"]) &&
           has_same_numbers(node.input(3), m["zeros"]);
  });
  if (product == b.graph.nodes.end()) return nullptr;
  PackedGather node;
  Value* panels = b.constant(pack_codes(*product, node.table));
  Value* rows = build_node(b, node, {m["indices"], panels})[0];
  return is_float(m["scales"]) ? rows : b.cast(rows, m["scales"]->fact.dtype);
}

const Registration registered({
    .nodes = {lowered<PackedGather>({2})},
    .region_rules = {{"tied-quantized-embedding",
                      {"com.microsoft.GatherBlockQuantized($table, indices, $scales, zeros?)"},
                      lower_codes}},
    .node_rules = {{"tied-embedding", {"Gather($table, indices)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
