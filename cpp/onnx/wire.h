#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace graphkiln {

// Steps through the fields of one Protocol Buffers message without copying it.
class Fields {
 public:
  explicit Fields(std::string_view message) : rest_(message) {}

  // Moves to the next field, and returns its number, or zero at the end.
  uint32_t next();
  std::string_view rest() const { return rest_; }

  bool has_bytes() const { return type_ == Delimited; }
  int64_t integer() const;
  float real() const;
  std::string_view bytes() const;
  // Repeated numbers come one to a field, or packed.
  void append_to(std::vector<int64_t>& values) const;
  void append_to(std::vector<float>& values) const;
  void append_to(std::vector<double>& values) const;

 private:
  enum Type : uint8_t { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };

  template <class T>
  void append_fixed(std::vector<T>& values) const;
  std::string_view take(uint64_t size);

  std::string_view rest_, payload_;
  uint64_t varint_ = 0;
  uint8_t type_ = Varint;
};

}  // namespace graphkiln
