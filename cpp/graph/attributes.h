#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/tensor/tensor.h"

namespace graphkiln {

class Graph;

using Body = std::shared_ptr<Graph>;
using Attribute = std::variant<int64_t, float, std::string, Tensor, Ints, std::vector<float>,
                               std::vector<std::string>, Body>;

// A node's attributes. Asking for one by the wrong type is an error in the model.
class Attributes {
 public:
  struct Entry {
    std::string name;
    Attribute value;
  };

  Attributes();
  Attributes(std::initializer_list<Entry> entries);
  Attributes(const Attributes& other);
  Attributes(Attributes&& other) noexcept;
  Attributes& operator=(Attributes other) noexcept;
  ~Attributes();

  const Attribute* find(std::string_view name) const;
  bool has(std::string_view name) const { return find(name) != nullptr; }
  void set(std::string_view name, Attribute value);
  void erase(std::string_view name);
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

  // A required attribute.
  template <class T>
  const T& get(std::string_view name) const {
    const T* value = std::get_if<T>(find(name));
    if (value == nullptr) refuse(name);
    return *value;
  }

  int64_t integer(std::string_view name, int64_t fallback) const;
  bool flag(std::string_view name, bool fallback = false) const;
  float real(std::string_view name, float fallback) const;
  std::string_view text(std::string_view name, std::string_view fallback) const;
  Ints ints(std::string_view name, Ints fallback = {}) const;

  friend bool operator==(const Attributes& a, const Attributes& b);

 private:
  [[noreturn]] void refuse(std::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace graphkiln
