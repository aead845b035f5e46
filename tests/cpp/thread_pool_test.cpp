#include "base/system/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "base/error.h"

namespace graphkiln {
namespace {

constexpr int64_t kHeavy = INT32_MAX;

TEST(ThreadPool, EachTaskRunsOnceWhateverElseIsRunning) {
  std::vector<std::jthread> callers;
  for (int threads = 1; threads <= 4; ++threads) {
    callers.emplace_back([threads] {
      const ThreadLimit limit(threads);
      for (int count = 0; count < 200; ++count) {
        std::vector<std::atomic<int>> runs(count);
        parallel_for(count, kHeavy, [&](int64_t i, int thread) {
          EXPECT_LT(thread, threads);
          parallel_for(2, kHeavy, [&](int64_t, int) { ++runs[i]; });
        });
        EXPECT_EQ(std::count(runs.begin(), runs.end(), 2), count);
      }
    });
  }
}

TEST(ThreadPool, AnErrorReachesTheCallerAndThePoolGoesOn) {
  const ThreadLimit limit(3);
  EXPECT_THROW(parallel_for(100, kHeavy, [](int64_t i, int) { require(i != 77, "no"); }), Error);
  std::atomic<int64_t> covered = 0;
  parallel_ranges(100003, 100, [&](int64_t begin, int64_t end) { covered += end - begin; });
  EXPECT_EQ(covered, 100003);
}

}  // namespace
}  // namespace graphkiln
