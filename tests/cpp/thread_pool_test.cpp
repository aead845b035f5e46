#include "base/system/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <set>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/system/budget.h"
#include "base/system/cancellation.h"
#include "base/system/cores.h"

namespace graphkiln {
namespace {

constexpr int64_t kHeavy = INT32_MAX;

// A thread that waits here takes no other task, so all who meet are in progress at once.
class Rendezvous {
 public:
  explicit Rendezvous(int parties) : missing_(parties) {}

  void meet() {
    // The deadline only turns a hang into a failure.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    for (--missing_; missing_ > 0; std::this_thread::yield())
      ASSERT_LT(std::chrono::steady_clock::now(), deadline) << missing_ << " never came";
  }

 private:
  std::atomic<int> missing_;
};

using Threads = std::vector<std::thread::id>;

// Runs a loop of `count` tasks that all go to the rendezvous. Returns who ran each.
Threads meet_in_a_loop(int count, Rendezvous& rendezvous) {
  Threads threads(count);
  parallel_for(count, kHeavy, [&](int64_t i, int) {
    threads[i] = std::this_thread::get_id();
    rendezvous.meet();
  });
  return threads;
}

Threads meet_in_a_loop(int count) {
  Rendezvous rendezvous(count);
  return meet_in_a_loop(count, rendezvous);
}

// Two teams of 6 get at least 3 threads each, however few CPUs the machine has.
TEST(ThreadPool, TwoRunsHaveTheirOwnWorkersAtOnce) {
  Rendezvous rendezvous(6);
  const auto run = [&](Threads& threads) {
    const ThreadTeam team(6);
    threads = meet_in_a_loop(3, rendezvous);
  };
  Threads first;
  Threads second;
  std::thread other(run, std::ref(second));
  run(first);
  other.join();
  std::set all(first.begin(), first.end());
  all.insert(second.begin(), second.end());
  EXPECT_EQ(all.size(), 6);
}

TEST(ThreadPool, ARunMakesRoomForAnotherAndThenGrowsAgain) {
  const int threads = std::max(available_cpus(), 4);
  if (threads > kMaxThreads) GTEST_SKIP() << "no team can fill this machine";
  const ThreadTeam team(threads);
  meet_in_a_loop(threads);
  std::barrier step(2);
  std::thread other([&] {
    const ThreadTeam rival(threads);
    step.arrive_and_wait();
    step.arrive_and_wait();
    meet_in_a_loop(threads / 2);
  });
  step.arrive_and_wait();
  parallel_for(1000, kHeavy, [&](int64_t, int thread) {
    EXPECT_LT(thread, (threads + 1) / 2);
    std::this_thread::yield();
  });
  step.arrive_and_wait();
  other.join();
  meet_in_a_loop(threads);
}

TEST(ThreadPool, AWorkerKeepsItsShareFromLoopToLoopAndRunToRun) {
  const auto run = [] {
    const ThreadTeam team(4);
    const Threads threads = meet_in_a_loop(4);
    EXPECT_EQ(meet_in_a_loop(4), threads);
    return threads;
  };
  EXPECT_EQ(run(), run());
}

TEST(ThreadPool, ARunThatAKernelStartsGetsTheWorkersOfTheRunThatWaits) {
  const ThreadTeam outer(4);
  const Threads threads = meet_in_a_loop(4);
  {
    const ThreadTeam inner(4);
    EXPECT_EQ(meet_in_a_loop(4), threads);
  }
  EXPECT_EQ(meet_in_a_loop(4), threads);
}

TEST(ThreadPool, WorkersSeeTheContextOfTheRunThatTheyServe) {
  for (const uint64_t iteration : {7, 8}) {
    Budget budget(1);
    const ContextScope scope({.budget = &budget, .iteration = iteration});
    const ThreadTeam team(3);
    Rendezvous rendezvous(3);
    parallel_for(3, kHeavy, [&](int64_t, int) {
      rendezvous.meet();
      EXPECT_EQ(run_context().budget, &budget);
      EXPECT_EQ(run_context().iteration, iteration);
      EXPECT_EQ(run_context().threads, 1);
    });
    EXPECT_EQ(run_context().threads, 3);
  }
}

TEST(ThreadPool, CancellationReachesEveryWorker) {
  const ThreadTeam team(4);
  Rendezvous rendezvous(4);
  std::atomic<bool> stop = false;
  const Cancellation cancellation(0, [&] { require(!stop, "stopped"); });
  const auto endless_on_workers = [&](int64_t, int thread) {
    rendezvous.meet();
    stop = true;
    if (thread == 0) return;
    for (;; std::this_thread::yield()) check_cancelled();
  };
  EXPECT_THROW(parallel_for(4, kHeavy, endless_on_workers), Error);
}

TEST(ThreadPool, EachTaskRunsOnceWhateverElseIsRunning) {
  std::vector<std::jthread> callers;
  for (int threads = 1; threads <= 4; ++threads) {
    callers.emplace_back([threads] {
      const ThreadTeam team(threads);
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
  const ThreadTeam team(3);
  EXPECT_THROW(parallel_for(100, kHeavy, [](int64_t i, int) { require(i != 77, "no"); }), Error);
  std::atomic<int64_t> covered = 0;
  parallel_ranges(100003, 100, [&](int64_t begin, int64_t end) { covered += end - begin; });
  EXPECT_EQ(covered, 100003);
}

TEST(ThreadPool, AChildForkedInARunStartsItsOwnWorkers) {
  const ThreadTeam team(3);
  meet_in_a_loop(3);
  const pid_t child = fork();
  meet_in_a_loop(3);
  if (child == 0) _exit(HasFailure() ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace graphkiln
