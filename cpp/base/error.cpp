#include "base/error.h"

#include <array>
#include <charconv>

namespace graphkiln {

void append(std::string& text, std::string_view part) { text += part; }

void append(std::string& text, double part) {
  std::array<char, 32> digits{};
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), part).ptr);
}

void append(std::string& text, const std::vector<int64_t>& shape) {
  text += '(';
  for (size_t i = 0; i < shape.size(); ++i) text += cat(i > 0 ? ", " : "", shape[i]);
  text += shape.size() == 1 ? ",)" : ")";
}

void append_integer(std::string& text, uint64_t bits, bool is_signed) {
  text += is_signed ? std::to_string(static_cast<int64_t>(bits)) : std::to_string(bits);
}

Printable::Printable(const char* literal)
    : part(literal),
      print([](std::string& text, const void* x) { text += static_cast<const char*>(x); }) {}

std::string printed(std::initializer_list<Printable> parts) {
  std::string text;
  for (const auto& [part, print] : parts) print(text, part);
  return text;
}

std::string quote(std::string_view name) {
  constexpr size_t longest = 200;
  constexpr std::string_view hex = "0123456789abcdef";
  std::string text = "\"";
  for (size_t i = 0; i < name.size() && i < longest; ++i) {
    const auto byte = static_cast<unsigned char>(name[i]);
    // U+0080 to U+009F are control characters too.
    const bool c1 = byte == 0xc2 && i + 1 < name.size() && (name[i + 1] & 0xe0) == 0x80;
    if (byte < 0x20 || byte == 0x7f || c1) {
      const auto code = c1 ? static_cast<unsigned char>(name[++i]) : byte;
      text += {'\\', 'x', hex[code >> 4], hex[code & 15]};
    } else {
      text += name[i];
    }
  }
  return text + (name.size() > longest ? "...\"" : "\"");
}

void raise(Fault fault, const std::string& message) { throw Error(fault, message); }

void raise(Fault fault, std::initializer_list<Printable> parts) { raise(fault, printed(parts)); }

}  // namespace graphkiln
