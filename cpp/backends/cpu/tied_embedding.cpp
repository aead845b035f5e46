// A table that a product also reads, transposed, is held once: its rows are looked up among the
// product's packed columns.

#include <algorithm>

#include "backends/cpu/fusion.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/product.h"
#include "base/thread_pool.h"
#include "ops/axes.h"
#include "ops/indexing.h"

namespace graphkiln::cpu {
namespace {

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
  return b.op("graphkiln.PackedGather", {m["indices"], b.constant(pack_weights(table, turned))},
              {{"packed_from", turned.shape}});
}

void infer(Inference& rule) {
  rule.set_type(0, DType::Float32);
  const Shape matrix = packed_from(rule);
  require(matrix.size() == 2, "it packs no matrix");
  expect_packed(rule, packed_shape(Layout::dense(matrix)));
  Dims shape = rule.shape(0);
  shape.emplace_back(matrix[0]);
  rule.set_shape(std::move(shape));
}

void gather(Call& call) {
  const Shape& matrix = call.attributes.get<Ints>("packed_from");
  const Panels table{call.in(1).data, matrix[0], matrix[1], call.in(1).dtype == DType::BFloat16};
  const Ints indices = call.in(0).to_ints();
  parallel_ranges(std::ssize(indices), 16 * table.depth, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      unpack_column(table, checked_index(indices[i], table.columns),
                    call.out().as<float>() + i * table.depth);
    }
  });
}

const Lowerings lowerings{Pass::Nodes, {{"tied-embedding", {"Gather($table, indices)"}, lower}}};
const Operators operators{{.name = "graphkiln.PackedGather",
                           .inputs = {2},
                           .types = Integers,
                           .infer = infer,
                           .kernel = gather}};
const Restorable restorable{"graphkiln.PackedGather"};

}  // namespace
}  // namespace graphkiln::cpu
