#include "ops/core/inference.h"

#include <algorithm>

#include "base/system/run_context.h"
#include "base/tensor/convert.h"
#include "ops/core/call.h"

namespace graphkiln {
namespace {

struct Postponed {};

// Results up to this size are computed along with the shapes, since shapes often depend on them.
constexpr int64_t kMostFolded = 64;
constexpr int64_t kMostFoldedWork = 1 << 28;
// Far above any memory, and far enough below 2^63 for kernels to scale, pad and add sizes freely.
constexpr int64_t kMostElements = int64_t{1} << 44;

// Sizes of zero are left out, since strides and loops multiply the others all the same.
void check_size(const Dims& shape, std::string_view what) {
  int64_t count = 1;
  for (const Dim& dim : shape) {
    if (!dim.is_constant() || dim.value() <= 0) continue;
    if (__builtin_mul_overflow(count, dim.value(), &count) || count > kMostElements)
      raise(Fault::Resource, cat(what, " has shape ", shape, ", which spans over 2^44 elements"));
  }
}

std::vector<const Fact*> facts_of(const Values& values) {
  std::vector<const Fact*> facts;
  for (const Value* value : values) facts.push_back(value != nullptr ? &value->fact : nullptr);
  return facts;
}

// An operator that keeps layouts has all its operands transposed alike, so none may have more axes
// than its result. Vectors and single elements have only one order.
void check_ranks(const std::vector<const Fact*>& inputs, const Fact& output) {
  for (size_t i = 0; output.shape && i < inputs.size(); ++i) {
    if (inputs[i] == nullptr || !inputs[i]->shape) continue;
    const Dims& shape = *inputs[i]->shape;
    if (shape.size() > std::max<size_t>(output.shape->size(), 1) && differ(product(shape), 1))
      fail("its input ", i, " has shape ", shape, ", which has too many axes");
  }
}

std::string describe(Arity arity) {
  if (arity.most == arity.least) return cat(arity.least);
  return arity.most == kMany ? cat("at least ", arity.least) : cat(arity.least, " to ", arity.most);
}

void check_count(size_t count, Arity arity, std::string_view what) {
  if (count < arity.least || count > arity.most) {
    fail("it has ", count, " ", what, ", but takes ", describe(arity));
  }
}

}  // namespace

Inference::Inference(const Node& node, std::vector<const Fact*> inputs, Peek peek)
    : node(node),
      attributes(node.attributes),
      inputs_(std::move(inputs)),
      outputs_(node.outputs.size()),
      peek_(std::move(peek)) {}

Inference::Inference(const Node& node) : Inference(node, facts_of(node.inputs)) {}

void Inference::check_signature() const {
  const Op& op = *node.op;
  check_count(inputs_.size(), op.inputs, "inputs");
  check_count(outputs_.size(), op.outputs, "outputs");
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (i < op.inputs.least || has(i)) expect(i, i == 0 ? op.types : op.types | Tensors);
    if (has(i) && in(i).shape) check_size(*in(i).shape, "an input");
  }
}

std::vector<Fact>& Inference::run() {
  check_signature();
  for (Fact& output : outputs_) output.dtype = has(0) ? dtype(0) : DType::Undefined;
  try {
    if (node.op->infer != nullptr) node.op->infer(*this);
  } catch (const Postponed&) {  // NOLINT(bugprone-empty-catch): the facts so far stand
  }
  for (Fact& output : outputs_) settle(output);
  if ((node.op->flags & KeepsLayout) != 0) check_ranks(inputs_, outputs_[0]);
  fold();
  return outputs_;
}

void Inference::settle(Fact& output) const {
  if (is(output.dtype, Containers)) output.shape = Dims{};
  if (output.optional) output.shape.reset();
  if (!output.shape) {
    output.elements.reset();
    return;
  }
  require(output.shape->size() <= kMaxRank, "its result has more than ", kMaxRank, " axes");
  for (const Dim& dim : *output.shape) {
    require(!dim.is_constant() || dim.value() >= 0, "its result would have shape ", *output.shape);
  }
  check_size(*output.shape, "its result");
  if (!output.elements || output.constant) return;
  if (output.dtype == DType::Int32) {
    // A size may not fit in 32 bits, and symbols cannot wrap.
    for (Dim& dim : *output.elements)
      dim = dim.is_constant() ? static_cast<int32_t>(dim.value()) : Dim::unknown_integer();
  }
  const auto shape = output.concrete_shape();
  if (!shape || count_of(*shape) != std::ssize(*output.elements) ||
      count_of(*shape) > Fact::kMostElements) {
    output.elements.reset();
  } else if (const auto values = to_ints(*output.elements)) {
    output = Fact::of(converted(Tensor::of(*values), output.dtype).reshaped(*shape));
  }
}

void Inference::fold() {
  const auto known = [](const Fact* fact) { return fact == nullptr || fact->constant; };
  const auto small = [](const Fact& fact) {
    const auto shape = fact.concrete_shape();
    return shape && count_of(*shape) <= kMostFolded && is(fact.dtype, Tensors & ~Strings) &&
           !fact.constant;
  };
  if (!std::ranges::all_of(inputs_, known) || !std::ranges::all_of(outputs_, small)) return;
  if (!can_evaluate(node)) return;
  std::vector<Tensor> results;
  try {
    const ContextScope limit(&RunContext::work_limit, kMostFoldedWork);
    results = evaluate(*this);
  } catch (const WorkLimitPassed&) {
    return;
  }
  for (size_t i = 0; i < results.size(); ++i) outputs_[i] = Fact::of(std::move(results[i]));
}

const Fact& Inference::in(size_t input) const {
  require(has(input), "its input ", input, " is missing");
  return *inputs_[input];
}

const Dims& Inference::shape(size_t input) const {
  const Fact& fact = in(input);
  if (!fact.shape) postpone();
  return *fact.shape;
}

const Dims& Inference::shape(size_t input, size_t rank) const {
  const Dims& dims = shape(input);
  require(dims.size() == rank, "its input ", input, " has shape ", dims, ", but needs ", rank,
          " axes");
  return dims;
}

size_t Inference::axis(int64_t fallback) const {
  return normalize_axis(attributes.integer("axis", fallback), rank(0));
}

const Tensor* Inference::try_tensor(size_t input) {
  if (in(input).constant) return &in(input).constant;
  const Tensor* contents = peek_ ? peek_(input) : nullptr;
  lacked_contents_ |= contents == nullptr;
  return contents;
}

const Tensor& Inference::tensor(size_t input) {
  const Tensor* contents = try_tensor(input);
  if (contents == nullptr) postpone();
  return *contents;
}

Dims Inference::elements(size_t input) {
  expect(input, Integers);
  const Fact& fact = in(input);
  if (fact.elements) return *fact.elements;
  if (const Tensor* contents = try_tensor(input)) return to_dims(contents->to_ints());
  const Dim count = product(shape(input));
  if (!count.is_constant() || count.value() > Fact::kMostElements) postpone();
  Dims unknowns(count.value());
  std::ranges::generate(unknowns, Dim::unknown_integer);
  return unknowns;
}

void Inference::expect(size_t input, int types) const {
  const Fact& fact = in(input);
  if (fact.dtype == DType::Undefined) {
    // With a shape, this is an optional that turned out absent; without, a type not known yet.
    require(!fact.shape || (types & Containers) != 0, "its input ", input, " is absent");
  } else {
    require(is(fact.dtype, types), "its input ", input, " cannot have type ", fact.dtype);
  }
}

void Inference::expect_same_types(size_t first, size_t second) const {
  if (!has(first) || !has(second)) return;
  const DType a = dtype(first);
  const DType b = dtype(second);
  require(a == b || a == DType::Undefined || b == DType::Undefined, "its inputs ", first, " and ",
          second, " must have one type, but are ", a, " and ", b);
}

void Inference::set_type(size_t output, DType dtype) {
  if (output < outputs_.size()) outputs_[output].dtype = dtype;
}

void Inference::set_shape(size_t output, Dims shape) {
  if (output < outputs_.size()) outputs_[output].shape = std::move(shape);
}

void Inference::postpone() { throw Postponed{}; }

void infer_same_shape(Inference& rule) { rule.out().shape = rule.in(0).shape; }

void infer_broadcast(Inference& rule) {
  for (size_t i = 1; i < rule.input_count(); ++i) rule.expect_same_types(0, i);
  Dims shape = rule.shape(0);
  for (size_t i = 1; i < rule.input_count(); ++i) shape = broadcast(shape, rule.shape(i));
  rule.set_shape(std::move(shape));
}

std::vector<Fact> facts_on_entry(const Node& node) {
  require(node.op->enter != nullptr, "it takes no graph as an attribute");
  Inference rule(node);
  return node.op->enter(rule);
}

Error blame(const Node& node, const Error& error) {
  // The Ifs that choose among a node's ranks all bear its name.
  const std::string prefix = cat(node.origin, ": ");
  const std::string_view cause = error.what();
  return {error.fault(), cause.starts_with(prefix) ? std::string(cause) : cat(prefix, cause)};
}

}  // namespace graphkiln
