#include "ops/math/expression.h"

namespace graphkiln {
namespace {

bool is_one(const Expression& x) { return x.step().op == "Constant" && x.step().numbers[0] == 1; }

}  // namespace

const double* Expression::Step::number(size_t operand) const {
  const Step& step = operands.at(operand).step();
  return step.op == "Constant" ? step.numbers.data() : nullptr;
}

Expression::Expression(double number) : Expression("Constant", {}, {number}) {}

Expression::Expression(std::string_view op, std::vector<Expression> operands,
                       std::vector<double> numbers)
    : step_(std::make_shared<const Step>(Step{op, std::move(operands), std::move(numbers)})) {}

Expression Expression::named(std::string_view op, const Expression& x,
                             const Expression& definition) {
  Expression result = x;
  result.step_ = std::make_shared<const Step>(Step{op, {x}, {}, definition.step_});
  return result;
}

Expression operator+(const Expression& a, const Expression& b) { return {"Add", {a, b}}; }
Expression operator-(const Expression& a, const Expression& b) { return {"Sub", {a, b}}; }
Expression operator-(const Expression& x) { return {"Neg", {x}}; }
Expression operator<(const Expression& a, const Expression& b) { return {"Less", {a, b}}; }

Expression operator*(const Expression& a, const Expression& b) {
  return is_one(a) ? b : is_one(b) ? a : Expression("Mul", {a, b});
}

Expression operator/(const Expression& a, const Expression& b) {
  return is_one(b) ? a : Expression("Div", {a, b});
}

}  // namespace graphkiln
