#include "graph/dim.h"

#include <gtest/gtest.h>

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
