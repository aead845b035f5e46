#include "ops/core/call.h"

#include <algorithm>

#include "base/tensor/convert.h"
#include "ops/core/inference.h"

namespace graphkiln {

Call::Call(const Node& node, std::vector<Tensor> inputs, std::vector<Tensor> outputs,
           const RunBody* run_body, std::span<const int64_t> order)
    : node(node),
      attributes(node.attributes),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      run_body_(run_body),
      order_(order) {}

std::vector<Tensor> Call::run() {
  const auto empty = [](const Tensor& t) { return t.data != nullptr && t.count() == 0; };
  if (std::ranges::all_of(outputs_, empty)) return std::move(outputs_);
  if ((node.op->flags & Widens) == 0) {
    node.op->kernel(*this);
    return std::move(outputs_);
  }
  std::vector<Tensor> results = outputs_;
  for (Tensor& input : inputs_) {
    if (widened(input.dtype) != input.dtype) input = converted(input, widened(input.dtype));
  }
  for (Tensor& output : outputs_) {
    const DType wide = widened(output.dtype);
    if (wide != output.dtype && output.data != nullptr) output = Tensor::empty(wide, output.shape);
    output.dtype = wide;
  }
  node.op->kernel(*this);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].data == nullptr) {
      results[i] = converted(outputs_[i], results[i].dtype);
    } else if (results[i].data != outputs_[i].data) {
      convert(outputs_[i], results[i]);
    }
  }
  return results;
}

size_t Call::axis(int64_t fallback) const {
  return place_of(normalize_axis(attributes.integer("axis", fallback), in(0).rank()));
}

size_t Call::place_of(size_t axis) const {
  return order_.empty() ? axis : std::ranges::find(order_, axis) - order_.begin();
}

const Tensor& Call::allocate(size_t output, Shape shape) {
  Tensor& tensor = outputs_.at(output);
  if (tensor.data == nullptr) return tensor = Tensor::empty(tensor.dtype, std::move(shape));
  require(tensor.shape == shape, "its result has shape ", shape, " instead of ", tensor.shape);
  return tensor;
}

void Call::set(size_t output, const Tensor& value) {
  Tensor& tensor = outputs_.at(output);
  if (tensor.data == nullptr) {
    tensor = value.retained();
  } else {
    value.expect(tensor.dtype);
    convert(value, allocate(output, value.shape));
  }
}

std::vector<Tensor> Call::run_body(std::string_view attribute, std::vector<Tensor> inputs) const {
  return (*run_body_)(*attributes.get<Body>(attribute), std::move(inputs));
}

bool can_evaluate(const Node& node) {
  const Op& op = *node.op;
  return (op.kernel != nullptr || op.view != nullptr) && op.enter == nullptr &&
         (op.flags & Random) == 0;
}

std::vector<Tensor> evaluate(Inference& rule) {
  const Op& op = *rule.node.op;
  std::vector<Tensor> inputs(rule.input_count());
  std::vector<Tensor> outputs(rule.output_count());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (rule.has(i)) inputs[i] = rule.in(i).constant;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Fact& fact = rule.out(i);
    if (op.view != nullptr) {
      const Tensor& source = inputs[0];
      Layout layout = source.layout();
      op.view(rule, i, layout);
      const bool whole = layout.is_dense() && layout.count() == source.count();
      outputs[i] = whole ? source.reshaped(layout.shape) : source.gathered(layout);
    } else if (const auto shape = fact.concrete_shape()) {
      outputs[i] = Tensor::empty(fact.dtype, *shape);
    } else {
      outputs[i].dtype = fact.dtype;
    }
  }
  if (op.view != nullptr) return outputs;
  return Call(rule.node, std::move(inputs), std::move(outputs)).run();
}

}  // namespace graphkiln
