#include "runtime/model.h"

#include <algorithm>

#include "base/thread_pool.h"

namespace graphkiln {
namespace {

constexpr size_t kMostShapesListed = 8;

std::string declared_shape(const std::vector<ValueInfo::Axis>& axes) {
  std::string text;
  for (const auto& [size, label] : axes) {
    const std::string name = quote(label.empty() ? "?" : label);
    text += cat(text.empty() ? "" : ", ", size >= 0 ? cat(size) : name.substr(1, name.size() - 2));
  }
  return cat("(", text, axes.size() == 1 ? ",)" : ")");
}

void check_input(const ValueInfo& info, const Tensor& tensor) {
  const auto refuse = [&](const auto&... parts) {
    raise(Fault::Input, cat("input ", quote(info.name), parts...));
  };
  if (!tensor) return info.optional ? void() : refuse(" is missing");
  if (info.dtype == DType::Undefined) return;
  if (tensor.dtype != info.dtype)
    refuse(" has type ", tensor.dtype, ", but the model takes ", info.dtype);
  if (tensor.dtype == DType::Sequence && info.item != DType::Undefined) {
    for (const Tensor& item : tensor.items()) {
      if (item.dtype != info.item)
        refuse(" holds ", item.dtype, ", but the model takes ", info.item);
    }
  }
  if (is(tensor.dtype, Containers) || !info.shape) return;
  const auto allows = [](const ValueInfo::Axis& axis, int64_t size) {
    return axis.size < 0 || axis.size == size;
  };
  if (!std::ranges::equal(*info.shape, tensor.shape, allows)) {
    refuse(" has shape ", tensor.shape, ", but the model takes ", declared_shape(*info.shape));
  }
}

// Tells a failure deep in the graph in terms of the inputs. Axes that share a label and differ in
// size are the likely cause.
std::string explain(const Signature& signature, const std::vector<Tensor>& inputs,
                    std::string_view failure) {
  std::map<std::string_view, std::pair<size_t, int64_t>> first_with_label;
  std::string shapes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueInfo& info = signature.inputs[i];
    const Shape& shape = inputs[i].shape;
    if (!is(inputs[i].dtype, Tensors)) continue;
    if (i < kMostShapesListed)
      shapes += cat(shapes.empty() ? "" : ", ", quote(info.name), " ", shape);
    if (i == kMostShapesListed) shapes += ", ...";
    for (size_t axis = 0; info.shape && axis < std::min(info.shape->size(), shape.size()); ++axis) {
      const std::string& label = (*info.shape)[axis].label;
      const auto [other, size] = first_with_label.try_emplace(label, i, shape[axis]).first->second;
      if (label.empty() || other == i || size == shape[axis]) continue;
      return cat("input ", quote(info.name), " has shape ", shape, ", but its axis ", axis, " is ",
                 quote(label), ", which is ", size, " in ", quote(signature.inputs[other].name),
                 ". ", failure);
    }
  }
  return shapes.empty() ? cat(failure) : cat(failure, " (inputs: ", shapes, ")");
}

// Copies whatever someone else can still see.
Tensor exclusive(Tensor tensor) {
  if (tensor.dtype == DType::Map) return tensor;  // it reaches the caller as a copy, in a dict
  if (!is(tensor.dtype, Containers)) return tensor.owner.use_count() == 1 ? tensor : tensor.clone();
  std::vector<Tensor> items = tensor.items();
  const DType dtype = std::exchange(tensor, {}).dtype;
  for (Tensor& item : items) item = exclusive(std::move(item));
  return Tensor::container(dtype, std::move(items));
}

}  // namespace

Model::Model(Imported lowered, std::shared_ptr<const Backend> backend, int threads)
    : signature_(std::move(lowered.signature)),
      threads_(threads),
      graph_(std::move(lowered.graph)),
      program_(graph_, std::move(backend)) {}

std::vector<Tensor> Model::run(std::vector<Tensor> inputs, const RunOptions& options) const {
  inputs.resize(signature_.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) inputs[i] = signature_.defaults[i];
    check_input(signature_.inputs[i], inputs[i]);
  }
  const ThreadLimit limit(threads_);
  try {
    std::vector<Tensor> outputs = program_.run(inputs, options);
    for (Tensor& output : outputs) output = exclusive(std::move(output));
    return outputs;
  } catch (const Error& error) {
    if (error.fault() != Fault::Model) throw;
    raise(Fault::Input, explain(signature_, inputs, error.what()));
  }
}

}  // namespace graphkiln
