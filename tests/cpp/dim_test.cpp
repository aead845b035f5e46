#include "graph/dim.h"

#include <gtest/gtest.h>

#include <random>

#include "base/error.h"

namespace graphkiln {
namespace {

TEST(Dim, EqualExpressionsMeetInNormalForm) {
  const Dim a = Dim::unknown();
  const Dim b = Dim::unknown();
  EXPECT_TRUE((a + 1) * (b + 2) == 2 + b + a * 2 + b * a);
  EXPECT_TRUE(a * b * 384 / (b * 12) == a * 32);
  EXPECT_TRUE((a * 2 + 3) / 2 == a + 1);
  EXPECT_TRUE(a / 3 == a / 3);
  EXPECT_TRUE(a - a == 0);
}

TEST(Dim, ProvesNothingThatMayBeFalse) {
  const Dim a = Dim::unknown();
  const Dim b = Dim::unknown();
  EXPECT_FALSE(a / 2 * 2 == a);
  EXPECT_FALSE(differ(a, b));
  EXPECT_FALSE(broadcast(a, b) == a);
  EXPECT_FALSE(min(a, 512) == a);
  EXPECT_FALSE((a - 1).is_non_negative());
  EXPECT_FALSE(Dim::unknown_integer().is_non_negative());
}

TEST(Dim, FollowsAZeroThroughOtherSizes) {
  const Dim a = Dim::unknown();
  const Dim b = Dim::unknown();
  const Dim both = broadcast(a, b).value_or(0);
  EXPECT_TRUE(broadcast(both, a) == both);
  EXPECT_TRUE(nonzero_or(a, both * 3 / b) == a);
  EXPECT_TRUE(nonzero_or(a + b, a * 2) == a + b);
  EXPECT_TRUE(nonzero_or(nonzero_or(a, 3), b) == nonzero_or(a, 3));
  EXPECT_FALSE(nonzero_or(both, a) == both);
  EXPECT_TRUE(broadcast(nonzero_or(a, 3), a) == nonzero_or(a, 3));
  EXPECT_FALSE(broadcast(nonzero_or(a, 1), a) == nonzero_or(a, 1));
  EXPECT_TRUE((both / (a * b)).rules_out_zero(a));
  EXPECT_TRUE(nonzero_or(a, b).equals_unless_zero(a));
}

TEST(Dim, LongChainsStaySmall) {
  Dim size = Dim::unknown();
  for (int i = 0; i < 10'000; ++i) size = min(size / 2, size / 3 + 1);
  EXPECT_TRUE(size.is_non_negative());
}

// Builds random expressions on symbols and on numbers, which then judge every claim.
TEST(Dim, NumbersBearOutEveryProof) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    Dims symbols{0, 1, 2, -3};
    Dims numbers = symbols;
    for (int i = 0; i < 3; ++i) {
      symbols.push_back(Dim::unknown());
      numbers.emplace_back(random() % 3);
    }
    while (symbols.size() < 24) {
      const size_t i = random() % symbols.size();
      const size_t j = random() % symbols.size();
      const auto apply = [&, function = random() % 8](const Dims& dims) -> std::optional<Dim> {
        const bool sizes = min(numbers[i], numbers[j]).is_non_negative();
        switch (function) {
          case 0: return dims[i] + dims[j];
          case 1: return dims[i] - dims[j];
          case 2: return dims[i] * dims[j];
          case 3: return numbers[j] != 0 ? dims[i] / dims[j] : 0;
          case 4: return min(dims[i], dims[j]);
          case 5: return max(dims[i], dims[j]);
          case 6: return sizes ? broadcast(dims[i], dims[j]) : std::nullopt;
          default: return sizes ? nonzero_or(dims[i], dims[j]) : 0;
        }
      };
      const auto number = apply(numbers);
      if (!number || std::abs(number->value()) > 1000) continue;
      symbols.push_back(apply(symbols).value_or(Dim::unknown()));
      numbers.push_back(*number);
    }
    for (size_t i = 0; i < symbols.size(); ++i) {
      ASSERT_TRUE(!symbols[i].is_non_negative() || numbers[i].value() >= 0) << seed;
      ASSERT_TRUE(!symbols[i].is_positive() || numbers[i].value() > 0) << seed;
      for (size_t j = 0; j < symbols.size(); ++j) {
        const bool equal = numbers[i] == numbers[j];
        const bool zero = numbers[j] == 0;
        ASSERT_TRUE(symbols[i] != symbols[j] || equal) << seed;
        ASSERT_TRUE(!symbols[i].vanishes_with(symbols[j]) || !zero || equal) << seed;
        ASSERT_TRUE(!symbols[i].rules_out_zero(symbols[j]) || !zero) << seed;
        ASSERT_TRUE(!symbols[i].equals_unless_zero(symbols[j]) || zero || equal) << seed;
      }
    }
  }
}

TEST(Dim, DivisionRoundsDown) {
  EXPECT_EQ((Dim(-7) / 2).value(), -4);
  EXPECT_EQ((Dim(7) / -2).value(), -4);
  EXPECT_EQ((Dim(-8) / 2).value(), -4);
}

TEST(Dim, OverflowAndMismatchAreErrors) {
  EXPECT_THROW(Dim(INT64_MAX) + 1, Error);
  EXPECT_THROW(Dim(INT64_MIN) / -1, Error);
  EXPECT_THROW(broadcast(Dims{2, 3}, Dims{2}), Error);
}

}  // namespace
}  // namespace graphkiln
