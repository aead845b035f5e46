#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"
#include "ops/core/op.h"

namespace graphkiln {

// What a shape rule sees. The same rule runs on symbols at load and on numbers at bind.
//
// A rule just asks for what it needs. If that is not known yet, the request ends the rule, and the
// outputs keep what was set so far; so set types first. A size that only the kernel can tell is
// `Dim::unknown()`.
class Inference {
 public:
  // Gives the contents of an input that is not a constant, or null.
  using Peek = std::function<const Tensor*(size_t)>;

  Inference(const Node& node, std::vector<const Fact*> inputs, Peek peek = nullptr);
  // On the facts that the node's input values carry.
  explicit Inference(const Node& node);

  // Runs the node's rule, and its kernel too if the inputs are constants and the outputs small.
  std::vector<Fact>& run();
  // Whether the rule asked for contents that were not at hand.
  bool lacked_contents() const { return lacked_contents_; }

  const Node& node;
  const Attributes& attributes;

  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return outputs_.size(); }
  bool has(size_t input) const { return input < inputs_.size() && inputs_[input] != nullptr; }
  const Fact& in(size_t input) const;
  Fact& out(size_t output = 0) { return outputs_.at(output); }

  DType dtype(size_t input) const { return in(input).dtype; }
  const Dims& shape(size_t input) const;
  // The same, checked to have this rank.
  const Dims& shape(size_t input, size_t rank) const;
  size_t rank(size_t input) const { return shape(input).size(); }
  // The attribute "axis", checked against the first input's rank.
  size_t axis(int64_t fallback) const;

  // An input's contents. In a run, asking ties the plan to them: ask only for what decides a shape.
  const Tensor& tensor(size_t input);
  const Tensor* try_tensor(size_t input);
  Ints ints(size_t input) { return tensor(input).to_ints(); }
  // The contents of a short integer tensor, in symbols where they are not known.
  Dims elements(size_t input);

  void expect(size_t input, int types) const;
  void expect_same_types(size_t first, size_t second) const;
  // Does nothing for an output that the node leaves out.
  void set_type(size_t output, DType dtype);
  void set_shape(size_t output, Dims shape);
  void set_shape(Dims shape) { set_shape(0, std::move(shape)); }

  // Ends the rule for lack of knowledge.
  [[noreturn]] static void postpone();

 private:
  void check_signature() const;
  void settle(Fact& output) const;
  void fold();

  std::vector<const Fact*> inputs_;
  std::vector<Fact> outputs_;
  Peek peek_;
  bool lacked_contents_ = false;
};

// Shape rules that many operators share.
void infer_same_shape(Inference& rule);
void infer_broadcast(Inference& rule);  // of all inputs, which have one type

// The facts about the inputs of a node's bodies, from the operator's `enter`.
std::vector<Fact> facts_on_entry(const Node& node);

// The same error, told about a node.
Error blame(const Node& node, const Error& error);

}  // namespace graphkiln
