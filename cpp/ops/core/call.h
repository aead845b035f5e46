#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"
#include "ops/core/op.h"

namespace graphkiln {

// What a portable kernel sees: dense operands whose shapes the operator's rule has checked.
class Call {
 public:
  using RunBody = std::function<std::vector<Tensor>(const Graph&, std::vector<Tensor>)>;

  // An output whose shape the rule could not tell has a type but no data. `order` is the
  // permutation by which the operands are transposed, for an operator with `KeepsLayout`.
  Call(const Node& node, std::vector<Tensor> inputs, std::vector<Tensor> outputs,
       const RunBody* run_body = nullptr, std::span<const int64_t> order = {});

  // Runs the node's kernel and returns its outputs.
  std::vector<Tensor> run();

  const Node& node;
  const Attributes& attributes;

  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return outputs_.size(); }
  bool has(size_t input) const { return input < inputs_.size() && inputs_[input]; }
  // Inputs are borrowed: keep one only through `Tensor::retained`.
  const Tensor& in(size_t input) const { return inputs_.at(input); }
  const Tensor& out(size_t output = 0) const { return outputs_.at(output); }
  // The attribute "axis", counted from the start of the first input's axes.
  size_t axis(int64_t fallback) const;
  // Where one of the node's axes is among those of the operands.
  size_t place_of(size_t axis) const;

  // For outputs whose shape depends on data. Both also work if the rule did know the shape.
  const Tensor& allocate(size_t output, Shape shape);
  void set(size_t output, const Tensor& value);

  // Runs the graph in an attribute, on its own inputs followed by the captured values.
  std::vector<Tensor> run_body(std::string_view attribute, std::vector<Tensor> inputs) const;

 private:
  std::vector<Tensor> inputs_, outputs_;
  const RunBody* run_body_;
  std::span<const int64_t> order_;
};

// Whether a node can be computed ahead of a run, given constant inputs.
bool can_evaluate(const Node& node);

// Computes a node whose inputs are all constants, after its rule has run.
std::vector<Tensor> evaluate(Inference& rule);

}  // namespace graphkiln
