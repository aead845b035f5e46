#pragma once

#include <set>

#include "backends/device/findings.h"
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

// One way to compute something. It returns no array if it does not suit the operands.
using Route = FunctionRef<Array()>;
using Routes = std::initializer_list<Route>;

// Spells one node out in a device's operators. Without a binder it only rehearses, to learn what
// the device lacks; sizes that are not known yet are then stand-ins, which need not agree.
class Emitter {
 public:
  Emitter(const Queue& queue, const Findings& findings, const Node& node, Binder* binder)
      : node(node),
        attributes(node.attributes),
        queue_(&queue),
        findings_(findings),
        binder_(binder),
        rehearsing_(binder == nullptr) {}
  Emitter(const Findings& findings, const Node& node)
      : node(node), attributes(node.attributes), findings_(findings) {}

  const Node& node;
  const Attributes& attributes;
  bool widens = false;             // inputs arrive in their `widened` types
  bool takes_every_route = false;  // of `fastest`, in a rehearsal

  bool has(size_t input) const { return node.input(input) != nullptr; }
  const Fact& fact(size_t input) const;
  // An input's shape. If even its rank is unknown, this ends the rehearsal.
  const Dims& dims(size_t input) const;
  // The same in numbers; a scalar's if the rank is unknown.
  Shape shape(size_t input) const;
  size_t axis(int64_t fallback) const;
  // The contents of an input, if they are known ahead of the run. The node is then bound to them.
  const Tensor* contents(size_t input) const;
  // The contents of an input that says what to do; null only in a rehearsal.
  const Tensor* setting(size_t input) const;
  Shape output_shape(size_t output = 0) const;
  DType output_type(size_t output = 0) const;

  Array in(size_t input);
  Array in_own_type(size_t input);  // even if the emitter `widens`
  // Makes this an output, in that output's type and shape.
  void give(const Array& result, size_t output = 0);

  // `order` has the axes from outermost to innermost; row-major by default.
  Array temporary(DType dtype, const Shape& shape, const Ints& order = {});
  Array constant(const Tensor& tensor);
  Array scalar(double number, DType dtype);
  // The int64 numbers from `first` on.
  Array count_up(int64_t count, int64_t first = 0);
  // The int64 row numbers that `number` makes of an input's contents. It runs on the host, where a
  // bad index is an error and not a fault of the device.
  Array checked_indices(size_t input, int64_t count, std::function<Ints(const Tensor&)> number);
  // Makes it an error if a uint8 scalar is not zero. The host waits for it.
  void forbid(const Array& flag, const char* message);

  bool can(const char* name, DType operand, DType result) const;
  bool can(const char* name, DType dtype) const { return can(name, dtype, dtype); }
  // An operator without `results` works in place, on its second argument. `products` counts the
  // multiplications of a matrix product or a convolution.
  void call(const char* name, const std::vector<Argument>& arguments,
            const std::vector<View>& results, int64_t products = 0);
  void copy_rows(const View& from, const View& to);

  // Takes the first route for which the device has everything, or else the first that suits.
  Array either(Routes routes);
  // The same by number. `attempt` returns whether the route suits.
  size_t first_possible(size_t count, FunctionRef<bool(size_t)> attempt);
  // Like `either`, but a large problem takes the route that proves fastest, which is remembered for
  // operands like these. A route may not read inputs.
  Array fastest(std::string_view problem, const std::vector<View>& operands, Routes routes,
                int64_t products = 0);

  bool rehearsing() const { return rehearsing_; }
  // The operators that were called and do not work, described for the user.
  const std::set<std::string>& missing() const { return missing_; }
  const std::set<std::string>& called() const { return called_; }
  // The inputs that were read on the device.
  const std::set<size_t>& inputs_read() const { return inputs_read_; }

  struct UnknownRank {};

 private:
  enum class Verdict : uint8_t { Possible, Lacking, Unsuitable };

  const Fact& output_fact(size_t output) const;
  bool is_binding() const { return !rehearsing_ && timed_ == nullptr; }
  void emit(Launch launch);
  Verdict rehearse(FunctionRef<bool()> attempt);
  bool is_worth_timing(const std::vector<View>& operands, int64_t products) const;
  std::vector<double> race(const std::vector<size_t>& entrants, FunctionRef<void(size_t)> attempt);
  int fastest_slot(const char* name, const std::vector<int>& slots, int64_t products,
                   FunctionRef<Launch(int)> launch_in);

  const Queue* queue_ = nullptr;
  const Findings& findings_;
  Binder* binder_ = nullptr;
  bool rehearsing_ = true;
  std::vector<Launch>* timed_ = nullptr;  // takes the launches of a route that is to be timed
  int next_scratch_ = 1 << 30;            // numbers its buffers, apart from the binder's
  std::set<std::string> missing_, called_;
  std::set<size_t> inputs_read_;
};

// A size in a rehearsal or for real.
inline int64_t size_or_stand_in(const Dim& dim) { return dim.is_constant() ? dim.value() : 1; }
Shape to_shape(const Dims& dims);

}  // namespace graphkiln::device
