#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/tensor/dtype.h"

namespace graphkiln::device {

// Which of several ways was fastest for each problem. They last in a text file, to which any number
// of processes may append. Use them while holding the device's queue.
class Choices {
 public:
  // With `afresh`, the file's are ignored, and even small problems are timed, at length.
  explicit Choices(std::string path = "", bool afresh = false);

  bool afresh() const { return afresh_; }
  std::optional<size_t> find(const std::string& problem) const;
  void add(const std::string& problem, size_t choice);

 private:
  std::string path_;
  bool afresh_;
  std::map<std::string, size_t> known_;
};

// What the trials found of one operator, from one type to another.
struct Finding {
  std::vector<int> slots;  // those that work, the likeliest to be fast first
  std::string fault;       // of one that does not
};

// What is known of a device's operators.
class Findings {
 public:
  // An empty `fault` means that the slot works.
  void add(const std::string& name, DType operand, DType result, int slot, std::string fault);
  // Null if the device does not claim to have it.
  const Finding* find(const char* name, DType operand, DType result) const;
  // Whether it works in any type.
  bool has(std::string_view name) const;

  std::shared_ptr<Choices> choices = std::make_shared<Choices>();

 private:
  std::map<std::tuple<std::string, DType, DType>, Finding> findings_;
};

}  // namespace graphkiln::device
