#include "runtime/execute/model.h"

#include <algorithm>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/tensor/copy.h"
#include "base/tensor/sequence.h"
#include "ops/attention/cache_update.h"
#include "runtime/memory/memory_check.h"
#include "runtime/memory/undo_log.h"

namespace graphkiln {
namespace {

constexpr size_t kMostShapesListed = 8;
constexpr size_t kMostVariants = 8;

std::string declared_shape(const std::vector<ValueInfo::Axis>& axes) {
  std::string text;
  for (const auto& [size, label] : axes) {
    const std::string name = quote(label.empty() ? "?" : label);
    text += cat(text.empty() ? "" : ", ", size >= 0 ? cat(size) : name.substr(1, name.size() - 2));
  }
  return cat("(", text, axes.size() == 1 ? ",)" : ")");
}

// As in ONNX Runtime, an input that is declared as a scalar may have axes of size one.
void take_as_scalar(const ValueInfo& info, Slot& slot) {
  Tensor& tensor = slot.tensor;
  if (!info.shape || !info.shape->empty() || !is(tensor.dtype, Tensors)) return;
  if (tensor.count() == 1 && slot.capacity.empty()) tensor.shape.clear();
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
    for (const Tensor& item : Sequence::in(tensor).items()) {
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
std::string explain(const Signature& signature, const std::vector<Slot>& inputs,
                    std::string_view failure) {
  std::map<std::string_view, std::pair<size_t, int64_t>> first_with_label;
  std::string shapes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueInfo& info = signature.inputs[i];
    const Shape& shape = inputs[i].tensor.shape;
    if (!is(inputs[i].tensor.dtype, Tensors)) continue;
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
  if (!tensor) return tensor;
  if (tensor.dtype == DType::Map) return tensor;  // it reaches the caller as a copy, in a dict
  if (!is(tensor.dtype, Containers)) {
    if (tensor.owner.use_count() != 1) tensor = tensor.clone();
    Budget::discharge(tensor.owner);
    return tensor;
  }
  const Sequence& sequence = Sequence::in(tensor);
  if (sequence.size() > 0 && sequence[0].dtype == DType::Map) return tensor;
  std::vector<Tensor> items = sequence.items();
  const DType dtype = std::exchange(tensor, {}).dtype;
  for (Tensor& item : items) item = exclusive(std::move(item));
  return Tensor::container(dtype, std::move(items));
}

Program::Setting setting_for(std::shared_ptr<const Backend> backend) {
  // A device replays steps where no check sees them.
  const size_t margin = backend->device() == nullptr ? margin_from_environment() : 0;
  return {std::move(backend), std::make_shared<ArenaPool>(), margin};
}

// The memory of a tensor that others may share.
struct Extent {
  explicit Extent(const Tensor& tensor) {
    if (!tensor || !is_plain(tensor.dtype)) return;
    begin = reinterpret_cast<uintptr_t>(tensor.data);
    end = begin + tensor.bytes();
  }
  bool operator()(const Extent& other) const { return begin < other.end && other.begin < end; }

  uintptr_t begin = 0, end = 0;
};

std::vector<Extent> extents_of(const std::vector<Slot>& slots) {
  std::vector<Extent> extents;
  for (const Slot& slot : slots) extents.emplace_back(slot.tensor);
  return extents;
}

// The destinations that a run may write while it still reads its inputs.
std::vector<Tensor> safe_destinations(const Signature& signature, const std::vector<Slot>& inputs,
                                      std::span<const Tensor> destinations) {
  if (destinations.empty()) return {};
  const std::vector<Extent> read = extents_of(inputs);
  std::vector<Extent> written;
  std::vector<Tensor> safe(destinations.size());
  for (size_t i = 0; i < destinations.size(); ++i) {
    const Extent overlaps(destinations[i]);
    if (const auto other = std::ranges::find_if(written, overlaps); other != written.end()) {
      raise(Fault::Input,
            cat("the arrays for outputs ", quote(signature.outputs[other - written.begin()].name),
                " and ", quote(signature.outputs[i].name), " overlap"));
    }
    written.push_back(overlaps);
    if (std::ranges::none_of(read, overlaps)) safe[i] = destinations[i];
  }
  return safe;
}

// A cache whose past is also the destination of its present is state, for one run.
void add_shared_caches(const Graph& graph, const std::vector<Slot>& inputs,
                       std::span<const Tensor> destinations, RequestedOutputs& requested) {
  if (destinations.empty()) return;
  const std::vector<Extent> read = extents_of(inputs);
  for (size_t output = 0; output < destinations.size(); ++output) {
    const Tensor& present = destinations[output];
    const Node* node = graph.outputs()[output]->producer;
    if (!present || node == nullptr || !caches::is_update(*node)) continue;
    const auto input = std::ranges::find(graph.inputs, node->inputs[0]) - graph.inputs.begin();
    if (input == std::ssize(inputs)) continue;
    const Tensor& past = inputs[input].tensor;
    if (past.data == present.data && past.dtype == present.dtype && past.shape == present.shape &&
        std::ranges::count_if(read, Extent(past)) == 1)
      requested.state.emplace_back(output, input);
  }
}

// Takes out the results that are in their destinations already.
void check_destinations(const Signature& signature, std::vector<Slot>& results,
                        std::span<const Tensor> destinations) {
  for (size_t i = 0; i < destinations.size(); ++i) {
    const Tensor& destination = destinations[i];
    const Tensor& result = results[i].tensor;
    if (!destination) continue;
    if (result.dtype != destination.dtype || result.shape != destination.shape) {
      raise(Fault::Input, cat("output ", quote(signature.outputs[i].name), " is ", result.dtype,
                              " of shape ", result.shape, ", but its array is ", destination.dtype,
                              " of shape ", destination.shape));
    }
    if (result.data == destination.data) results[i] = {};
  }
}

}  // namespace

Tensor Model::exclusive_on_device(Slot value) const {
  if (!value.capacity.empty()) value = {value.copy()};
  const Tensor& tensor = value.tensor;
  const bool is_there = Device::of(tensor) != nullptr;
  if (is_there && tensor.owner.use_count() == 1 && !Device::is_lent(tensor)) return tensor;
  const std::shared_ptr<void> memory = setting_.pool->allocate_on(*device(), tensor.bytes());
  if (tensor.count() > 0 && is_there)
    device()->copy_bytes(memory.get(), tensor.data, tensor.bytes());
  if (tensor.count() > 0 && !is_there) device()->upload(memory.get(), tensor.data, tensor.bytes());
  return {tensor.dtype, tensor.shape, memory.get(), memory};
}

std::vector<Tensor> Model::handed_over(std::vector<Slot> values, bool on_device) const {
  std::vector<Tensor> tensors(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    Slot& value = values[i];
    if (!value.tensor) continue;
    if (on_device && is_plain(value.tensor.dtype)) {
      tensors[i] = exclusive_on_device(std::move(value));
    } else {
      const bool is_ready = value.capacity.empty() && Device::of(value.tensor) == nullptr;
      tensors[i] = exclusive(is_ready ? std::move(value.tensor) : value.copy());
    }
  }
  if (on_device) device()->synchronize();
  return tensors;
}

Model::Model(Imported lowered, std::shared_ptr<const Backend> backend, int threads)
    : signature_(std::move(lowered.signature)),
      threads_(threads),
      graph_(std::move(lowered.graph)),
      setting_(setting_for(std::move(backend))),
      program_(graph_, setting_) {}

std::shared_ptr<const Program> Model::program_for(const RequestedOutputs& requested) const {
  const std::scoped_lock lock(mutex_);
  auto found = std::ranges::find(variants_, requested, &decltype(variants_)::value_type::first);
  if (found == variants_.end()) {
    auto program = std::make_shared<const Program>(graph_, setting_, requested);
    if (variants_.size() == kMostVariants) variants_.pop_back();
    found = variants_.emplace(variants_.end(), requested, std::move(program));
  }
  variants_.splice(variants_.begin(), variants_, found);
  return variants_.front().second;
}

std::vector<Slot> Model::execute(const Program& program, std::vector<Slot>& inputs,
                                 RunOptions options, UndoLog& undo,
                                 std::span<const Tensor> destinations) const {
  options.undo = &undo;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].tensor) inputs[i].tensor = signature_.defaults[i];
    take_as_scalar(signature_.inputs[i], inputs[i]);
    check_input(signature_.inputs[i], inputs[i].tensor);
  }
  try {
    return program.run(inputs, options, safe_destinations(signature_, inputs, destinations));
  } catch (const Error& error) {
    if (error.fault() != Fault::Model) throw;
    raise(Fault::Input, explain(signature_, inputs, error.what()));
  }
}

std::vector<Tensor> Model::run(std::vector<Tensor> inputs, const RunOptions& options,
                               RequestedOutputs requested,
                               std::span<const Tensor> destinations) const {
  const Scope scope{*this};
  std::vector<Slot> slots(signature_.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) slots.at(i).tensor = std::move(inputs[i]);
  if (device() == nullptr) add_shared_caches(*graph_, slots, destinations, requested);
  UndoLog undo;
  const auto variant = requested == RequestedOutputs{} ? nullptr : program_for(requested);
  std::vector<Slot> results =
      execute(variant ? *variant : program_, slots, options, undo, destinations);
  if (options.plan != nullptr) return {};
  results.resize(signature_.outputs.size());
  check_destinations(signature_, results, destinations);
  // Results may be views of inputs that a destination overlaps, so they are detached first.
  std::vector<Tensor> outputs = handed_over(std::move(results), !requested.resident.empty());
  for (size_t i = 0; i < destinations.size(); ++i) {
    if (!destinations[i] || !outputs[i]) continue;
    const Tensor result = std::exchange(outputs[i], {});
    copy_elements(result.dtype, result.data, destinations[i].data, result.count());
  }
  undo.commit();
  return outputs;
}

void Model::trim() const {
  program_.trim();
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [requested, program] : variants_) program->trim();
    std::erase_if(variants_, [](const auto& variant) { return variant.second.use_count() == 1; });
  }
  setting_.pool->trim();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace graphkiln
