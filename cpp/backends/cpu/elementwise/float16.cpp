#include "backends/cpu/elementwise/float16.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_map>

#include "backends/cpu/registry.h"
#include "ops/attention/cache_update.h"
#include "ops/attention/dot_product.h"
#include "ops/core/custom_ops.h"
#include "ops/core/inference.h"

namespace graphkiln::cpu {
namespace {

constexpr auto kCostly = std::to_array<std::string_view>({"Add",
                                                          "Mul",
                                                          "Sub",
                                                          "ReduceMean",
                                                          "AveragePool",
                                                          "CausalConvWithState",
                                                          "LinearAttention",
                                                          "com.microsoft.LinearAttention",
                                                          "Conv",
                                                          "ConvTranspose",
                                                          "GRU",
                                                          "GroupNormalization",
                                                          "InstanceNormalization",
                                                          "LSTM",
                                                          "LayerNormalization",
                                                          "MatMul",
                                                          "MaxPool",
                                                          "RMSNormalization",
                                                          "RNN",
                                                          "Softmax",
                                                          "com.microsoft.MatMulBnb4",
                                                          "com.microsoft.MatMulNBits"});
// What these do depends on the type of their input.
constexpr auto kTypeBound =
    std::to_array<std::string_view>({"BitCast", "Cast", "CastLike", "QuantizeLinear"});
// These are not continuous, nor is any operator that makes other things than floats of floats.
constexpr auto kStepped = std::to_array<std::string_view>(
    {"Bernoulli", "BitCast", "Ceil", "Floor", "GridSample", "Hardmax", "MaxRoiPool", "Mod",
     "OneHot", "Range", "RoiAlign", "Round", "Shrink", "Sign", "ThresholdedRelu", "Unique"});

bool reads_only_shape(const Node& node) { return node.type == "Shape" || node.type == "Size"; }

bool is_stepped(const Node& node) {
  if (node.op->enter != nullptr) {
    return std::ranges::any_of(node.bodies(), [](const Graph* body) {
      return std::ranges::any_of(body->nodes, is_stepped);
    });
  }
  const auto holds = [](int types) {
    return [=](const Value* value) { return value != nullptr && is(value->fact.dtype, types); };
  };
  if (reads_only_shape(node) || caches::is_update(node) ||
      std::ranges::none_of(node.inputs, holds(Floats)))
    return false;
  // Attention's guard against rows that see no key, which the fused kernel keeps.
  const Node* source = node.inputs[0] != nullptr ? node.inputs[0]->producer : nullptr;
  if (node.type == "IsNaN" && source != nullptr && source->type == "Softmax") return false;
  return std::ranges::count(kStepped, node.type) > 0 || node.type.starts_with("ai.onnx.ml.") ||
         is_custom(*node.op) || std::ranges::any_of(node.outputs, holds(Tensors & ~Floats));
}

// By number, the values whose rounding a step may magnify. `from_outputs` says that one follows.
std::vector<bool> find_sensitive(const Graph& graph, bool from_outputs) {
  std::vector<bool> sensitive(graph.value_count());
  for (const Value* output : graph.outputs()) sensitive[output->number] = from_outputs;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const bool passes_on = std::ranges::any_of(
        node.outputs, [&](const Value* output) -> bool { return sensitive[output->number]; });
    if (reads_only_shape(node) || !(passes_on || is_stepped(node))) continue;
    for (const Value* input : node.inputs) {
      if (input != nullptr) sensitive[input->number] = true;
    }
  }
  return sensitive;
}

bool is_16_bit(const Value* value) {
  return value != nullptr &&
         (value->fact.dtype == DType::Float16 || value->fact.dtype == DType::BFloat16);
}

// Weights of products alone, or also a table that is tied to one.
bool is_for_packing(const Value* value) {
  const auto packs = [&](const Node* user) {
    return user->type == "Transpose" || ((user->type == "MatMul" || user->type == "Conv") &&
                                         user->inputs[0] != value && user->inputs[1] == value);
  };
  const auto may_read = [&](const Node* user) { return packs(user) || user->type == "Gather"; };
  return value->constant() && std::ranges::any_of(value->users, packs) &&
         std::ranges::all_of(value->users, may_read);
}

bool leaves_float32(const Value* value) {
  return is_16_bit(value) && value->producer != nullptr && value->producer->type == "Cast" &&
         is_float(value->producer->inputs[0]);
}

Value* before(Value* value, std::string_view type) {
  return value->producer != nullptr && value->producer->type == type ? value->producer->inputs[0]
                                                                     : value;
}

// As it is, or after a window and a Cast.
bool leaves_graph(const Value* value, int most_nodes = 2) {
  const auto passes_on = [&](const Node* user) {
    return most_nodes > 0 && (user->type == "Slice" || user->type == "Cast") &&
           leaves_graph(user->output(), most_nodes - 1);
  };
  return value->exposures > 0 || std::ranges::any_of(value->users, passes_on);
}

// The input of the graph that the node adds positions to, or null. A cache stays in the type of
// that input, so that a session can extend it in place.
Value* cache_of(const Node& node) {
  if (node.type != "Concat" && !caches::is_update(node)) return nullptr;
  Value* past = before(before(node.inputs[0], "Slice"), "Cast");
  return past->producer == nullptr && !past->constant() && leaves_graph(node.output()) ? past
                                                                                       : nullptr;
}

// Turns Concat(Cast(past), Cast(new)) into Cast(Concat(past, new)), if those are widening.
bool narrow_caches(Graph& graph) {
  return rewrite(graph, [&](Node& node) {
    const Value* past = node.type == "Concat" ? cache_of(node) : nullptr;
    if (!is_16_bit(past) || !is_float(node.output())) return false;
    Values parts;
    for (Value* input : node.inputs) parts.push_back(before(input, "Cast"));
    const DType dtype = past->fact.dtype;
    if (std::ranges::any_of(parts, [&](const Value* part) { return part->fact.dtype != dtype; }))
      return false;
    Builder b(graph, node);
    Value* present = b.op("Concat", std::move(parts), node.attributes);
    for (const Node* user : std::vector(node.output()->users)) {
      if (user->type == "Cast" && user->output()->fact.dtype == dtype)
        graph.replace_uses(user->output(), present);
    }
    b.replace(b.cast(present, DType::Float32));
    return true;
  });
}

bool should_widen(const Node& node) {
  if (const Value* past = cache_of(node)) return is_float(past) && is_16_bit(node.inputs[0]);
  const auto is_tensor = [](const Value* value) {
    return value == nullptr || (is(value->fact.dtype, Tensors) && !value->fact.optional);
  };
  if (!std::ranges::all_of(node.inputs, is_tensor) || !std::ranges::all_of(node.outputs, is_tensor))
    return false;
  if (std::ranges::count(kCostly, node.type) > 0) return is_16_bit(node.inputs[0]);
  const bool standard = node.type.find('.') == std::string::npos;
  return standard && std::ranges::count(kTypeBound, node.type) == 0 && node.bodies().empty() &&
         (node.op->flags & Random) == 0 && std::ranges::any_of(node.inputs, leaves_float32);
}

class Widener {
 public:
  Widener(Graph& graph, bool has_sensitive_outputs)
      : graph_(graph), sensitive_(find_sensitive(graph, has_sensitive_outputs)) {}

  bool run() {
    bool changed = false;
    for (const Node& node : graph_.nodes) {
      Value* past = cache_of(node);
      if (past == nullptr || !is_float(past)) continue;
      const Value* rounded = before(node.inputs[0], "Slice");
      if (is_16_bit(rounded) && !sensitive_[rounded->number]) wide_[rounded] = past;
    }
    for (auto next = graph_.nodes.begin(); next != graph_.nodes.end();) {
      Node& node = *next++;
      for (Graph* body : node.bodies()) {
        // A loop's results come round again to the steps in its body.
        const auto is_sensitive = [&](const Value* v) -> bool { return sensitive_[v->number]; };
        changed |= Widener(*body, std::ranges::any_of(node.outputs, is_sensitive) ||
                                      (node.type != "If" && is_stepped(node)))
                       .run();
      }
      if (node.attributes.has(kReserved)) continue;
      const Value* first = node.input(0);
      if (should_widen(node) ||
          (is_16_bit(first) &&
           (is_for_packing(first) || (first->constant() && node.type == "Transpose")))) {
        widen(node, next != graph_.nodes.end() ? &*next : nullptr);
      } else if (node.type == "Cast" && is_float(node.output()) && wide_.contains(node.inputs[0])) {
        graph_.replace_uses(node.output(), wide_[node.inputs[0]]);
      } else if (node.type == heads::kAttention) {
        // It reads keys and values in either type, so they need not be converted for it.
        for (const size_t i : {heads::Key, heads::Val}) {
          if (leaves_float32(node.inputs[i]) && wide_.contains(node.inputs[i]))
            graph_.set_input(node, i, wide_[node.inputs[i]]);
        }
      }
    }
    graph_.sweep();
    return changed || !wide_.empty();
  }

 private:
  void widen(Node& node, Node* next) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Value* input = node.inputs[i];
      if (!is_16_bit(input)) continue;
      if (Builder b(graph_, node); !wide_.contains(input)) {
        wide_[input] = is_for_packing(input) ? b.op("graphkiln.WidenWeights", {input})
                                             : b.cast(input, DType::Float32);
      }
      graph_.set_input(node, i, wide_[input]);
    }
    Inference rule(node);
    const std::vector<Fact>& facts = rule.run();
    for (size_t i = 0; i < facts.size(); ++i) {
      Value* output = node.outputs[i];
      if (!is_16_bit(output) || facts[i].dtype != DType::Float32) continue;
      Node& cast =
          graph_.add_node("Cast", {}, 1, {{"to", static_cast<int64_t>(output->fact.dtype)}}, next);
      cast.op = find_op(cast.type);
      cast.origin = node.origin;
      cast.output()->fact = output->fact;
      output->fact = {.dtype = DType::Float32, .shape = output->fact.shape};
      graph_.replace_uses(output, cast.output());
      graph_.set_inputs(cast, {output});
      if (!sensitive_[output->number] || node.op->view != nullptr) wide_[cast.output()] = output;
    }
  }

  Graph& graph_;
  std::vector<bool> sensitive_;
  std::unordered_map<const Value*, Value*> wide_;  // what stands for each 16-bit value
};

}  // namespace

bool widen_float16(Graph& graph) {
  const bool narrowed = narrow_caches(graph);
  return Widener(graph, false).run() || narrowed;
}

}  // namespace graphkiln::cpu
