// Operators that pick, replace and join elements.

#include "ops/support/indexing.h"

#include "backends/device/lowering.h"
#include "ops/core/call.h"

namespace graphkiln::device {
namespace {

// A list of `count` slices along an axis, by the numbers that `number` makes of the second input.
Array pick(Emitter& e, const Array& x, size_t axis, int64_t count,
           const std::function<Ints(const Tensor&)>& number) {
  const Tensor& known = e.fact(1).constant;
  const bool is_short = known && known.count() <= Fact::kMostElements;
  if (is_short) return take(x, axis, e.rehearsing() ? Ints{0} : number(known));
  return take(x, axis, e.checked_indices(1, count, number));
}

void gather(Emitter& e) {
  const size_t axis = e.axis(0);
  const Array x = e.in(0);
  e.give(pick(e, x, axis, count_of(e.shape(1)), [size = x.shape[axis]](const Tensor& indices) {
    Ints picks = indices.to_ints();
    for (int64_t& index : picks) index = checked_index(index, size);
    return picks;
  }));
}

void gather_elements(Emitter& e) {
  const size_t axis = e.axis(0);
  const Array x = e.in(0);
  e.give(pick(e, reshaped(x, {x.count()}), 0, count_of(e.shape(1)),
              [shape = x.shape, axis](const Tensor& indices) {
                return element_rows(shape, indices, axis).numbers;
              }));
}

void gather_tuples(Emitter& e) {
  const int64_t batch_axes = e.attributes.integer("batch_dims", 0);
  const size_t rank = e.dims(0).size();
  const Array x = e.in(0);
  const Shape tuples = to_shape(e.dims(1));
  const std::span shape = x.shape;
  const size_t picked = std::min<size_t>(batch_axes + tuples.back(), rank);
  const Array rows = reshaped(x, {count_of(shape.first(picked)), count_of(shape.subspan(picked))});
  e.give(pick(e, rows, 0, count_of(std::span(tuples).first(tuples.size() - 1)),
              [shape = x.shape, batch_axes](const Tensor& indices) {
                return tuple_rows(shape, indices, batch_axes).numbers;
              }));
}

// Each row of the result is picked from the data or from the updates.
void scatter_tuples(Emitter& e) {
  if (e.attributes.text("reduction", "none") != "none")
    unsupported("a device does not reduce in ScatterND");
  const Shape shape = to_shape(e.dims(0));
  const Shape tuples = to_shape(e.dims(1));
  const int64_t rows =
      count_of(std::span(shape).first(std::min<size_t>(tuples.back(), shape.size())));
  const int64_t updates = count_of(std::span(tuples).first(tuples.size() - 1));
  const Array x = e.in(0);
  if (x.count() == 0) return e.give(x);
  const int64_t length = x.count() / rows;
  const Array both = e.temporary(x.dtype, {rows + updates, length});
  copy(x, reshaped(slice(both, 0, 0, rows), shape));
  copy(reshaped(e.in(2), {updates, length}), slice(both, 0, rows, updates));
  e.give(take(both, 0, e.checked_indices(1, rows, [shape, rows](const Tensor& indices) {
    Ints picks = axes_between(0, rows);
    int64_t update = rows;
    for (const int64_t row : tuple_rows(shape, indices, 0).numbers) picks[row] = update++;
    return picks;
  })));
}

void concat(Emitter& e) {
  const size_t axis = e.axis(0);
  for (size_t i = 0; i < e.node.inputs.size(); ++i) e.dims(i);
  const Array y = e.temporary(e.in(0).dtype, e.output_shape());
  int64_t start = 0;
  for (size_t i = 0; i < e.node.inputs.size(); ++i) {
    const Array part = e.in(i);
    copy(part, slice(y, axis, start, part.shape[axis]));
    start += part.shape[axis];
  }
  e.give(y);
}

// Its inputs decide its shape, so it is a constant of the binding like the sizes they come from.
void range(Emitter& e) {
  if (e.rehearsing()) return;
  Call call(e.node, {*e.setting(0), *e.setting(1), *e.setting(2)},
            {Tensor::empty(e.output_type(), e.output_shape())});
  e.give(e.constant(call.run()[0]));
}

void triangle(Emitter& e) {
  const Tensor* given = e.has(1) ? e.setting(1) : nullptr;
  const Shape shape = to_shape(e.dims(0));
  const int64_t rows = shape.at(shape.size() - 2);
  const int64_t diagonal = std::clamp(given != nullptr ? given->to_int() : 0, -rows, shape.back());
  const char* name = e.attributes.flag("upper", true) ? "Triu" : "Tril";
  const Array input = e.in(0);
  const Array x = carried_by(name, dense(input));
  const Array y = e.temporary(x.dtype, shape);
  e.call(name, {x, diagonal}, {y});
  e.give(y.as(input.dtype));
}

const Lowerings registered{
    {"Gather", gather},
    {"GatherElements", gather_elements},
    {"GatherND", gather_tuples},
    {"Concat", concat},
    {"Range", range},
    {"Trilu", triangle, false, 1},
    {"ScatterND", scatter_tuples},
};

}  // namespace
}  // namespace graphkiln::device
