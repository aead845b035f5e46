#include "backends/cpu/elementwise/fusion.h"

#include <algorithm>

namespace graphkiln::cpu {
namespace {

size_t anchor_inputs(const Node& node) { return node.attributes.integer("anchor_inputs", 0); }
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
  if (anchor_inputs(reader) > 0 && anchor_inputs(*writer) > 0) return false;
  const auto operands = std::span(reader.inputs).subspan(anchor_inputs(reader));
  return std::cmp_equal(std::ranges::count(operands, value), value->uses()) &&
         reader.inputs.size() + writer->inputs.size() <= kMostOperands &&
         formula_of(reader.attributes).size() + formula_of(writer->attributes).size() <=
             kMostTerms &&
         !is_broadcast(value->fact, reader.output()->fact);
}

void absorb(Graph& graph, Node& reader, Node& writer) {
  const Node& leader = anchor_inputs(reader) > 0 || anchor_inputs(writer) == 0 ? reader : writer;
  Values inputs = leader.inputs;
  inputs.resize(anchor_inputs(leader));
  Formula formula;
  int64_t absorbed = Term::kAnchor;
  for (const Node* node : {&writer, &reader}) {
    const auto earlier_terms = static_cast<int64_t>(formula.size());
    for (Term term : formula_of(node->attributes)) {
      for (int64_t& source : term.sources) {
        if (source < 0) {
          source -= source < Term::kAnchor ? earlier_terms : 0;
        } else if (Value* value = node->inputs[source]; value == writer.output()) {
          source = absorbed;
        } else {
          source =
              std::find(inputs.begin() + std::ssize(std::span(inputs).first(anchor_inputs(leader))),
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

Attributes as_anchor(Attributes attributes, size_t inputs) {
  attributes.set("anchor_inputs", static_cast<int64_t>(inputs));
  set_formula(attributes, {});
  return attributes;
}

void check_formula(Inference& rule, size_t anchor_inputs) {
  const auto check = [](bool condition) { require(condition, "its formula is malformed"); };
  std::span<const int64_t> code;
  if (rule.attributes.has("formula")) code = rule.attributes.get<Ints>("formula");
  const auto first = static_cast<int64_t>(anchor_inputs);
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
                          (source == Term::kAnchor && first > 0) ||
                          (source < Term::kAnchor && source > Term::result_of(term));
      check(i < arity ? exists : source == Term::kNone);
    }
  }
  for (size_t i = anchor_inputs; i < rule.input_count(); ++i) expect_float(rule, i);
}

void infer_anchor(Inference& rule, std::string_view type, const Shape& packed, size_t count) {
  const Op& op = *find_op(type);
  std::vector<const Fact*> inputs(count > 0 ? count : op.inputs.most);
  require(anchor_inputs(rule.node) == inputs.size(), "it miscounts its own inputs");
  check_formula(rule, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = rule.has(i) ? &rule.in(i) : nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (rule.has(i) && (i != 1 || packed.empty())) expect_float(rule, i);
  }
  const Fact unpacked{.dtype = DType::Float32, .shape = to_dims(packed)};
  if (!packed.empty()) inputs[1] = &unpacked;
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
    for (size_t i = anchor_inputs(node); i < node.inputs.size();) {
      if (can_absorb(node, node.inputs[i])) {
        absorb(graph, node, *node.inputs[i]->producer);
        i = anchor_inputs(node);
      } else {
        ++i;
      }
    }
  }
  graph.sweep();
}

}  // namespace graphkiln::cpu
