#include "runtime/memory/memory_check.h"

#include <gtest/gtest.h>

#include <cmath>

#include "runtime/memory/planner.h"

namespace graphkiln {
namespace {

// One buffer of three floats, which the first step writes and the second reads.
class MemoryCheck : public testing::Test {
 protected:
  void SetUp() override {
    segment.margin = 64;
    segment.buffers.push_back({.dtype = DType::Float32, .count = 3, .first = 0, .last = 1});
    segment.steps.assign(2, {.kernel = "faulty", .operands = {{0, 0}}});
    arena.resize(plan_arena(segment.buffers, false, segment.margin) / sizeof(float));
    values = arena.data() + segment.buffers[0].offset / sizeof(float);
    bases = {reinterpret_cast<std::byte*>(values)};
    prepare_buffers(segment, 0, bases);
  }

  Segment segment;
  std::vector<float> arena;
  float* values = nullptr;
  std::vector<std::byte*> bases;
};

TEST_F(MemoryCheck, PoisonsABufferOutsideItsLifetime) {
  EXPECT_TRUE(std::isnan(values[2]));
  values[2] = 1;
  check_buffers(segment, 0, bases);
  prepare_buffers(segment, 1, bases);
  EXPECT_EQ(values[2], 1);
  check_buffers(segment, 1, bases);
  EXPECT_TRUE(std::isnan(values[2]));
}

TEST_F(MemoryCheck, CatchesAWritePastTheEnd) {
  values[3] = 1;
  EXPECT_THROW(check_buffers(segment, 0, bases), Error);
}

TEST_F(MemoryCheck, CatchesAWriteBeforeTheStart) {
  values[-1] = 1;
  EXPECT_THROW(check_buffers(segment, 0, bases), Error);
}

}  // namespace
}  // namespace graphkiln
