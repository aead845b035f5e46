#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "base/tensor/tensor.h"

namespace graphkiln {
namespace {

Ints offsets(const Layout& layout) {
  Ints result(layout.count());
  for (int64_t i = 0; i < layout.count(); ++i) result[i] = offset_of(layout, i, layout.rank());
  return result;
}

Layout random_transposition(std::mt19937& random, int64_t longest) {
  Shape shape(1 + random() % 4);
  for (int64_t& size : shape) size = 1 + static_cast<int64_t>(random() % longest);
  Ints order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  return Layout::dense(shape).transposed(order);
}

TEST(Layout, AReshapedViewKeepsItsElementsInOrder) {
  std::mt19937 random(1);
  int strided_views = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Layout source = random_transposition(random, 6);
    Shape target;
    for (int64_t rest = source.count(); rest > 1; rest /= target.back()) {
      target.push_back(std::gcd(rest, 1 + static_cast<int64_t>(random() % 12)));
    }
    Layout view = source;
    if (!view.reshape(target)) continue;
    strided_views += source.is_dense() ? 0 : 1;
    ASSERT_EQ(offsets(view), offsets(source));
  }
  EXPECT_GT(strided_views, 50);
}

TEST(Layout, CopiesFollowTheStrides) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const Layout layout = random_transposition(random, 21);
    const Tensor source = Tensor::empty(DType::Int32, {layout.count()});
    std::ranges::generate(source.span<int32_t>(), [next = 0]() mutable { return next++; });
    ASSERT_EQ(source.gathered(layout).to_ints(), offsets(layout));
  }
}

}  // namespace
}  // namespace graphkiln
