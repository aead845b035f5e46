// An exiting interpreter ends a daemon thread by unwinding it when it asks for the GIL. Through
// our frames that would abort the process, so such a thread is put to sleep first.

#include "python/gil.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <utility>

namespace graphkiln {
namespace {

namespace nb = nanobind;

constexpr int kMostMillisecondsAtExit = 5000;
constexpr double kSecondsBetweenSignals = 0.1;

std::atomic<bool> is_closed = false;
std::atomic<int> threads_inside = 0;  // of a Locked
thread_local int depth = 0;
thread_local bool is_unlocked = false;
thread_local bool is_exiting = false;

[[noreturn]] void sleep_for_good() {
  while (true) pause();
}

void close_if_exiting(void*) noexcept {
  if (!is_exiting) return;
  is_closed = true;
  const Unlocked unlocked;
  for (int waited = 0; threads_inside > 0 && waited < kMostMillisecondsAtExit; ++waited)
    usleep(1000);
}

void handle_signals() {
  // Python runs its handlers on the main thread only.
  if (gettid() != getpid()) return;
  const Locked locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

Unlocked::Unlocked() : state_(PyEval_SaveThread()) { is_unlocked = true; }

Unlocked::~Unlocked() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    sleep_for_good();
  }
  is_unlocked = false;
}

Interruptible::Interruptible() : signals_(kSecondsBetweenSignals, handle_signals) {}

Locked::Locked() : was_unlocked_(std::exchange(is_unlocked, false)) {
  if (depth++ == 0) {
    ++threads_inside;
    if (is_closed && !is_exiting) {
      --threads_inside;
      if (!was_unlocked_) PyEval_SaveThread();
      sleep_for_good();
    }
  }
  state_ = PyGILState_Ensure();
}

Locked::~Locked() {
  PyGILState_Release(state_);
  is_unlocked = was_unlocked_;
  if (--depth == 0) --threads_inside;
}

void guard_exit() {
  pthread_atfork(nullptr, nullptr, [] { threads_inside = depth > 0 ? 1 : 0; });
  // Other exit functions may still wait for runs. Arguments are dropped after all have been called.
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([](nb::handle) { is_exiting = true; }),
      nb::capsule(&is_closed, close_if_exiting));
}

}  // namespace graphkiln
