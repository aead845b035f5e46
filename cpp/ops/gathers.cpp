// Operators that read elements by index.

#include "ops/call.h"
#include "ops/indexing.h"
#include "ops/inference.h"

namespace graphkiln {
namespace {

void infer_gather(Inference& rule) {
  rule.expect(1, Integers);
  const size_t axis = rule.axis(0);
  Dims shape = rule.shape(0);
  shape.insert(shape.erase(shape.begin() + static_cast<int64_t>(axis)), rule.shape(1).begin(),
               rule.shape(1).end());
  rule.set_shape(std::move(shape));
  const auto& elements = rule.in(0).elements;
  const Tensor& indices = rule.in(1).constant;
  if (!elements || rule.rank(0) != 1 || !indices || indices.count() > Fact::kMostElements) return;
  Dims& picked = rule.out().elements.emplace();
  for (const int64_t index : indices.to_ints()) {
    picked.push_back((*elements)[checked_index(index, std::ssize(*elements))]);
  }
}

void gather(Call& call) {
  const AxisSplit split(call.in(0).shape, call.axis(0));
  Ints picks = call.in(1).to_ints();
  for (int64_t& pick : picks) pick = checked_index(pick, split.length);
  take(call.in(0), split, picks, call.out());
}

void take_rows(Call& call, const Rows& rows) {
  const Shape matrix{call.in(0).count() / rows.length, rows.length};
  take(call.in(0), {matrix, 0}, rows.numbers, call.out());
}

void infer_gather_elements(Inference& rule) {
  rule.out().shape = rule.in(1).shape;
  check_element_indices(rule);
}

void gather_elements(Call& call) {
  take_rows(call, element_rows(call.in(0).shape, call.in(1), call.axis(0)));
}

void infer_gather_nd(Inference& rule) {
  rule.set_shape(tuple_rows_shape(rule, rule.attributes.integer("batch_dims", 0)));
}

void gather_nd(Call& call) {
  const int64_t batch_axes = call.attributes.integer("batch_dims", 0);
  take_rows(call, tuple_rows(call.in(0).shape, call.in(1), batch_axes));
}

const Operators registered{
    {.name = "Gather", .inputs = {2}, .infer = infer_gather, .kernel = gather},
    {.name = "GatherElements",
     .inputs = {2},
     .infer = infer_gather_elements,
     .kernel = gather_elements},
    {.name = "GatherND", .inputs = {2}, .infer = infer_gather_nd, .kernel = gather_nd},
};

}  // namespace
}  // namespace graphkiln
