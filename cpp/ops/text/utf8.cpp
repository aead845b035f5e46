#include "ops/text/utf8.h"

#include <array>
#include <bit>
#include <clocale>
#include <cwctype>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include "base/error.h"
#include "base/lazily.h"

namespace graphkiln {
namespace {

constexpr char32_t kStrayBytes = 0xdc00;
// The first character that takes two, three and four bytes.
constexpr std::array<char32_t, 3> kFirstOfLength{0x80, 0x800, 0x10000};

locale_t unicode_locale() {
  locale_t locale = lazily([] {
    for (const char* name : {"C.UTF-8", "en_US.UTF-8", "UTF-8"}) {
      if (locale_t found = newlocale(LC_CTYPE_MASK, name, nullptr)) return found;
    }
    return locale_t{};
  });
  if (locale == nullptr)
    raise(Fault::Resource, "changing the case of letters beyond ASCII needs the C.UTF-8 locale");
  return locale;
}

}  // namespace

std::u32string decode_utf8(std::string_view text) {
  std::u32string characters;
  while (!text.empty()) {
    const auto lead = static_cast<uint8_t>(text[0]);
    const size_t length = std::countl_one(lead);
    bool valid = length >= 2 && length <= 4 && length <= text.size();
    char32_t code = lead & (0x7fU >> length);
    for (size_t i = 1; valid && i < length; ++i) {
      valid = (text[i] & 0xc0) == 0x80;
      code = code << 6 | (text[i] & 0x3f);
    }
    valid = valid && code >= kFirstOfLength[length - 2] && code <= kLastCharacter &&
            (code < 0xd800 || code > 0xdfff);
    characters += valid || length == 0 ? code : kStrayBytes + lead;
    text.remove_prefix(valid ? length : 1);
  }
  return characters;
}

std::string encode_utf8(std::u32string_view characters) {
  std::string text;
  for (const char32_t code : characters) {
    if (code < 0x80 || (code & ~0xffU) == kStrayBytes) {
      text += static_cast<char>(code);
      continue;
    }
    int rest = code < kFirstOfLength[1] ? 1 : code < kFirstOfLength[2] ? 2 : 3;
    text += static_cast<char>(0xff80U >> rest | code >> (6 * rest));
    while (rest-- > 0) text += static_cast<char>(0x80 | (code >> (6 * rest) & 0x3f));
  }
  return text;
}

char32_t to_lower(char32_t character) {
  if (character >= 0x80) return towlower_l(character, unicode_locale());
  return character >= 'A' && character <= 'Z' ? character + ('a' - 'A') : character;
}

char32_t to_upper(char32_t character) {
  if (character >= 0x80) return towupper_l(character, unicode_locale());
  return character >= 'a' && character <= 'z' ? character - ('a' - 'A') : character;
}

}  // namespace graphkiln
