// Constants, and the operators from which exporters compute shapes.

#include <algorithm>

#include "base/copy.h"
#include "ops/builder.h"
#include "ops/call.h"
#include "ops/inference.h"

namespace graphkiln {
namespace {

void expand_constant(Builder& b) {
  const auto as_tensor = []<class T>(const T& value) -> Tensor {
    if constexpr (std::is_same_v<T, Tensor>) {
      return value;
    } else if constexpr (dtype_of<T> != DType::Undefined) {
      return Tensor::scalar(value);
    } else if constexpr (std::is_same_v<T, Body>) {
      fail("its value is a graph");
    } else {
      return Tensor::of(value);
    }
  };
  const auto entry = std::ranges::find_if(b.attributes, [](const Attributes::Entry& e) {
    return e.name.starts_with("value") || e.name == "sparse_value";
  });
  require(entry != b.attributes.end(), "it has no value");
  b.replace(b.constant(std::visit(as_tensor, entry->value)));
}

void infer_shape(Inference& rule) {
  rule.set_type(0, DType::Int64);
  rule.set_shape(unknown_dims(1));
  const Dims& shape = rule.shape(0);
  const int64_t rank = std::ssize(shape);
  const auto bound = [&](std::string_view name, int64_t fallback) {
    const int64_t index = rule.attributes.integer(name, fallback);
    return std::clamp<int64_t>(index < 0 ? index + rank : index, 0, rank);
  };
  const int64_t start = bound("start", 0);
  const int64_t end = std::max(start, bound("end", rank));
  rule.set_shape({end - start});
  rule.out().elements = Dims(shape.begin() + start, shape.begin() + end);
}

void infer_size(Inference& rule) {
  rule.set_type(0, DType::Int64);
  rule.set_shape({});
  rule.out().elements = Dims{product(rule.shape(0))};
}

void expand_constant_of_shape(Builder& b) {
  const Tensor fill =
      b.attributes.has("value") ? b.attributes.get<Tensor>("value") : Tensor::scalar(0.0F);
  b.replace(b.op("Expand", {b.constant(fill.reshaped({})), b.in(0)}));
}

void infer_concat(Inference& rule) {
  for (size_t i = 1; i < rule.input_count(); ++i) rule.expect_same_types(0, i);
  Dims shape = rule.shape(0);
  const size_t axis = normalize_axis(rule.attributes.get<int64_t>("axis"), shape.size());
  auto elements = axis == 0 ? rule.in(0).elements : std::nullopt;
  for (size_t i = 1; i < rule.input_count(); ++i) {
    const Dims& next = rule.shape(i, shape.size());
    for (size_t a = 0; a < shape.size(); ++a) {
      require(a == axis || !differ(shape[a], next[a]), "cannot join shapes ", rule.shape(0),
              " and ", next, " on axis ", axis);
      shape[a] = a == axis ? shape[a] + next[a] : unify(shape[a], next[a], "sizes");
    }
    const auto& more = rule.in(i).elements;
    if (!more) elements.reset();
    if (elements) elements->insert(elements->end(), more->begin(), more->end());
  }
  rule.set_shape(std::move(shape));
  rule.out().elements = std::move(elements);
}

void concat(Call& call) {
  const size_t axis = call.axis(0);
  Layout part = call.out().layout();
  for (size_t i = 0; i < call.input_count(); ++i) {
    const Tensor& input = call.in(i);
    part.shape = input.shape;
    StridedCopy(input.dtype, input.layout(), part)(input.data, call.out().data);
    part.offset += input.shape[axis] * part.strides[axis];
  }
}

const Operators registered{
    {.name = "Constant", .inputs = {0}, .expand = expand_constant},
    {.name = "Shape", .infer = infer_shape},
    {.name = "Size", .infer = infer_size},
    {.name = "ConstantOfShape", .types = Integers, .expand = expand_constant_of_shape},
    {.name = "Concat", .inputs = {1, kMany}, .infer = infer_concat, .kernel = concat},
    // Stands for a body that cannot be right, and reports why if it is ever entered.
    {.name = "graphkiln.Fail",
     .inputs = {0},
     .outputs = {0, kMany},
     .flags = Random,
     .kernel = [](Call& call) { fail(call.attributes.get<std::string>("message")); }},
};

}  // namespace
}  // namespace graphkiln
