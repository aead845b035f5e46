#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace graphkiln {

// A regular expression in RE2's syntax, less Unicode's scripts. It follows all paths at once, so a
// match takes time linear in the text, and no recursion. It reads from the end backwards, since one
// such pass finds the longest match from every position.
class Regex {
 public:
  class Search;

  explicit Regex(std::string_view pattern);
  // About the most operations that one character of a text takes.
  int64_t size() const { return std::ssize(program_) + 1; }

 private:
  class Compiler;
  using Ranges = std::vector<std::pair<char32_t, char32_t>>;
  using Ascii = std::bitset<128>;

  struct CharacterSet {
    Ranges ranges;  // in order, once it is compiled
    bool negated = false, any_case = false;
    uint32_t categories = 0;  // as `category_of` gives them
    Ascii ascii;              // what `contains` says of these
    bool contains(char32_t character) const;
  };

  enum class Kind : uint8_t {
    Character,  // of the set that the operand numbers
    Jump,       // by the operand
    Fork,       // goes on, and jumps too
    TextStart,
    TextEnd,
    LineStart,
    LineEnd,
    WordEdge,
    NoWordEdge,
  };

  struct Instruction {
    Kind kind;
    int operand = 0;
  };

  static bool admits(Kind kind, std::u32string_view text, size_t position);
  Ascii possible_endings() const;

  // A short program without assertions holds its paths as the bits of one word, one for each
  // instruction and one for the end.
  struct Bits {
    std::array<uint64_t, 64> reach{};     // from an instruction, without reading
    std::array<uint64_t, 128> readers{};  // of an ASCII character
  };
  std::optional<Bits> as_bits() const;

  std::vector<CharacterSet> sets_;
  std::vector<Instruction> program_;  // running off its end is a match
  Ascii endings_;                     // no match ends after another ASCII character
  std::optional<Bits> bits_;
};

// Keeps its memory from one text to the next.
class Regex::Search {
 public:
  bool matches_whole(const Regex& regex, std::string_view text);
  // For each position in the text and for its end, the length of the longest match that starts
  // there, or -1. With `to_end`, a match must reach the end of the text.
  std::span<const int64_t> longest_matches(const Regex& regex, std::u32string_view text,
                                           bool to_end = false);

 private:
  struct Path {
    int at;       // in the program
    int64_t end;  // of its match
  };

  std::vector<int64_t> lengths_, reached_at_;
  std::vector<Path> paths_, next_;
  std::vector<int> pending_;
};

}  // namespace graphkiln
