#pragma once

#include <functional>

namespace graphkiln {

// While it lives, runs on this thread call `look` between steps and within long parallel loops,
// every `seconds` at most. It stops a run by throwing. Watches nest.
class Watch {
 public:
  Watch(double seconds, std::function<void()> look);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  static void check();

 private:
  double period_, due_;
  std::function<void()> look_;
  Watch* outer_;
};

}  // namespace graphkiln
