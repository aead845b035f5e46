// Operators that run a graph of their own. Their last inputs are what their bodies capture, and
// the attribute "captures" counts those.

#include <algorithm>

#include "base/system/cancellation.h"
#include "base/tensor/copy.h"
#include "base/tensor/sequence.h"
#include "ops/control/no_trips.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/scratch.h"

namespace graphkiln {
namespace {

// Marks one iteration of a body, so that a seeded draw differs from the last one.
ContextScope enter_iteration(uint64_t index) {
  constexpr uint64_t kSpread = 0x9e3779b97f4a7c15U;
  return {&RunContext::iteration, run_context().iteration * kSpread + index};
}

size_t own_inputs(const Node& node) {
  return node.inputs.size() - node.attributes.get<int64_t>("captures");
}

std::vector<Tensor> inputs_between(const Call& call, size_t begin, size_t end) {
  std::vector<Tensor> tensors;
  for (size_t i = begin; i < end; ++i) tensors.push_back(call.in(i));
  return tensors;
}

std::vector<Tensor> run_body(const Call& call, std::string_view name, std::vector<Tensor> inputs) {
  inputs.reserve(inputs.size() + call.input_count());
  for (size_t i = own_inputs(call.node); i < call.input_count(); ++i) inputs.push_back(call.in(i));
  return call.run_body(name, std::move(inputs));
}

// The node at which a body always fails, if it has one.
const Node* failure_of(const Graph& body) {
  const auto found = std::ranges::find_if(
      body.nodes, [](const Node& node) { return !node.erased && node.type == "graphkiln.Fail"; });
  return found != body.nodes.end() ? &*found : nullptr;
}

// A body that gives at least this many outputs.
const Graph& body_of(const Attributes& attributes, std::string_view name, size_t outputs) {
  const Graph& body = *attributes.get<Body>(name);
  require(body.outputs().size() >= outputs, "its ", quote(name), " gives ", body.outputs().size(),
          " outputs, but must give ", outputs);
  return body;
}

Fact without_contents(const Fact& fact) {
  return {.dtype = fact.dtype, .shape = fact.shape, .item = fact.item, .optional = fact.optional};
}

// What holds of a value that is one of two.
Fact merged(const Fact& a, const Fact& b) {
  Fact fact{.optional = a.optional || b.optional};
  if (a.dtype != b.dtype) return fact;
  fact.dtype = a.dtype;
  if (a.item == b.item) fact.item = a.item;
  if (fact.optional || !a.shape || !b.shape || a.shape->size() != b.shape->size()) return fact;
  fact.shape = a.shape;
  for (size_t axis = 0; axis < a.shape->size(); ++axis) {
    if ((*a.shape)[axis] != (*b.shape)[axis]) (*fact.shape)[axis] = Dim::unknown();
  }
  return fact;
}

void expect_one(Inference& rule, size_t input, int types) {
  if (input >= own_inputs(rule.node) || !rule.has(input)) return;
  rule.expect(input, types);
  const auto& shape = rule.in(input).shape;
  if (shape && differ(product(*shape), 1))
    fail("its input ", input, " has shape ", *shape, ", but must be one value");
}

bool holds(const Tensor& condition) {
  require(condition && condition.count() == 1, "its condition must be one value");
  return *condition.as<bool>();
}

void infer_if(Inference& rule) {
  require(own_inputs(rule.node) == 1, "it takes one input, the condition");
  expect_one(rule, 0, Bools);
  std::vector<const Graph*> possible;
  const Node* failure = nullptr;
  for (const bool value : {true, false}) {
    const Graph& branch =
        body_of(rule.attributes, value ? "then_branch" : "else_branch", rule.output_count());
    if (rule.in(0).constant && holds(rule.in(0).constant) != value) continue;
    const Node* fails = failure_of(branch);
    if (fails == nullptr) possible.push_back(&branch);
    if (failure == nullptr) failure = fails;
  }
  if (possible.empty()) fail(failure->attributes.get<std::string>("message"));
  for (size_t i = 0; i < rule.output_count(); ++i)
    rule.out(i) = merged(possible.front()->outputs()[i]->fact, possible.back()->outputs()[i]->fact);
}

void run_if(Call& call) {
  const auto results = run_body(call, holds(call.in(0)) ? "then_branch" : "else_branch", {});
  for (size_t i = 0; i < call.output_count(); ++i) call.set(i, results[i]);
}

// A value that goes from each iteration to the next, by its positions in the node and the body.
struct Carried {
  size_t node_input, body_input, body_output;

  // What the body may assume. Once there is a body, this loosens what it assumed until that also
  // holds of what it hands on.
  Fact on_entry(Inference& rule) const {
    const Fact& initial = rule.in(node_input);
    if (!rule.attributes.has("body")) return without_contents(initial);
    const Graph& body = body_of(rule.attributes, "body", body_output + 1);
    const Fact& assumed = body.inputs[body_input]->fact;
    if (failure_of(body) != nullptr) return assumed;
    Fact fact = merged(assumed, body.outputs()[body_output]->fact);
    if (!fact.shape || !initial.shape || initial.shape->size() != fact.shape->size()) return fact;
    for (size_t axis = 0; axis < fact.shape->size(); ++axis) {
      // A size that was loosened before is the body's own unknown, which fits anything.
      const Dim& size = (*assumed.shape)[axis];
      if (size != (*initial.shape)[axis]) (*fact.shape)[axis] = size;
    }
    return fact;
  }

  // There may be no iteration at all.
  Fact at_end(Inference& rule, const Graph& body) const {
    if (failure_of(body) != nullptr) return without_contents(rule.in(node_input));
    return merged(rule.in(node_input), body.outputs()[body_output]->fact);
  }
};

// One of a body's outputs, from all iterations, along a new axis.
struct Stack {
  const Fact& item;
  int64_t axis = 0;
  bool reversed = false;

  Fact fact(const Dim& count) const {
    require(!is(item.dtype, Containers), "it cannot stack values of type ", item.dtype);
    Fact stacked{.dtype = item.dtype};
    if (!item.shape) return stacked;
    // With no iteration, a size that only running the body tells comes out as zero.
    Dims& shape = stacked.shape.emplace();
    for (const Dim& size : *item.shape) shape.push_back(size.is_constant() ? size : Dim::unknown());
    shape.insert(shape.begin() + position(shape.size()), count);
    return stacked;
  }

  void write(Call& call, size_t output, const std::vector<Tensor>& items) const {
    Shape shape = items.empty() ? Shape{} : items[0].shape;
    for (const Dim& size : items.empty() ? item.shape.value_or(Dims{}) : Dims{})
      shape.push_back(size.is_constant() ? size.value() : 0);
    const ptrdiff_t at = items.empty() && !item.shape ? 0 : position(shape.size());
    shape.insert(shape.begin() + at, std::ssize(items));
    const DType dtype = items.empty() ? item.dtype : items[0].dtype;
    require(is(dtype, Tensors) && shape.size() <= kMaxRank, "it cannot make its output ", output);
    if (call.out(output).data == nullptr) call.set(output, Tensor::empty(dtype, shape));
    const Tensor& result = call.allocate(output, shape);
    if (items.empty()) return;
    Layout place = result.layout();
    const int64_t stride = place.strides[at];
    place.shape.erase(place.shape.begin() + at);
    place.strides.erase(place.strides.begin() + at);
    const StridedCopy copy(dtype, items[0].layout(), place);
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      check_cancelled();
      items[i].expect(result.dtype);
      require(items[i].shape == place.shape, "its output ", output, " has shape ", place.shape,
              " in one iteration and ", items[i].shape, " in another");
      copy(items[i].data, result.at((reversed ? std::ssize(items) - 1 - i : i) * stride));
    }
  }

  ptrdiff_t position(size_t item_rank) const {
    return static_cast<ptrdiff_t>(normalize_axis(axis, item_rank + 1));
  }
};

// Adds the facts about some inputs, with the contents of those that may be shapes.
void append_facts(const Call& call, size_t begin, size_t end, std::vector<Fact>& facts) {
  for (size_t i = begin; i < end; ++i) {
    const Tensor& x = call.in(i);
    const bool small = is(x.dtype, Numbers | Bools) && x.count() <= Fact::kMostElements;
    facts.push_back(small ? Fact::of(x) : Fact{x.dtype, to_dims(x.shape)});
    if (call.node.inputs[i] != nullptr) facts.back().item = call.node.inputs[i]->fact.item;
  }
}

// Takes from `more` what `fact` leaves open.
void sharpen(Fact& fact, const Fact& more) {
  if (fact.dtype == DType::Undefined) fact.dtype = more.dtype;
  if (!fact.shape) fact.shape = more.shape;
  if (!fact.shape || !more.shape || fact.shape->size() != more.shape->size()) return;
  for (size_t axis = 0; axis < fact.shape->size(); ++axis) {
    if (!(*fact.shape)[axis].is_constant()) (*fact.shape)[axis] = (*more.shape)[axis];
  }
}

// The importer notes the shape that a body declares for its k-th output in the attribute
// "declared_k". This takes those off. `axis_of(output)` is where an output is stacked.
void apply_declarations(Builder& b, size_t lead, size_t carried, const auto& axis_of) {
  Attributes plain = b.attributes;
  const auto name = [](size_t k) { return cat("declared_", k); };
  for (const Attributes::Entry& entry : b.attributes) {
    if (entry.name.starts_with("declared_")) plain.erase(entry.name);
  }
  if (plain.end() - plain.begin() == b.attributes.end() - b.attributes.begin()) return;
  Values results = b.op(b.node.type, b.node.inputs, std::move(plain), b.node.outputs.size());
  for (size_t i = carried; i < results.size(); ++i)
    results[i] = with_declared_sizes(b, results[i], axis_of(i), b.attributes.ints(name(lead + i)));
  b.replace(results);
}

// The state and the collected outputs of a Loop or Scan while it runs.
struct Iterations {
  std::vector<Tensor> state;
  std::vector<std::vector<Tensor>> collected;

  Iterations(const Call& call, std::vector<Tensor> initial)
      : state(std::move(initial)),
        collected(call.output_count() - std::min(call.output_count(), state.size())) {}

  void take(std::span<Tensor> results) {
    std::ranges::move(results.first(state.size()), state.begin());
    for (size_t i = 0; i < collected.size(); ++i) {
      expect_scratch({std::ssize(collected), std::ssize(collected[i]), kTensorOverhead});
      collected[i].push_back(std::move(results[state.size() + i]));
    }
  }

  // `stack_of(output, item)` describes an output. The body's own outputs have `lead` more in front.
  // `entry()` gives the facts about its inputs other than the captured, had it run.
  void finish(Call& call, size_t lead, const auto& stack_of, const auto& entry) const {
    const Graph& body = *call.attributes.get<Body>("body");
    std::vector<Fact> foreseen;
    if (!collected.empty() && collected[0].empty()) {
      std::vector<Fact> inputs = entry();
      append_facts(call, own_inputs(call.node), call.input_count(), inputs);
      foreseen = foreseen_outputs(body, inputs);
    }
    for (size_t i = 0; i < call.output_count(); ++i) {
      if (i < state.size()) {
        call.set(i, state[i]);
        continue;
      }
      Fact item = without_contents(body.outputs()[lead + i]->fact);
      if (!foreseen.empty()) sharpen(item, foreseen[lead + i]);
      stack_of(i, item).write(call, i, collected[i - state.size()]);
    }
  }
};

size_t carried_by_loop(const Node& node) { return std::max<size_t>(own_inputs(node), 2) - 2; }

std::vector<Fact> enter_loop(Inference& rule) {
  std::vector<Fact> facts{{DType::Int64, Dims{}}, {DType::Bool, Dims{}}};
  for (size_t i = 0; i < carried_by_loop(rule.node); ++i)
    facts.push_back(Carried{i + 2, i + 2, i + 1}.on_entry(rule));
  return facts;
}

void infer_loop(Inference& rule) {
  expect_one(rule, 0, Integers);
  expect_one(rule, 1, Bools);
  const size_t carried = carried_by_loop(rule.node);
  const Graph& body = body_of(rule.attributes, "body", 1 + std::max(carried, rule.output_count()));
  const Dim count = Dim::unknown();
  for (size_t i = 0; i < rule.output_count(); ++i) {
    rule.out(i) = i < carried ? Carried{i + 2, i + 2, i + 1}.at_end(rule, body)
                              : Stack{body.outputs()[i + 1]->fact}.fact(count);
  }
}

void run_loop(Call& call) {
  const size_t own = own_inputs(call.node);
  const int64_t limit = own > 0 && call.has(0) ? call.in(0).to_int() : INT64_MAX;
  bool proceed = own < 2 || !call.has(1) || holds(call.in(1));
  const Tensor truth = Tensor::scalar(true);
  Iterations iterations(call, inputs_between(call, 2, own));
  for (int64_t i = 0; proceed && i < limit; ++i) {
    const ContextScope iteration = enter_iteration(i);
    std::vector<Tensor> inputs{Tensor::scalar(i), truth};
    std::ranges::move(iterations.state, std::back_inserter(inputs));
    std::vector<Tensor> results = run_body(call, "body", std::move(inputs));
    proceed = holds(results[0]);
    iterations.take(std::span(results).subspan(1));
  }
  const auto entry = [&] {
    std::vector<Fact> facts{{DType::Int64, Dims{}}, {DType::Bool, Dims{}}};
    append_facts(call, 2, own, facts);
    return facts;
  };
  iterations.finish(call, 1, [](size_t, const Fact& item) { return Stack{item}; }, entry);
}

void expand_loop(Builder& b) {
  apply_declarations(b, 1, carried_by_loop(b.node), [](size_t) { return 0; });
}

// How a Scan's operands divide, and along which axes it goes.
struct ScanForm {
  const Attributes& attributes;
  size_t own, carried;

  explicit ScanForm(const Node& node) : attributes(node.attributes), own(own_inputs(node)) {
    const int64_t scanned = attributes.get<int64_t>("num_scan_inputs");
    require(scanned >= 1 && std::cmp_less_equal(scanned, own), "num_scan_inputs is ", scanned,
            ", but it has ", own, " inputs");
    carried = own - scanned;
  }

  int64_t setting(std::string_view name, size_t operand) const {
    if (!attributes.has(name)) return 0;
    const Ints& values = attributes.get<Ints>(name);
    require(operand - carried < values.size(), "attribute ", quote(name), " is too short");
    return values[operand - carried];
  }

  ptrdiff_t axis(size_t input, size_t rank) const {
    return static_cast<ptrdiff_t>(normalize_axis(setting("scan_input_axes", input), rank));
  }

  Stack stack(size_t output, const Fact& item) const {
    return {item, setting("scan_output_axes", output),
            setting("scan_output_directions", output) != 0};
  }
};

std::vector<Fact> enter_scan(Inference& rule) {
  const ScanForm form(rule.node);
  std::vector<Fact> facts;
  for (size_t i = 0; i < form.carried; ++i) facts.push_back(Carried{i, i, i}.on_entry(rule));
  for (size_t i = form.carried; i < form.own; ++i) {
    rule.expect(i, Tensors);
    auto& shape = facts.emplace_back(Fact{rule.dtype(i), rule.in(i).shape}).shape;
    if (shape) shape->erase(shape->begin() + form.axis(i, shape->size()));
  }
  return facts;
}

void infer_scan(Inference& rule) {
  const ScanForm form(rule.node);
  const Graph& body = body_of(rule.attributes, "body", std::max(form.carried, rule.output_count()));
  std::optional<Dim> count;
  for (size_t i = form.carried; i < form.own; ++i) {
    rule.expect(i, Tensors);
    const auto& shape = rule.in(i).shape;
    if (!shape) continue;
    const Dim& length = (*shape)[form.axis(i, shape->size())];
    count = unify(count.value_or(length), length, "the lengths of its scanned inputs");
  }
  for (size_t i = 0; i < rule.output_count(); ++i) {
    rule.out(i) = i < form.carried
                      ? Carried{i, i, i}.at_end(rule, body)
                      : form.stack(i, body.outputs()[i]->fact).fact(count.value_or(Dim::unknown()));
  }
}

// The `index`-th slice along an axis, borrowed if it lies in one piece.
Tensor slice_of(const Tensor& tensor, ptrdiff_t axis, int64_t index) {
  Layout layout = tensor.layout();
  const int64_t start = tensor.count() > 0 ? index * layout.strides[axis] : 0;
  layout.shape.erase(layout.shape.begin() + axis);
  layout.strides.erase(layout.strides.begin() + axis);
  if (layout.is_dense()) return {tensor.dtype, layout.shape, tensor.at(start), nullptr};
  layout.offset = start;
  return tensor.gathered(layout);
}

void run_scan(Call& call) {
  const ScanForm form(call.node);
  const Tensor& first = call.in(form.carried);
  const int64_t count = first.shape[form.axis(form.carried, first.rank())];
  Iterations iterations(call, inputs_between(call, 0, form.carried));
  for (int64_t step = 0; step < count; ++step) {
    const ContextScope iteration = enter_iteration(step);
    std::vector<Tensor> inputs;
    std::ranges::move(iterations.state, std::back_inserter(inputs));
    for (size_t i = form.carried; i < form.own; ++i) {
      const int64_t index = form.setting("scan_input_directions", i) != 0 ? count - 1 - step : step;
      inputs.push_back(slice_of(call.in(i), form.axis(i, call.in(i).rank()), index));
    }
    std::vector<Tensor> results = run_body(call, "body", std::move(inputs));
    iterations.take(results);
  }
  const auto entry = [&] {
    std::vector<Fact> facts;
    append_facts(call, 0, form.carried, facts);
    for (size_t i = form.carried; i < form.own; ++i) {
      Dims shape = to_dims(call.in(i).shape);
      shape.erase(shape.begin() + form.axis(i, shape.size()));
      facts.push_back({call.in(i).dtype, std::move(shape)});
    }
    return facts;
  };
  iterations.finish(
      call, 0, [&](size_t i, const Fact& item) { return form.stack(i, item); }, entry);
}

void expand_scan(Builder& b) {
  const ScanForm form(b.node);
  apply_declarations(b, 0, form.carried,
                     [&](size_t i) { return form.setting("scan_output_axes", i); });
}

std::vector<Fact> enter_sequence_map(Inference& rule) {
  std::vector<Fact> facts;
  for (size_t i = 0; i < own_inputs(rule.node); ++i) {
    const Fact& input = rule.in(i);
    facts.push_back(input.dtype == DType::Sequence ? Fact{input.item} : without_contents(input));
  }
  return facts;
}

void infer_sequence_map(Inference& rule) {
  require(own_inputs(rule.node) > 0, "it has no sequence to map");
  const Graph& body = body_of(rule.attributes, "body", rule.output_count());
  for (size_t i = 0; i < rule.output_count(); ++i)
    rule.out(i) = {.dtype = DType::Sequence, .item = body.outputs()[i]->fact.dtype};
}

void run_sequence_map(Call& call) {
  const int64_t count = Sequence::in(call.in(0)).size();
  std::vector<std::vector<Tensor>> sequences(call.output_count());
  for (int64_t step = 0; step < count; ++step) {
    const ContextScope iteration = enter_iteration(step);
    std::vector<Tensor> inputs = inputs_between(call, 0, own_inputs(call.node));
    for (Tensor& input : inputs) {
      if (input.dtype != DType::Sequence) continue;
      const Sequence items = Sequence::in(input);
      require(items.size() == count, "its sequences have ", count, " and ", items.size(), " items");
      input = items[step];
    }
    std::vector<Tensor> results = run_body(call, "body", std::move(inputs));
    for (size_t i = 0; i < sequences.size(); ++i) {
      require(is(results[i].dtype, Tensors), "its body must give tensors");
      sequences[i].push_back(std::move(results[i]));
    }
  }
  for (size_t i = 0; i < sequences.size(); ++i)
    call.set(i, Tensor::container(DType::Sequence, std::move(sequences[i])));
}

constexpr Arity kSome{1, kMany};

const Operators registered{
    {.name = "If",
     .inputs = kSome,
     .outputs = kSome,
     .types = Anything,
     .infer = infer_if,
     .kernel = run_if,
     .enter = [](Inference&) { return std::vector<Fact>(); }},
    {.name = "Loop",
     .inputs = {0, kMany},
     .outputs = kSome,
     .types = Anything,
     .infer = infer_loop,
     .kernel = run_loop,
     .expand = expand_loop,
     .enter = enter_loop},
    {.name = "Scan",
     .inputs = kSome,
     .outputs = kSome,
     .types = Anything,
     .infer = infer_scan,
     .kernel = run_scan,
     .expand = expand_scan,
     .enter = enter_scan},
    {.name = "SequenceMap",
     .inputs = kSome,
     .outputs = kSome,
     .types = Containers,
     .infer = infer_sequence_map,
     .kernel = run_sequence_map,
     .enter = enter_sequence_map},
};

}  // namespace
}  // namespace graphkiln
