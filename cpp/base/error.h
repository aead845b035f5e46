#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace graphkiln {

// Whose fault an error is. Each kind is one Python exception class.
enum class Fault : uint8_t { Model, Unsupported, Input, Resource };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

// `append` overloads make a type printable by `cat`.
void append(std::string& text, std::string_view part);
void append(std::string& text, double part);
void append(std::string& text, const std::vector<int64_t>& shape);
void append_integer(std::string& text, uint64_t bits, bool is_signed);
template <std::integral T>
void append(std::string& text, T part) {
  append_integer(text, static_cast<uint64_t>(part), std::is_signed_v<T>);
}

// Refers to anything printable. Hundreds of messages share the code that joins such parts.
struct Printable {
  Printable(const char* literal);
  template <class T>
  Printable(const T& part)
      : part(&part),
        print([](std::string& text, const void* x) { append(text, *static_cast<const T*>(x)); }) {}

  const void* part;
  void (*print)(std::string& text, const void* part);
};

std::string printed(std::initializer_list<Printable> parts);
std::string cat(const auto&... parts) { return printed({parts...}); }

// A name from a model, in quotes and with anything that a terminal would obey escaped.
std::string quote(std::string_view name);

[[noreturn]] void raise(Fault fault, const std::string& message);
[[noreturn, gnu::cold]] void raise(Fault fault, std::initializer_list<Printable> parts);

// Operators say only what is wrong. Their caller adds the node, and blames the inputs in a run.
[[noreturn, gnu::cold, gnu::noinline]] void fail(const auto&... parts) {
  raise(Fault::Model, {parts...});
}

[[noreturn, gnu::cold, gnu::noinline]] void unsupported(const auto&... parts) {
  raise(Fault::Unsupported, {parts...});
}

void require(bool condition, const auto&... parts) {
  if (!condition) fail(parts...);
}

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("a size overflows 64 bits");
  return sum;
}

inline int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail("a size overflows 64 bits");
  return product;
}

}  // namespace graphkiln
