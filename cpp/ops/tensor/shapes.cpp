// Constants, and the operators from which exporters compute shapes.

#include <algorithm>

#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"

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

const Operators registered{
    {.name = "Constant", .inputs = {0}, .expand = expand_constant},
    {.name = "Shape", .infer = infer_shape},
    {.name = "Size", .infer = infer_size},
    {.name = "ConstantOfShape", .types = Integers, .expand = expand_constant_of_shape},
    // Stands for a body that cannot be right, and reports why if it is ever entered.
    {.name = "graphkiln.Fail",
     .inputs = {0},
     .outputs = {0, kMany},
     .flags = Random,
     .kernel = [](Call& call) { fail(call.attributes.get<std::string>("message")); }},
};

}  // namespace
}  // namespace graphkiln
