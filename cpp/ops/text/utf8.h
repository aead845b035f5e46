#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graphkiln {

constexpr char32_t kLastCharacter = 0x10ffff;

// Text need not be valid UTF-8: a stray byte becomes a lone surrogate, and is encoded as itself.
std::u32string decode_utf8(std::string_view text);
std::string encode_utf8(std::u32string_view characters);

// By Unicode's one-to-one mappings, whatever the process's locale.
char32_t to_lower(char32_t character);
char32_t to_upper(char32_t character);

// Sets of Unicode's general categories, with a bit for each. A name is one such as "Lu", "L" or
// "Any", and any other gives the empty set.
uint32_t category_of(char32_t character);
uint32_t categories_named(std::string_view name);

}  // namespace graphkiln
