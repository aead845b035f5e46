#include "backends/cpu/halves.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/halves.h"
#include "base/thread_pool.h"
#include "ops/inference.h"

namespace graphkiln::cpu {
namespace {

constexpr auto kCostly = std::to_array<std::string_view>(
    {"Add", "Mul", "Sub", "ReduceMean", "AveragePool", "Conv", "ConvTranspose", "GRU",
     "InstanceNormalization", "LSTM", "LayerNormalization", "MatMul", "MaxPool", "RMSNormalization",
     "RNN", "Softmax", "com.microsoft.MatMulNBits"});
// What these do depends on the type of their input.
constexpr auto kTypeBound =
    std::to_array<std::string_view>({"BitCast", "Cast", "CastLike", "QuantizeLinear"});

bool is_half(const Value* value) { return value != nullptr && value->fact.dtype == DType::Float16; }

bool leaves_float32(const Value* value) {
  return is_half(value) && value->producer != nullptr && value->producer->type == "Cast" &&
         is_float(value->producer->inputs[0]);
}

bool should_widen(const Node& node) {
  const auto is_tensor = [](const Value* value) {
    return value == nullptr || (is(value->fact.dtype, Tensors) && !value->fact.optional);
  };
  if (!std::ranges::all_of(node.inputs, is_tensor) || !std::ranges::all_of(node.outputs, is_tensor))
    return false;
  if (std::ranges::count(kCostly, node.type) > 0) return is_half(node.inputs[0]);
  const bool standard = node.type.find('.') == std::string::npos;
  return standard && std::ranges::count(kTypeBound, node.type) == 0 && node.bodies().empty() &&
         (node.op->flags & Random) == 0 && std::ranges::any_of(node.inputs, leaves_float32);
}

class Widener {
 public:
  explicit Widener(Graph& graph) : graph_(graph) {}

  bool run() {
    for (auto next = graph_.nodes.begin(); next != graph_.nodes.end();) {
      Node& node = *next++;
      if (node.attributes.has(kReserved)) continue;
      if (should_widen(node)) {
        widen(node, next != graph_.nodes.end() ? &*next : nullptr);
      } else if (node.type == "Cast" && is_float(node.output()) && wide_.contains(node.inputs[0])) {
        graph_.replace_uses(node.output(), wide_[node.inputs[0]]);
      }
    }
    graph_.sweep();
    return !wide_.empty();
  }

 private:
  void widen(Node& node, Node* next) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Value* input = node.inputs[i];
      if (!is_half(input)) continue;
      if (!wide_.contains(input)) wide_[input] = Builder(graph_, node).cast(input, DType::Float32);
      graph_.set_input(node, i, wide_[input]);
    }
    Inference rule(node);
    const std::vector<Fact>& facts = rule.run();
    for (size_t i = 0; i < facts.size(); ++i) {
      Value* output = node.outputs[i];
      if (!is_half(output) || facts[i].dtype != DType::Float32) continue;
      Node& cast =
          graph_.add_node("Cast", {}, 1, {{"to", static_cast<int64_t>(DType::Float16)}}, next);
      cast.op = find_op(cast.type);
      cast.origin = node.origin;
      cast.output()->fact = output->fact;
      output->fact = {.dtype = DType::Float32, .shape = output->fact.shape};
      graph_.replace_uses(output, cast.output());
      graph_.set_inputs(cast, {output});
      wide_[cast.output()] = output;
    }
  }

  Graph& graph_;
  std::unordered_map<const Value*, Value*> wide_;  // what stands for each float16 value
};

bool bind_cast(Binder& binder) {
  const std::pair types{binder.in(0).dtype, binder.out().dtype};
  const HalfRoutines& halves = routines<HalfRoutines>();
  const auto convert = types == std::pair{DType::Float16, DType::Float32}   ? halves.widen
                       : types == std::pair{DType::Float32, DType::Float16} ? halves.narrow
                                                                            : nullptr;
  if (convert == nullptr) return false;
  const Ints order = binder.input(0).order();
  binder.emit({.kernel = "cast",
               .reads = {binder.dense_input(0, order)},
               .writes = {binder.output(0, order)},
               .run = [convert, count = binder.input(0).count(), from = size_of(types.first),
                       to = size_of(types.second)](const Frame& frame) {
                 parallel_ranges(count, 1, [&](int64_t begin, int64_t end) {
                   convert(frame.at<char>(0) + begin * from, frame.at<char>(1) + begin * to,
                           end - begin);
                 });
               }});
  return true;
}

const Kernels kernels{{"Cast", bind_cast}};

}  // namespace

bool widen_halves(Graph& graph) { return Widener(graph).run(); }

}  // namespace graphkiln::cpu
