#pragma once

#include <string_view>
#include <vector>

#include "ops/core/inference.h"
#include "optimizer/engine/rule.h"
#include "runtime/bind/binder.h"

namespace graphkiln::cpu {

// A tuned kernel for one node type. `bind` emits its steps, or returns false, having emitted none,
// to leave these operands to the next kernel, and at last to the portable one.
struct Kernel {
  std::string_view type;
  bool (*bind)(Binder&);
  int priority = 0;  // the highest for a type is asked first; no two may be equal
  // For an operator that decomposes, whose kernel must take all operands: the name by which users
  // switch the kernel off.
  std::string_view rule = {};
};

// Copies a lowered node's fields to its attributes, or back.
class Parameters {
 public:
  explicit Parameters(const Attributes& from) : from_(&from) {}
  explicit Parameters(Attributes* to) : to_(to) {}

  template <class T>
  void operator()(std::string_view name, T& field) const {
    using Stored = std::conditional_t<std::is_enum_v<T> || std::is_integral_v<T>, int64_t, T>;
    if (to_ != nullptr) return to_->set(name, static_cast<Stored>(field));
    field = static_cast<T>(from_->get<Stored>(name));
  }

 private:
  const Attributes* from_ = nullptr;
  Attributes* to_ = nullptr;
};

// A lowered node is a struct of its parameters, with
//
//   kType                             "graphkiln.Name"
//   void parameters(Parameters p)     calls `p(name, field)` for each field, if it has any
//   void infer(Inference&) const      its shape rule
//   void bind(Binder&) const          its kernel
//
// It may come from a .kiln file, so `infer` must check every parameter, type and packed size.
struct LoweredOp {
  Op op;
  bool (*bind)(Binder&);
};

template <class N>
N read_node(const Attributes& attributes) {
  N node{};
  if constexpr (requires { &N::parameters; }) node.parameters(Parameters(attributes));
  return node;
}

// `attributes` are those of the standard operator that it stands for.
template <class N>
Values build_node(Builder& b, N node, Values inputs, Attributes attributes = {},
                  size_t outputs = 1) {
  if constexpr (requires { &N::parameters; }) node.parameters(Parameters(&attributes));
  return b.op(std::string(N::kType), std::move(inputs), std::move(attributes), outputs);
}

template <class N>
LoweredOp lowered(Arity inputs, Arity outputs = {}) {
  return {{.name = N::kType,
           .inputs = inputs,
           .outputs = outputs,
           .infer = [](Inference& rule) { read_node<N>(rule.attributes).infer(rule); }},
          [](Binder& binder) {
            read_node<N>(binder.attributes()).bind(binder);
            return true;
          }};
}

// A static `Registration` adds all that one file has to the backend.
struct Registration {
  struct Entries {
    std::vector<LoweredOp> nodes;
    // Rules that span several nodes run first, so that they see them all intact.
    std::vector<Rule> region_rules, node_rules;
    std::vector<Kernel> kernels;
  };
  explicit Registration(const Entries& entries);
};

// Applies the rules to a graph, but not to its bodies.
void apply_lowering_rules(Graph& graph);
// For an operator that decomposes.
bool has_tuned_kernel(std::string_view type);
// Returns false if no kernel takes the node.
bool bind_tuned_kernel(Binder& binder);

inline bool is_float(const Value* value) { return value->fact.dtype == DType::Float32; }

// These let a type pass that is not known until a run.
void expect_type(Inference& rule, size_t input, DType dtype);
inline void expect_float(Inference& rule, size_t input) {
  expect_type(rule, input, DType::Float32);
}

}  // namespace graphkiln::cpu
