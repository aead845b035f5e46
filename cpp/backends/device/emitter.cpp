#include "backends/device/emitter.h"

#include "backends/device/arrays.h"
#include "base/tensor/convert.h"

namespace graphkiln::device {
namespace {

Shape shape_or_stand_in(const Fact& fact) { return fact.shape ? to_shape(*fact.shape) : Shape{}; }

DType stored(DType dtype) {
  if (!is_plain(dtype)) unsupported("a device cannot hold ", dtype, " values");
  return dtype == DType::Bool ? DType::UInt8 : dtype;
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

const Tensor* Emitter::setting(size_t input) const {
  if (fact(input).constant) return &fact(input).constant;
  if (binder_ == nullptr) return nullptr;
  const Tensor* contents = binder_->contents(input);
  if (contents == nullptr) unsupported("its input ", input, " is computed during the run");
  return contents;
}

Shape Emitter::output_shape(size_t output) const { return shape_or_stand_in(output_fact(output)); }

DType Emitter::output_type(size_t output) const { return output_fact(output).dtype; }

Array Emitter::in(size_t input) {
  const DType dtype = fact(input).dtype;
  inputs_read_.insert(input);
  Array array = temporary(stored(dtype), shape(input));
  if (!rehearsing_) array = Array{binder_->device_input(input), this}.as(array.dtype);
  array = forwards(array);
  return widens && is(dtype, Numbers) ? cast(array, widened(dtype)) : array;
}

void Emitter::give(const Array& result, size_t output) {
  if (output >= node.outputs.size()) return;
  const DType dtype = output_type(output);
  const Array finished = cast(result, stored(dtype));
  if (!rehearsing_) binder_->set_output(output, reshaped(finished, output_shape(output)).as(dtype));
}

Array Emitter::temporary(DType dtype, const Shape& shape) {
  if (rehearsing_) return {{Layout::dense(shape), dtype, 0}, this};
  return {binder_->device_temporary(dtype, shape), this};
}

Array Emitter::constant(const Tensor& tensor) {
  if (rehearsing_) return temporary(tensor.dtype, tensor.shape);
  return {binder_->moved(binder_->constant(tensor), true), this};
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

bool Emitter::can(const char* name, DType operand, DType result) const {
  const auto found = findings_.find({name, operand, result});
  return found != findings_.end() && found->second.fault.empty();
}

void Emitter::call(const char* name, std::vector<Argument> arguments, std::vector<View> results) {
  const DType result = results[0].dtype;
  const DType operand = std::get<View>(arguments[name == std::string_view("Where") ? 1 : 0]).dtype;
  const auto found = findings_.find({name, operand, result});
  if (!can(name, operand, result)) {
    std::string what = cat(name, " (", operand, operand != result ? cat(" to ", result) : "", ")");
    if (found != findings_.end()) what += cat(", which ", found->second.fault, " in a trial");
    if (!rehearsing_) unsupported("it needs the InfiniOps operator ", what);
    missing_.insert(std::move(what));
  }
  if (rehearsing_ || results[0].count() == 0) return;
  for (const Argument& argument : arguments) {
    const auto* view = std::get_if<View>(&argument);
    if (view != nullptr && view->count() == 0) unsupported(name, " cannot take an empty tensor");
  }
  binder_->emit(
      operator_launch(queue_, name, found->second.slot, std::move(arguments), std::move(results)));
}

void Emitter::copy_rows(const View& from, const View& to) {
  if (!rehearsing_) binder_->emit(row_copy_launch(queue_, from, to));
}

Array Emitter::either(std::initializer_list<FunctionRef<Array()>> ways) {
  const bool was_rehearsing = std::exchange(rehearsing_, true);
  std::set<std::string> earlier = std::exchange(missing_, {});
  const auto* found = std::ranges::find_if(ways, [&](const auto& way) {
    way();
    return std::exchange(missing_, {}).empty();
  });
  rehearsing_ = was_rehearsing;
  missing_ = std::move(earlier);
  return (*(found != ways.end() ? found : ways.begin()))();
}

}  // namespace graphkiln::device
