#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace graphkiln {

// A regular expression in RE2's syntax, less Unicode classes. It follows all paths at once, so a
// match takes time linear in the text, and no recursion.
class Regex {
 public:
  explicit Regex(std::string_view pattern);
  bool matches_whole(std::string_view text) const;
  // About the most operations that one character of a text takes.
  int64_t size() const { return std::ssize(program_) + 1; }

 private:
  class Compiler;
  using Ranges = std::vector<std::pair<char32_t, char32_t>>;

  struct CharacterSet {
    Ranges ranges;
    bool negated = false, any_case = false;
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

  std::vector<CharacterSet> sets_;
  std::vector<Instruction> program_;  // running off its end is a match
};

}  // namespace graphkiln
