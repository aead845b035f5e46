#include "optimizer/engine/pattern.h"

#include <gtest/gtest.h>

namespace graphkiln {
namespace {

class PatternTest : public testing::Test {
 protected:
  Value* op(const char* type, Values inputs) {
    return graph.add_node(type, std::move(inputs), 1).output();
  }
  static bool matches(std::string_view text, Value* value) {
    return Pattern(text).match(value, [](const Match&) { return true; });
  }

  Graph graph;
  Value* x = graph.add_value("x");
  Value* y = graph.add_value("y");
};

TEST_F(PatternTest, OnlyCommutativeOperandsSwap) {
  Value* half = graph.add_constant(Tensor::scalar(0.5F));
  EXPECT_TRUE(matches("Mul(a, 0.5)", op("Mul", {half, x})));
  EXPECT_FALSE(matches("Div(a, 0.5)", op("Div", {half, x})));
  EXPECT_FALSE(matches("Mul(a, 0.51)", op("Mul", {half, x})));
}

TEST_F(PatternTest, ARepeatedNameBacktracksToOneValue) {
  Value* sum = op("Add", {x, y});
  EXPECT_TRUE(matches("Div(Add(a, b), a)", op("Div", {sum, y})));
  EXPECT_FALSE(matches("Div(Add(a, a), b)", op("Div", {sum, y})));
}

TEST_F(PatternTest, InputsAreLeftOutOnlyWhereAllowed) {
  EXPECT_TRUE(matches("Clip(a, low?, high?)", op("Clip", {x, nullptr, y})));
  EXPECT_FALSE(matches("Clip(a, low, high)", op("Clip", {x, nullptr, y})));
  EXPECT_FALSE(matches("Clip(a, low?)", op("Clip", {x, nullptr, y})));
}

TEST_F(PatternTest, AnOutsideUseOpensAMatch) {
  Value* inner = op("Neg", {x});
  Value* root = op("Exp", {inner});
  const auto closed = [](const Match& match) { return match.is_closed(); };
  EXPECT_TRUE(Pattern("Exp(Neg(a))").match(root, closed));
  graph.set_outputs({inner});
  EXPECT_FALSE(Pattern("Exp(Neg(a))").match(root, closed));
}

}  // namespace
}  // namespace graphkiln
