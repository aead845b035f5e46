#pragma once

#include <functional>

namespace graphkiln {

// While it lives, loads and runs on this thread call `look` between nodes and within long loops,
// every `seconds` at most. It stops them by throwing. Watches nest.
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
