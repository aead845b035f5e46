#include "ops/text/utf8.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <clocale>
#include <cwctype>
#include <vector>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include "base/error.h"
#include "base/lazily.h"
#include "ops/text/category_table.h"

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

struct CategoryRun {
  char32_t end;
  uint32_t category;
};

std::vector<CategoryRun> read_category_runs() {
  std::vector<CategoryRun> runs;
  char32_t end = 0;
  const char* const stop = kCategoryRuns.data() + kCategoryRuns.size();
  for (const char* at = kCategoryRuns.data(); at < stop;) {
    const size_t category = kCategoryCodes.find(*at);
    uint32_t length = 1;
    at = std::from_chars(at + 1, stop, length).ptr;
    runs.push_back({end += length, 1U << category});
  }
  return runs;
}

}  // namespace

std::u32string decode_utf8(std::string_view text) {
  std::u32string characters;
  characters.reserve(text.size());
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

uint32_t category_of(char32_t character) {
  const auto& runs = lazily([] { return read_category_runs(); });
  return std::ranges::upper_bound(runs, character, {}, &CategoryRun::end)->category;
}

uint32_t categories_named(std::string_view name) {
  if (name == "Any") return UINT32_MAX;
  uint32_t categories = 0;
  // The first has the characters that are not assigned, which RE2 leaves out even of "C".
  for (size_t i = 1; i < kCategoryCodes.size() && !name.empty(); ++i) {
    if (kCategoryNames.substr(2 * i, 2).starts_with(name)) categories |= 1U << i;
  }
  return categories;
}

}  // namespace graphkiln
