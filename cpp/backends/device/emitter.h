#pragma once

#include <set>

#include "backends/device/launches.h"

namespace graphkiln::device {

class Emitter;

// A value on the device, while a node is being spelt out in operators. Bools are uint8 here.
struct Array : View {
  Emitter* emitter = nullptr;

  Array with(Layout layout) const { return {View::with(std::move(layout)), emitter}; }
  // The same bits as another type of the same size.
  Array as(DType type) const;
};

// What the trials found: by operator, operand type and result type.
struct Finding {
  int slot;
  std::string fault;  // empty if it works
};
using Findings = std::map<std::tuple<std::string, DType, DType>, Finding>;

// Spells one node out in a device's operators. Without a binder it only rehearses, to learn what
// the device lacks; sizes that are not known yet are then stand-ins, which need not agree.
class Emitter {
 public:
  Emitter(const Queue& queue, const Findings& findings, const Node& node, Binder* binder)
      : node(node),
        attributes(node.attributes),
        queue_(queue),
        findings_(findings),
        binder_(binder),
        rehearsing_(binder == nullptr) {}

  const Node& node;
  const Attributes& attributes;
  bool widens = false;  // inputs arrive in their `widened` types

  bool has(size_t input) const { return node.input(input) != nullptr; }
  const Fact& fact(size_t input) const;
  // An input's shape. If even its rank is unknown, this ends the rehearsal.
  const Dims& dims(size_t input) const;
  // The same in numbers; a scalar's if the rank is unknown.
  Shape shape(size_t input) const;
  size_t axis(int64_t fallback) const;
  // The contents of an input that says what to do; null only in a rehearsal.
  const Tensor* setting(size_t input) const;
  Shape output_shape(size_t output = 0) const;
  DType output_type(size_t output = 0) const;

  Array in(size_t input);
  // Makes this an output, in that output's type and shape.
  void give(const Array& result, size_t output = 0);

  Array temporary(DType dtype, const Shape& shape);
  Array constant(const Tensor& tensor);
  Array scalar(double number, DType dtype);
  // The int64 row numbers that `number` makes of an input's contents. It runs on the host, where a
  // bad index is an error and not a fault of the device.
  Array checked_indices(size_t input, int64_t count, std::function<Ints(const Tensor&)> number);

  bool can(const char* name, DType operand, DType result) const;
  bool can(const char* name, DType dtype) const { return can(name, dtype, dtype); }
  void call(const char* name, std::vector<Argument> arguments, std::vector<View> results);
  void copy_rows(const View& from, const View& to);

  // Takes the first way for which the device has everything, or else the first.
  Array either(std::initializer_list<FunctionRef<Array()>> ways);

  bool rehearsing() const { return rehearsing_; }
  // The operators that were called and do not work, described for the user.
  const std::set<std::string>& missing() const { return missing_; }
  // The inputs that were read on the device.
  const std::set<size_t>& inputs_read() const { return inputs_read_; }

  struct UnknownRank {};

 private:
  const Fact& output_fact(size_t output) const;

  const Queue& queue_;
  const Findings& findings_;
  Binder* binder_;
  bool rehearsing_;
  std::set<std::string> missing_;
  std::set<size_t> inputs_read_;
};

// A size in a rehearsal or for real.
inline int64_t size_or_stand_in(const Dim& dim) { return dim.is_constant() ? dim.value() : 1; }
Shape to_shape(const Dims& dims);

}  // namespace graphkiln::device
