// The primitives in which activations are written. On numbers they compute, which gives the
// portable kernel. On an `Expression` they record, and a backend spells the record out.

#pragma once

#include <cmath>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {

class Expression {
 public:
  // Primitives go by the names of ONNX's operators.
  struct Step {
    std::string_view op;
    std::vector<Expression> operands;
    std::vector<double> numbers;           // the value of a "Constant", or the bounds of a "Clip"
    std::shared_ptr<const Step> fallback;  // its definition, if it is no primitive

    // Whether an operand is a constant, and which.
    const double* number(size_t operand) const;
  };

  Expression(double number);  // NOLINT(google-explicit-constructor)
  Expression(std::string_view op, std::vector<Expression> operands,
             std::vector<double> numbers = {});
  // The operator `op` of `x` for a backend that has it, and else `definition`.
  static Expression named(std::string_view op, const Expression& x, const Expression& definition);
  static Expression input() { return {"Input", {}}; }

  const Step& step() const { return *step_; }

  // Calls `apply` once for each step, after its operands. For a step that is no primitive, it may
  // return an empty value.
  template <class V>
  V evaluate(const V& input, FunctionRef<V(const Step&, const std::vector<V>&)> apply) const {
    std::map<const Step*, V> known;
    const auto visit = [&](const auto& self, const Step& step) -> V {
      if (step.op == "Input") return input;
      if (const auto found = known.find(&step); found != known.end()) return found->second;
      std::vector<V> operands;
      for (const Expression& operand : step.operands)
        operands.push_back(self(self, *operand.step_));
      V result = apply(step, operands);
      if (!result && step.fallback) result = self(self, *step.fallback);
      return known[&step] = result;
    };
    return visit(visit, *step_);
  }

 private:
  std::shared_ptr<const Step> step_;
};

Expression operator+(const Expression& a, const Expression& b);
Expression operator-(const Expression& a, const Expression& b);
Expression operator*(const Expression& a, const Expression& b);
Expression operator/(const Expression& a, const Expression& b);
Expression operator-(const Expression& x);
Expression operator<(const Expression& a, const Expression& b);
inline Expression operator>(const Expression& a, const Expression& b) { return b < a; }

namespace primitives {

using std::abs, std::cos, std::erf, std::erfc, std::exp, std::expm1, std::floor, std::log,
    std::log1p, std::sin, std::sqrt, std::tanh;

template <std::floating_point T>
T sigmoid(T x) {
  const T small = exp(-abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}
template <std::floating_point T>
T clamp(T x, double low, double high) {
  return smaller(larger(x, T(low)), T(high));
}
template <std::floating_point T>
T prelu(T x, std::type_identity_t<T> slope) {
  return x < 0 ? slope * x : x;
}
auto where(bool condition, auto a, auto b) { return condition ? a : b; }
// Names a function of `x`, so that a backend may use a native form of it.
template <std::floating_point T>
T named(std::string_view, T, T definition) {
  return definition;
}

using X = const Expression&;
inline Expression abs(X x) { return {"Abs", {x}}; }
inline Expression cos(X x) { return {"Cos", {x}}; }
inline Expression erf(X x) { return {"Erf", {x}}; }
inline Expression erfc(X x) { return {"Erfc", {x}}; }
inline Expression exp(X x) { return {"Exp", {x}}; }
inline Expression expm1(X x) { return {"Expm1", {x}}; }
inline Expression floor(X x) { return {"Floor", {x}}; }
inline Expression log(X x) { return {"Log", {x}}; }
inline Expression log1p(X x) { return {"Log1p", {x}}; }
inline Expression sin(X x) { return {"Sin", {x}}; }
inline Expression sqrt(X x) { return {"Sqrt", {x}}; }
inline Expression tanh(X x) { return {"Tanh", {x}}; }
inline Expression sigmoid(X x) { return {"Sigmoid", {x}}; }
inline Expression clamp(X x, double low, double high) { return {"Clip", {x}, {low, high}}; }
inline Expression prelu(X x, X slope) { return {"PRelu", {x, slope}}; }
inline Expression where(X condition, X a, X b) { return {"Where", {condition, a, b}}; }
inline Expression named(std::string_view op, X x, X definition) {
  return Expression::named(op, x, definition);
}

auto relu(auto x) { return clamp(x, 0, INFINITY); }
auto negative_part(auto x) { return clamp(x, -INFINITY, 0); }

}  // namespace primitives
}  // namespace graphkiln
