#include "optimizer/passes/constant_folding.h"

#include <algorithm>
#include <unordered_map>

#include "base/system/memory.h"
#include "base/system/run_context.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "optimizer/rules/quantization.h"

namespace graphkiln {
namespace {

// Folding may widen weights, but may not blow a few numbers up into a large tensor.
constexpr int64_t kAlwaysFolded = 1 << 18, kMostGrowth = 2;
// Nor may many nodes together, nor may one node take long.
constexpr int64_t kSpareElements = 1 << 26, kMostCopies = 4;
constexpr int64_t kSpareWork = 1 << 28, kWorkPerElement = 256;
constexpr int64_t kLeastTurned = 1 << 14;

// Products read their right operand through strides as they pack it, so a copy would be wasted.
bool only_turns_weights(const Node& node) {
  if (node.type != "Transpose") return false;
  const Value* result = node.output();
  const Tensor& weights = node.inputs[0]->constant();
  return widened(weights.dtype) == DType::Float32 && bits_of(weights.dtype) >= 16 &&
         weights.rank() == 2 && weights.count() >= kLeastTurned && result->exposures == 0 &&
         std::ranges::all_of(result->users, [&](const Node* user) {
           return user->type == "MatMul" && user->inputs[0] != result &&
                  !user->inputs[0]->constant();
         });
}

int64_t given_elements(const Node& node) {
  int64_t count = 0;
  for (const Value* input : node.inputs) count += input != nullptr ? input->constant().count() : 0;
  return count;
}

// Strings are left alone: a few of them may be of any length.
bool is_worth_folding(const Node& node, const std::vector<Fact>& facts) {
  const auto varies = [](const Value* input) { return input != nullptr && !input->constant(); };
  if (std::ranges::any_of(node.inputs, varies)) return false;
  if (only_turns_weights(node) || feeds_quantized_product(node)) return false;
  const int64_t most = std::max(kAlwaysFolded, kMostGrowth * given_elements(node));
  return can_evaluate(node) && std::ranges::all_of(facts, [&](const Fact& fact) {
           const auto shape = fact.concrete_shape();
           return shape && is(fact.dtype, Tensors & ~Strings) && count_of(*shape) <= most;
         });
}

void gather_constants(const Graph& graph, std::unordered_map<const void*, int64_t>& counts) {
  for (const Node& node : graph.nodes) {
    for (const Value* input : node.inputs) {
      if (input != nullptr && input->constant())
        counts[input->constant().data] = input->constant().count();
    }
    for (const Graph* body : node.bodies()) gather_constants(*body, counts);
  }
}

}  // namespace

Folder::Folder(const Graph& graph) : spare_elements_(kSpareElements) {
  std::unordered_map<const void*, int64_t> counts;
  gather_constants(graph, counts);
  for (const auto& [data, count] : counts) spare_elements_ += kMostCopies * count;
}

// Leaves the node to the run if it would take too much memory or time.
void Folder::compute(Inference& rule, std::vector<Fact>& facts) {
  const Node& node = rule.node;
  int64_t growth = 0;
  for (const Fact& fact : facts) growth += product(*fact.shape).value();
  for (const Value* input : node.inputs)
    growth -= input != nullptr && input->uses() == 1 ? input->constant().count() : 0;
  if (growth > spare_elements_) return;
  try {
    const ContextScope limit(&RunContext::work_limit,
                             kSpareWork + kWorkPerElement * given_elements(node));
    std::ranges::transform(evaluate(rule), facts.begin(), Fact::of);
  } catch (const WorkLimitPassed&) {
    return;
  }
  spare_elements_ -= growth;
  for (const Value* input : node.inputs) {
    if (input != nullptr)
      release_pages(input->constant().owner, input->constant().data, input->constant().bytes());
  }
}

bool Folder::fold(Graph& graph, Node& node) {
  try {
    Inference rule(node);
    std::vector<Fact>& facts = rule.run();
    const auto known = [](const Fact& fact) { return static_cast<bool>(fact.constant); };
    if (!std::ranges::all_of(facts, known) && is_worth_folding(node, facts)) compute(rule, facts);
    for (size_t i = 0; i < facts.size(); ++i) {
      Value* output = node.outputs[i];
      if (known(facts[i])) graph.replace_uses(output, graph.add_value("", facts[i]));
      output->fact = facts[i];
      output->fact.constant = {};
    }
    return std::ranges::all_of(facts, known);
  } catch (const Error& error) {
    // The node will report this itself, if it ever runs.
    if (error.fault() == Fault::Resource) throw;
    return false;
  }
}

}  // namespace graphkiln
