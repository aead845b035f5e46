#include "backends/device/emitter.h"

#include <numeric>

#include "backends/device/arrays.h"
#include "base/tensor/convert.h"

namespace graphkiln::device {
namespace {

Shape shape_or_stand_in(const Fact& fact) { return fact.shape ? to_shape(*fact.shape) : Shape{}; }

DType stored(DType dtype) {
  if (!is_plain(dtype)) unsupported("a device cannot hold ", dtype, " values");
  return dtype == DType::Bool ? DType::UInt8 : dtype;
}

// An operator that does not work, for the user.
std::string described(const char* name, DType operand, DType result, const Finding* found) {
  std::string text = cat(name, " (", operand, operand != result ? cat(" to ", result) : "", ")");
  if (found == nullptr) return text;
  text += cat(", which ", found->fault, " in a trial");
  // The fault is worded in graphkiln/devices/trials.py.
  return found->fault == "lost precision" ? text + " (precision=\"16-bit\" allows that)" : text;
}

}  // namespace

Shape to_shape(const Dims& dims) {
  Shape shape;
  for (const Dim& dim : dims) shape.push_back(size_or_stand_in(dim));
  return shape;
}

Array Array::as(DType type) const {
  Array result = *this;
  result.dtype = type;
  return result;
}

const Fact& Emitter::fact(size_t input) const {
  require(has(input), "its input ", input, " is missing");
  return binder_ != nullptr ? binder_->in(input) : node.input(input)->fact;
}

const Fact& Emitter::output_fact(size_t output) const {
  return binder_ != nullptr ? binder_->out(output) : node.outputs.at(output)->fact;
}

const Dims& Emitter::dims(size_t input) const {
  if (!fact(input).shape) throw UnknownRank{};
  return *fact(input).shape;
}

Shape Emitter::shape(size_t input) const { return shape_or_stand_in(fact(input)); }

size_t Emitter::axis(int64_t fallback) const {
  return normalize_axis(attributes.integer("axis", fallback), dims(0).size());
}

const Tensor* Emitter::contents(size_t input) const {
  if (fact(input).constant) return &fact(input).constant;
  return binder_ != nullptr ? binder_->contents(input) : nullptr;
}

const Tensor* Emitter::setting(size_t input) const {
  const Tensor* known = contents(input);
  if (known == nullptr && binder_ != nullptr)
    unsupported("its input ", input, " is computed during the run");
  return known;
}

Shape Emitter::output_shape(size_t output) const { return shape_or_stand_in(output_fact(output)); }

DType Emitter::output_type(size_t output) const { return output_fact(output).dtype; }

Array Emitter::in(size_t input) {
  const Array array = in_own_type(input);
  return widens && is(fact(input).dtype, Numbers) ? cast(array, widened(array.dtype)) : array;
}

Array Emitter::in_own_type(size_t input) {
  const DType dtype = fact(input).dtype;
  inputs_read_.insert(input);
  Array array = temporary(stored(dtype), shape(input));
  if (!rehearsing_) array = Array{binder_->device_input(input), this}.as(array.dtype);
  return forwards(array);
}

void Emitter::give(const Array& result, size_t output) {
  if (output >= node.outputs.size()) return;
  const DType dtype = output_type(output);
  const Array finished = cast(result, stored(dtype));
  if (!rehearsing_) binder_->set_output(output, reshaped(finished, output_shape(output)).as(dtype));
}

Array Emitter::temporary(DType dtype, const Shape& shape, const Ints& order) {
  const Layout layout = Layout::dense(shape, order);
  if (!is_binding()) return {{layout, dtype, next_scratch_++}, this};
  return {binder_->device_temporary(dtype, shape).with(layout), this};
}

Array Emitter::constant(const Tensor& tensor) {
  if (!is_binding()) return temporary(tensor.dtype, tensor.shape);
  return {binder_->moved(binder_->constant(tensor), true), this};
}

Array Emitter::count_up(int64_t count, int64_t first) {
  if (!is_binding()) return temporary(DType::Int64, {count});
  const Tensor numbers = Tensor::empty(DType::Int64, {count});
  std::iota(numbers.as<int64_t>(), numbers.as<int64_t>() + count, first);
  return constant(numbers);
}

Array Emitter::scalar(double number, DType dtype) {
  if (rehearsing_) return temporary(dtype, {});
  const bool whole = is(dtype, Integers);  // so that -1 wraps in an unsigned type
  return constant(converted(
      whole ? Tensor::scalar(static_cast<int64_t>(number)) : Tensor::scalar(number), dtype));
}

Array Emitter::checked_indices(size_t input, int64_t count,
                               std::function<Ints(const Tensor&)> number) {
  if (rehearsing_) return temporary(DType::Int64, {count});
  if (fact(input).constant) return constant(Tensor::of(number(fact(input).constant)));
  const View given = binder_->dense_input(input);
  const View checked = binder_->temporary(DType::Int64, {count});
  binder_->emit({.kernel = "check indices",
                 .reads = {given},
                 .writes = {checked},
                 .run = [given, number = std::move(number)](const Frame& frame) {
                   const Tensor indices{given.dtype, given.shape, frame.operands[0], nullptr};
                   std::ranges::copy(number(indices), frame.at<int64_t>(1));
                 }});
  return {binder_->moved(checked, true), this};
}

void Emitter::forbid(const Array& flag, const char* message) {
  if (rehearsing_) return;
  binder_->emit(
      {.kernel = "check",
       .reads = {binder_->moved(flag, false)},
       .run = [message](const Frame& frame) { require(*frame.at<uint8_t>(0) == 0, message); }});
}

bool Emitter::can(const char* name, DType operand, DType result) const {
  const Finding* found = findings_.find(name, operand, result);
  return found != nullptr && !found->slots.empty();
}

void Emitter::call(const char* name, const std::vector<Argument>& arguments,
                   const std::vector<View>& results, int64_t products) {
  const bool second_counts = results.empty() || name == std::string_view("Where");
  const View& first = std::get<View>(arguments[second_counts ? 1 : 0]);
  const View& result = results.empty() ? first : results[0];
  const Finding* found = findings_.find(name, first.dtype, result.dtype);
  if (found == nullptr || found->slots.empty()) {
    std::string what = described(name, first.dtype, result.dtype, found);
    if (!rehearsing_) unsupported("it needs the InfiniOps operator ", what);
    missing_.insert(std::move(what));
    return;
  }
  if (takes_every_route) called_.insert(name);
  if (rehearsing_ || result.count() == 0) return;
  for (const Argument& argument : arguments) {
    const auto* view = std::get_if<View>(&argument);
    if (view != nullptr && view->count() == 0) unsupported(name, " cannot take an empty tensor");
  }
  const auto launch_in = [&](int slot) {
    Launch launch = operator_launch(*queue_, name, slot, arguments, results);
    if (results.empty()) launch.writes = {result};
    launch.flops = 2 * products;
    return launch;
  };
  emit(launch_in(fastest_slot(name, found->slots, products, launch_in)));
}

void Emitter::copy_rows(const View& from, const View& to) {
  if (!rehearsing_) emit(row_copy_launch(*queue_, from, to));
}

void Emitter::emit(Launch launch) {
  timed_ != nullptr ? timed_->push_back(std::move(launch)) : binder_->emit(std::move(launch));
}

}  // namespace graphkiln::device
