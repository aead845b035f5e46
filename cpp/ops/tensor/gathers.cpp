// Operators that read elements by index.

#include "base/system/cancellation.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/indexing.h"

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
  cancellable_for(std::ssize(picks),
                  [&](int64_t i) { picks[i] = checked_index(picks[i], split.length); });
  take(call.in(0), split, picks, call.out());
}

void infer_gather_elements(Inference& rule) {
  rule.out().shape = rule.in(1).shape;
  check_element_indices(rule);
}

void gather_elements(Call& call) {
  dispatch_storage(call.in(0).dtype, [&]<class T>() {
    const T* x = elements_of<T>(call.in(0));
    T* y = elements_of<T>(call.out());
    visit_indexed_elements(call.in(0).shape, call.in(1), call.axis(0),
                           [=](int64_t i, int64_t offset) { y[i] = x[offset]; });
  });
}

void infer_gather_nd(Inference& rule) {
  rule.set_shape(tuple_rows_shape(rule, rule.attributes.integer("batch_dims", 0)));
}

void gather_nd(Call& call) {
  const int64_t batch_axes = call.attributes.integer("batch_dims", 0);
  take_rows(call.in(0), tuple_rows(call.in(0).shape, call.in(1), batch_axes), call.out());
}

void infer_reverse_sequence(Inference& rule) {
  infer_same_shape(rule);
  rule.expect(1, Integers);
  const int64_t batch = rule.attributes.integer("batch_axis", 1);
  require((batch == 0 || batch == 1) && rule.attributes.integer("time_axis", 0) == 1 - batch,
          "one of its batch_axis and time_axis must be 0, and the other 1");
  require(rule.rank(0) >= 2, "its input needs at least 2 axes");
  unify(rule.shape(1, 1)[0], rule.shape(0)[batch], "its number of lengths and its batch size");
}

void reverse_sequence(Call& call) {
  const Shape& shape = call.in(0).shape;
  const int64_t batch_axis = call.attributes.integer("batch_axis", 1);
  const int64_t steps = shape[1 - batch_axis];
  const Ints strides{shape[1], 1};
  const Ints lengths = sequence_lengths(call.in(1), steps);
  IndexedRows rows{first_integers(shape[0] * shape[1]), AxisSplit(shape, 1).inner};
  cancellable_for(std::ssize(lengths), [&](int64_t item) {
    const auto row = [&](int64_t t) {
      return item * strides[batch_axis] + t * strides[1 - batch_axis];
    };
    check_cancelled_before(lengths[item]);
    cancellable_for(lengths[item],
                    [&](int64_t t) { rows.numbers[row(t)] = row(lengths[item] - 1 - t); });
  });
  take_rows(call.in(0), rows, call.out());
}

const Operators registered{
    {.name = "Gather", .inputs = {2}, .infer = infer_gather, .kernel = gather},
    {.name = "GatherElements",
     .inputs = {2},
     .infer = infer_gather_elements,
     .kernel = gather_elements},
    {.name = "GatherND", .inputs = {2}, .infer = infer_gather_nd, .kernel = gather_nd},
    {.name = "ReverseSequence",
     .inputs = {2},
     .infer = infer_reverse_sequence,
     .kernel = reverse_sequence},
};

}  // namespace
}  // namespace graphkiln
