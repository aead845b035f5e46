#include "backends/cpu/fusion.h"

#include <algorithm>

#include "backends/cpu/kernels.h"

namespace graphkiln::cpu {
namespace {

size_t head_inputs(const Node& node) { return node.attributes.integer("head_inputs", 0); }
bool is_fused(const Node& node) {
  return node.type.starts_with("graphkiln.") && node.attributes.has("formula");
}

// Fusing a value that its reader broadcasts would compute it over and over.
bool is_broadcast(const Fact& part, const Fact& whole) {
  if (!part.shape || !whole.shape) return false;
  const auto is_wide = [](const Dim& dim) { return dim != 1; };
  return std::ranges::count_if(*part.shape, is_wide) <
             std::ranges::count_if(*whole.shape, is_wide) ||
         part.shape->size() != whole.shape->size();
}

bool can_absorb(const Node& reader, const Value* value) {
  const Node* writer = value->producer;
  if (writer == nullptr || !is_fused(*writer)) return false;
  if (head_inputs(reader) > 0 && head_inputs(*writer) > 0) return false;
  const auto operands = std::span(reader.inputs).subspan(head_inputs(reader));
  return std::cmp_equal(std::ranges::count(operands, value), value->uses()) &&
         reader.inputs.size() + writer->inputs.size() <= kMostOperands &&
         formula_of(reader.attributes).size() + formula_of(writer->attributes).size() <=
             kMostTerms &&
         !is_broadcast(value->fact, reader.output()->fact);
}

void absorb(Graph& graph, Node& reader, Node& writer) {
  const Node& leader = head_inputs(reader) > 0 || head_inputs(writer) == 0 ? reader : writer;
  Values inputs = leader.inputs;
  inputs.resize(head_inputs(leader));
  Formula formula;
  int64_t absorbed = Term::kHead;
  for (const Node* node : {&writer, &reader}) {
    const auto earlier_terms = static_cast<int64_t>(formula.size());
    for (Term term : formula_of(node->attributes)) {
      for (int64_t& source : term.sources) {
        if (source < 0) {
          source -= source < Term::kHead ? earlier_terms : 0;
        } else if (Value* value = node->inputs[source]; value == writer.output()) {
          source = absorbed;
        } else {
          source =
              std::find(inputs.begin() + std::ssize(std::span(inputs).first(head_inputs(leader))),
                        inputs.end(), value) -
              inputs.begin();
          if (source == std::ssize(inputs)) inputs.push_back(value);
        }
      }
      formula.push_back(term);
    }
    if (!formula.empty()) absorbed = Term::result_of(formula.size() - 1);
  }
  reader.type = leader.type;
  reader.origin = leader.origin;
  reader.rule = leader.rule;
  reader.op = leader.op;
  reader.attributes = leader.attributes;
  set_formula(reader.attributes, formula);
  graph.set_inputs(reader, std::move(inputs));
  graph.erase_if_unused(writer);
}

}  // namespace

Value* map(Builder& b, Opcode opcode, Values operands) {
  if (!std::ranges::all_of(operands, [](const Value* v) { return v != nullptr && is_float(v); }))
    return nullptr;
  Term term{opcode};
  for (size_t i = 0; i < operands.size(); ++i) term.sources.at(i) = static_cast<int64_t>(i);
  Attributes attributes;
  set_formula(attributes, {term});
  return b.op("graphkiln.Map", std::move(operands), std::move(attributes));
}

Value* head(Builder& b, std::string type, Values inputs, const Value* weights, Attributes more) {
  Attributes attributes = b.attributes;
  attributes.erase("packed_from");  // not to be taken from a model
  for (const auto& [name, value] : more) attributes.set(name, value);
  if (inputs[1] != weights) attributes.set("packed_from", weights->constant().shape);
  attributes.set("head_inputs", std::ssize(inputs));
  set_formula(attributes, {});
  return b.op(std::move(type), std::move(inputs), std::move(attributes));
}

void expect_type(Inference& rule, size_t input, DType dtype) {
  const Fact& fact = rule.in(input);
  require(fact.dtype == dtype || (fact.dtype == DType::Undefined && !fact.shape), "its input ",
          input, " cannot have type ", fact.dtype);
}

void check_formula(Inference& rule, size_t head_inputs) {
  const auto check = [](bool condition) { require(condition, "its formula is malformed"); };
  std::span<const int64_t> code;
  if (rule.attributes.has("formula")) code = rule.attributes.get<Ints>("formula");
  const auto first = static_cast<int64_t>(head_inputs);
  const auto count = static_cast<int64_t>(rule.input_count());
  check(code.size() % 4 == 0 && code.size() / 4 <= kMostTerms);
  check(std::cmp_less_equal(count - first, kMostOperands));
  check(!code.empty() || (first > 0 && count <= first));
  for (size_t term = 0; term < code.size() / 4; ++term) {
    const int64_t opcode = code[4 * term];
    check(opcode >= 0 && opcode <= UINT8_MAX);
    const int arity = routines<ElementRoutines>().arity(static_cast<Opcode>(opcode));
    check(arity > 0);
    for (int i = 0; i < 3; ++i) {
      const int64_t source = code[4 * term + 1 + i];
      const bool exists = (source >= first && source < count) ||
                          (source == Term::kHead && first > 0) ||
                          (source < Term::kHead && source > Term::result_of(term));
      check(i < arity ? exists : source == Term::kNone);
    }
  }
  for (size_t i = head_inputs; i < rule.input_count(); ++i) expect_float(rule, i);
}

Shape packed_from(const Inference& rule) {
  constexpr int64_t kMostElements = int64_t{1} << 44;  // so that padding overflows no size
  Shape shape = rule.attributes.ints("packed_from");
  const int64_t count = count_of(shape);
  require(count > 0 && count <= kMostElements, "it cannot pack weights of shape ", shape);
  return shape;
}

void expect_constant(Inference& rule, size_t input, DType dtype, const Shape& shape) {
  const Tensor& packed = rule.in(input).constant;
  require(packed.dtype == dtype && packed.shape == shape && packed.count() > 0,
          "its weights are not packed as its attributes say");
}

void expect_packed(Inference& rule, const Shape& shape) {
  const bool half = rule.dtype(1) == DType::BFloat16;
  expect_constant(rule, 1, half ? DType::BFloat16 : DType::Float32, shape);
}

void infer_head(Inference& rule, std::string_view type, size_t count) {
  const Op& op = *find_op(type);
  std::vector<const Fact*> inputs(count > 0 ? count : op.inputs.most);
  require(head_inputs(rule.node) == inputs.size(), "it miscounts its own inputs");
  check_formula(rule, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = rule.has(i) ? &rule.in(i) : nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (rule.has(i) && (i != 1 || !rule.attributes.has("packed_from"))) expect_float(rule, i);
  }
  const Fact unpacked{.dtype = DType::Float32, .shape = to_dims(packed_from(rule))};
  if (rule.attributes.has("packed_from")) inputs[1] = &unpacked;
  Inference plain(rule.node, inputs);
  op.infer(plain);
  std::optional<Dims>& shape = plain.out().shape;
  for (size_t i = inputs.size(); shape && i < rule.input_count(); ++i)
    shape = broadcast(*shape, rule.shape(i));
  rule.out().shape = std::move(shape);
}

void fuse_elementwise(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (!is_fused(node)) continue;
    for (size_t i = head_inputs(node); i < node.inputs.size();) {
      if (can_absorb(node, node.inputs[i])) {
        absorb(graph, node, *node.inputs[i]->producer);
        i = head_inputs(node);
      } else {
        ++i;
      }
    }
  }
  graph.sweep();
}

}  // namespace graphkiln::cpu
