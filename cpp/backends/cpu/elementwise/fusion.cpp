#include "backends/cpu/elementwise/fusion.h"

#include <algorithm>

namespace graphkiln::cpu {
namespace {

size_t anchor_inputs(const Node& node) { return node.attributes.integer("anchor_inputs", 0); }
bool is_fused(const Node& node) {
  return node.type.starts_with("graphkiln.") && node.attributes.has("program");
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
         program_of(reader.attributes).size() + program_of(writer->attributes).size() <=
             kMostInstructions &&
         !is_broadcast(value->fact, reader.output()->fact);
}

void absorb(Graph& graph, Node& reader, Node& writer) {
  const Node& leader = anchor_inputs(reader) > 0 || anchor_inputs(writer) == 0 ? reader : writer;
  Values inputs = leader.inputs;
  inputs.resize(anchor_inputs(leader));
  const auto own = std::ssize(inputs);
  Instructions program;
  int64_t absorbed = Instruction::kAnchor;
  for (const Node* node : {&writer, &reader}) {
    const auto earlier = static_cast<int64_t>(program.size());
    for (Instruction instruction : program_of(node->attributes)) {
      for (int64_t& source : instruction.sources) {
        if (source < 0) {
          source -= source < Instruction::kAnchor ? earlier : 0;
        } else if (Value* value = node->inputs[source]; value == writer.output()) {
          source = absorbed;
        } else {
          source = std::find(inputs.begin() + own, inputs.end(), value) - inputs.begin();
          if (source == std::ssize(inputs)) inputs.push_back(value);
        }
      }
      program.push_back(instruction);
    }
    if (!program.empty()) absorbed = Instruction::result_of(program.size() - 1);
  }
  reader.type = leader.type;
  reader.origin = leader.origin;
  reader.rule = leader.rule;
  reader.op = leader.op;
  reader.attributes = leader.attributes;
  set_program(reader.attributes, program);
  graph.set_inputs(reader, std::move(inputs));
  graph.erase_if_unused(writer);
}

}  // namespace

Attributes as_anchor(Attributes attributes, size_t inputs) {
  attributes.set("anchor_inputs", static_cast<int64_t>(inputs));
  set_program(attributes, {});
  return attributes;
}

void infer_anchor(Inference& rule, std::string_view type, const Shape& packed, size_t count) {
  const Op& op = *find_op(type);
  std::vector<const Fact*> inputs(count > 0 ? count : op.inputs.most);
  require(anchor_inputs(rule.node) == inputs.size(), "it miscounts its own inputs");
  check_program(rule, inputs.size());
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
