#pragma once

#include <nanobind/nanobind.h>

#include "base/system/cancellation.h"

namespace graphkiln {

// Releases the GIL while it lives.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

// The same for a load or run, which Python's signal handlers may end by raising.
class Interruptible {
 public:
  Interruptible();

 private:
  Unlocked unlocked_;
  Cancellation signals_;
};

// Holds the GIL while it lives, for running Python code. The interpreter's exit waits for it, and a
// daemon thread that comes too late stops here for good.
class Locked {
 public:
  Locked();
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked();

 private:
  bool was_unlocked_;
  PyGILState_STATE state_;
};

// Called once, when the module is imported.
void guard_exit();

}  // namespace graphkiln
