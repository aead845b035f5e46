#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "graph/graph.h"

namespace graphkiln {

// No pattern matches a node with this attribute: a user's kernel may want it as it is.
constexpr std::string_view kReserved = "graphkiln.reserved";

// The values that a pattern's names stood for.
class Match {
 public:
  // Null if the pattern's name met an input that is left out.
  Value* operator[](std::string_view name) const;
  Node& node(std::string_view name) const { return *(*this)[name]->producer; }
  double number(std::string_view name) const { return (*this)[name]->constant().to_double(); }
  // Whether only the matched nodes use the values inside the match, so that replacing the root
  // removes them.
  bool is_closed() const;
  // Whether the ranks of all the named values are known.
  bool has_ranks() const;
  const auto& names() const { return names_; }

 private:
  friend class Pattern;
  std::vector<std::pair<std::string_view, Value*>> names_;
  std::vector<const Node*> nodes_;
};

// A tree of operators, written as calls:
//
//   Mul(x, Sigmoid(x))   a name stands for any value, and for the same one wherever it recurs
//   Div(x, 1.41421)      a number stands for a scalar constant close to it
//   Mul(x, #scale)       # asks for any scalar constant, and $ for any constant
//   mean:ReduceMean(x)   a label names an operator's result
//   Conv(x, w, bias?)    ? lets an input be left out
//   GRU*(x, w, r)        * lets the root have more outputs, which the rule replaces itself
//
// The operands of commutative operators match in either order.
class Pattern {
 public:
  explicit Pattern(std::string_view text);

  const std::string& root() const { return type_; }
  // Tries `accept` on each way in which `value` matches, until it returns true.
  bool match(Value* value, FunctionRef<bool(const Match&)> accept) const;

 private:
  enum class Kind : uint8_t { Any, Optional, Constant, Scalar, Number, Operator };
  using Next = FunctionRef<bool()>;

  Pattern() = default;
  void parse(std::string_view& text);
  bool admits(const Value* value, const Node* user) const;
  bool match(Value* value, const Node* user, Match& found, Next next) const;
  bool match_operands(const Node& node, size_t index, bool swapped, Match& found, Next next) const;

  Kind kind_ = Kind::Any;
  std::string name_, type_;
  double number_ = 0;
  bool many_outputs_ = false;
  std::vector<Pattern> operands_;
};

}  // namespace graphkiln
