#include "ops/core/any_rank.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "base/system/cancellation.h"

namespace graphkiln {
namespace {

constexpr size_t kHighestRank = 8;
// The combinations of several operands' ranks multiply.
constexpr int kMostTrials = 4000;

bool lacks_rank(const Value* value) { return value != nullptr && !value->fact.shape; }

// An input of unknown rank from which `value` is computed, if there is one.
Value* cause_of(const Value* value, const Values& inputs) {
  const std::unordered_set<const Value*> ends(inputs.begin(), inputs.end());
  std::unordered_set<const Value*> seen{nullptr};
  for (std::vector pending{value}; !pending.empty();) {
    const Value* next = pending.back();
    pending.pop_back();
    if (!seen.insert(next).second) continue;
    if (ends.contains(next)) {
      if (lacks_rank(next)) return *std::ranges::find(inputs, next);
    } else if (const Node* producer = next->producer) {
      pending.insert(pending.end(), producer->inputs.rbegin(), producer->inputs.rend());
    }
  }
  return nullptr;
}

// What a branch in place of the node reads from outside. It shares constants outright.
Values captures_of(const Node& node) {
  std::unordered_set<const Value*> seen{nullptr};
  Values captures;
  for (Value* input : node.inputs) {
    if (seen.insert(input).second && !input->constant()) captures.push_back(input);
  }
  return captures;
}

// A graph that holds a copy of one node, and has no outputs yet.
class Branch {
 public:
  explicit Branch(const Node& original) {
    for (const Value* outer : captures_of(original)) body->inputs.push_back(inner(outer));
    Values inputs;
    for (const Value* outer : original.inputs) inputs.push_back(inner(outer));
    node = &body->add_node(original.type, inputs, original.outputs.size(), original.attributes);
    node->op = original.op;
    node->origin = original.origin;
  }

  Value* inner(const Value* outer) {
    Value*& value = values_[outer];
    if (value == nullptr && outer != nullptr) value = body->add_value(outer->name, outer->fact);
    return value;
  }

  Body finish(Values results) const {
    body->set_outputs(std::move(results));
    body->sweep();
    return body;
  }

  Body body = std::make_shared<Graph>();
  Node* node;

 private:
  std::unordered_map<const Value*, Value*> values_;
};

struct Case {
  size_t rank;
  Branch branch;
  Values results;  // null for an output that the expansion does not give
  Body body;
};

// Bisects the cases, so that graphs nest little. Each checks its own rank.
Values choose(Builder& b, Value* x, std::span<const Case> cases) {
  const auto body_for = [&](std::span<const Case> some) {
    if (some.size() == 1) return some[0].body;
    Branch branch(b.node);
    Builder inner(*branch.body, *branch.node);
    return branch.finish(choose(inner, branch.inner(x), some));
  };
  const size_t half = cases.size() / 2;
  Value* bound = b.constant(Tensor::scalar(static_cast<int64_t>(cases[half].rank)));
  Values inputs = captures_of(b.node);
  Attributes attributes{{"then_branch", body_for(cases.first(half))},
                        {"else_branch", body_for(cases.subspan(half))},
                        {"captures", int64_t{std::ssize(inputs)}}};
  inputs.insert(inputs.begin(), b.op("Less", {b.op("Size", {b.op("Shape", {x})}), bound}));
  return b.op("If", std::move(inputs), std::move(attributes), cases[0].body->outputs().size());
}

// Joins the cases by the outputs that all of them give.
Values join(Builder& b, Value* x, std::span<Case> cases) {
  std::vector<size_t> given;
  for (size_t i = 0; i < b.node.outputs.size(); ++i) {
    if (std::ranges::all_of(cases, [&](const Case& one) { return one.results[i] != nullptr; }))
      given.push_back(i);
  }
  for (Case& one : cases) {
    Values outputs;
    for (const size_t i : given) outputs.push_back(one.results[i]);
    one.body = one.branch.finish(std::move(outputs));
  }
  const Values chosen = choose(b, x, cases);
  Values results(b.node.outputs.size());
  for (size_t i = 0; i < given.size(); ++i) results[given[i]] = chosen[i];
  return results;
}

class Expander {
 public:
  explicit Expander(Expansion expand) : expand_(expand) {}

  Values run(Graph& graph, Node& node) {
    if (std::ranges::none_of(node.inputs, lacks_rank)) return expand_(graph, node);
    // An expansion may edit the node before it asks.
    const Values inputs = node.inputs;
    Attributes attributes = node.attributes;
    Value* x = nullptr;
    try {
      return expand_(graph, node);
    } catch (const UnknownRank& unknown) {
      x = cause_of(unknown.value, inputs);
      if (x == nullptr) throw;
    }
    graph.set_inputs(node, inputs);
    node.attributes = std::move(attributes);
    std::vector<Case> cases = possible_cases(node, x);
    if (cases.size() == 1) return run_with_rank(graph, node, x, cases[0].rank);
    Builder b(graph, node);
    b.replace(join(b, x, cases));
    return b.results();
  }

 private:
  Values run_with_rank(Graph& graph, Node& node, Value* x, size_t rank) {
    Builder b(graph, node);
    Values inputs = node.inputs;
    std::ranges::replace(inputs, x, with_rank(b, x, rank));
    graph.set_inputs(node, std::move(inputs));
    return run(graph, node);
  }

  // If no rank will do, this fails as the expansion that got furthest did.
  std::vector<Case> possible_cases(const Node& node, const Value* x) {
    std::vector<Case> cases;
    Fault fault = Fault::Model;
    std::string message;
    size_t furthest = 0;
    for (size_t rank = 0; rank <= kHighestRank; ++rank) {
      check_cancelled();
      if (++trials_ > kMostTrials) unsupported("too many of its inputs have unknown ranks");
      Branch branch(node);
      const size_t start = wasted_;
      try {
        Values results = run_with_rank(*branch.body, *branch.node, branch.inner(x), rank);
        cases.push_back({rank, std::move(branch), std::move(results)});
      } catch (const Error& error) {
        if (error.fault() == Fault::Resource || trials_ > kMostTrials)
          raise(error.fault(), error.what());
        wasted_ += branch.body->node_count();
        if (wasted_ - start <= furthest) continue;
        furthest = wasted_ - start;
        fault = error.fault();
        message = error.what();
      }
    }
    if (cases.empty()) raise(fault, message);
    return cases;
  }

  Expansion expand_;
  int trials_ = 0;
  size_t wasted_ = 0;  // nodes that failed trials built
};

}  // namespace

UnknownRank::UnknownRank(const Value* value)
    : Error(Fault::Unsupported, cat("the rank of ", quote(value->name), " must be known at load")),
      value(value) {}

Values expand_for_any_rank(Graph& graph, Node& node, Expansion expand) {
  return Expander(expand).run(graph, node);
}

Value* with_rank(Builder& b, Value* x, size_t rank) {
  if (!lacks_rank(x)) return x;
  if (rank == 0) return b.op("Reshape", {x, b.ints({})});
  Ints axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return b.op("Transpose", {x}, {{"perm", std::move(axes)}});
}

}  // namespace graphkiln
