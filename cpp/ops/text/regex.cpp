#include "ops/text/regex.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/error.h"
#include "base/system/cancellation.h"
#include "ops/text/utf8.h"

namespace graphkiln {
namespace {

using namespace std::literals;

constexpr int kDeepestGroup = 200, kMostRepeats = 1000, kUnbounded = -1;
constexpr size_t kLongestProgram = 100'000;

// Each class is a list of first and last characters.
constexpr std::u32string_view kDigits = U"09", kWord = U"09AZ__az", kSpaces = U"\t\n\f\r  ";
constexpr auto kNamedClasses = std::to_array<std::pair<std::u32string_view, std::u32string_view>>({
    {U"alnum", U"09AZaz"},
    {U"alpha", U"AZaz"},
    {U"ascii", U"\0\x7f"sv},
    {U"blank", U"\t\t  "},
    {U"cntrl", U"\0\x1f\x7f\x7f"sv},
    {U"digit", kDigits},
    {U"graph", U"!~"},
    {U"lower", U"az"},
    {U"print", U" ~"},
    {U"punct", U"!/:@[`{~"},
    {U"space", U"\t\r  "},
    {U"upper", U"AZ"},
    {U"word", kWord},
    {U"xdigit", U"09AFaf"},
});

bool among(std::u32string_view bounds, char32_t character) {
  for (size_t i = 0; i < bounds.size(); i += 2) {
    if (character >= bounds[i] && character <= bounds[i + 1]) return true;
  }
  return false;
}

}  // namespace

class Regex::Compiler {
 public:
  using Code = std::vector<Instruction>;

  Compiler(std::string_view pattern, std::vector<CharacterSet>& sets)
      : pattern_(pattern), characters_(decode_utf8(pattern)), rest_(characters_), sets_(sets) {}

  Code compile() {
    Code code = alternatives({}, 0);
    expect(rest_.empty(), "has a stray )");
    return code;
  }

 private:
  struct Flags {
    bool any_case = false, by_lines = false, dot_takes_newline = false;
  };

  void expect(bool condition, std::string_view problem) const {
    if (!condition) fail("the pattern ", quote(pattern_), " ", problem);
  }

  bool accept(std::u32string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  char32_t take() {
    expect(!rest_.empty(), "ends too soon");
    const char32_t character = rest_[0];
    rest_.remove_prefix(1);
    return character;
  }

  // Takes up to `most` digits.
  std::optional<int> number(size_t base, size_t most) {
    std::optional<int> value;
    for (size_t i = 0; i < most && !rest_.empty() && rest_[0] < 0x80; ++i) {
      const size_t digit = U"0123456789abcdef"sv.find(to_lower(rest_[0]));
      if (digit >= base) break;
      value = static_cast<int>(value.value_or(0) * base + digit);
      take();
    }
    return value;
  }

  static int length(const Code& code) { return static_cast<int>(code.size()); }

  void append(Code& code, const Code& more) const {
    expect(code.size() + more.size() <= kLongestProgram, "is too large");
    code.insert(code.end(), more.begin(), more.end());
  }

  Code alternatives(Flags flags, int depth) {
    expect(depth < kDeepestGroup, "is nested too deeply");
    Code code;
    std::vector<int> exits;
    for (bool more = true; more;) {
      const Code choice = sequence(flags, depth);
      more = accept(U"|");
      if (more) code.push_back({Kind::Fork, length(choice) + 2});
      append(code, choice);
      if (more) exits.push_back(length(code));
      if (more) code.push_back({Kind::Jump});
    }
    for (const int exit : exits) code[exit].operand = length(code) - exit;
    return code;
  }

  Code sequence(Flags& flags, int depth) {
    Code code;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      expect(!repetition(), "repeats nothing");
      Code item;
      if (accept(U"\\Q")) {
        while (!rest_.empty() && !accept(U"\\E"))
          append(code, std::exchange(item, literal(take(), flags)));
      } else {
        item = atom(flags, depth);
      }
      if (const auto bounds = repetition()) {
        item = repeated(item, bounds->first, bounds->second);
        accept(U"?");  // laziness does not change whether there is a match
      }
      append(code, item);
    }
    return code;
  }

  std::optional<std::pair<int, int>> repetition() {
    if (accept(U"*")) return {{0, kUnbounded}};
    if (accept(U"+")) return {{1, kUnbounded}};
    if (accept(U"?")) return {{0, 1}};
    const std::u32string_view start = rest_;
    if (const auto least = accept(U"{") ? number(10, 9) : std::nullopt) {
      const int most = accept(U",") ? number(10, 9).value_or(kUnbounded) : *least;
      if (accept(U"}")) return {{*least, most}};
    }
    rest_ = start;  // any other brace is itself
    return std::nullopt;
  }

  Code repeated(const Code& item, int least, int most) const {
    expect(std::max(least, most) <= kMostRepeats && (most == kUnbounded || least <= most),
           "has a bad count of repeats");
    Code code;
    for (int i = 0; i < least; ++i) append(code, item);
    if (most == kUnbounded && least == 0) {
      code.push_back({Kind::Jump, length(item) + 1});
      append(code, item);
    }
    if (most == kUnbounded) code.push_back({Kind::Fork, -length(item)});
    for (int i = least; i < most; ++i) {
      code.push_back({Kind::Fork, (most - i) * (length(item) + 1)});
      append(code, item);
    }
    return code;
  }

  Code one_of(CharacterSet set) {
    sets_.push_back(std::move(set));
    return {{Kind::Character, static_cast<int>(sets_.size() - 1)}};
  }

  Code literal(char32_t character, Flags flags) {
    return one_of({{{character, character}}, false, flags.any_case});
  }

  Code atom(Flags& flags, int depth) {
    if (accept(U"(")) return group(flags, depth);
    if (accept(U"[")) return one_of(bracketed(flags));
    if (accept(U"."))
      return one_of({flags.dot_takes_newline ? Ranges{} : Ranges{{'\n', '\n'}}, true});
    if (accept(U"^")) return {{flags.by_lines ? Kind::LineStart : Kind::TextStart}};
    if (accept(U"$")) return {{flags.by_lines ? Kind::LineEnd : Kind::TextEnd}};
    if (accept(U"\\A")) return {{Kind::TextStart}};
    if (accept(U"\\z")) return {{Kind::TextEnd}};
    if (accept(U"\\b")) return {{Kind::WordEdge}};
    if (accept(U"\\B")) return {{Kind::NoWordEdge}};
    if (Ranges ranges; escaped_class(ranges)) return one_of({std::move(ranges)});
    return literal(character(), flags);
  }

  // A group that holds only flags sets them for the rest of the enclosing one.
  Code group(Flags& outer, int depth) {
    Flags flags = outer;
    if (accept(U"?P<") || accept(U"?<")) {
      while (!accept(U">")) expect(among(kWord, take()), "has a group that RE2's syntax lacks");
    } else if (accept(U"?")) {
      for (bool on = true; !accept(U":");) {
        switch (take()) {
          case 'i': flags.any_case = on; break;
          case 'm': flags.by_lines = on; break;
          case 's': flags.dot_takes_newline = on; break;
          case 'U': break;
          case '-': on = false; break;
          case ')': outer = flags; return {};
          default: expect(false, "has a group that RE2's syntax lacks");
        }
      }
    }
    Code code = alternatives(flags, depth + 1);
    expect(accept(U")"), "lacks a )");
    return code;
  }

  CharacterSet bracketed(Flags flags) {
    CharacterSet set{.negated = accept(U"^"), .any_case = flags.any_case};
    do {
      if (named_class(set.ranges) || escaped_class(set.ranges)) continue;
      const char32_t first = character();
      const char32_t last = !rest_.starts_with(U"-]") && accept(U"-") ? character() : first;
      expect(first <= last, "has a range that runs backwards");
      set.ranges.emplace_back(first, last);
    } while (!accept(U"]"));
    return set;
  }

  static void add_class(Ranges& ranges, std::u32string_view bounds, bool negated) {
    char32_t next = 0;
    for (size_t i = 0; i < bounds.size(); i += 2) {
      if (!negated) ranges.emplace_back(bounds[i], bounds[i + 1]);
      if (negated && bounds[i] > next) ranges.emplace_back(next, bounds[i] - 1);
      next = bounds[i + 1] + 1;
    }
    if (negated) ranges.emplace_back(next, kLastCharacter);
  }

  bool named_class(Ranges& ranges) {
    if (!rest_.starts_with(U"[:") || rest_.find(U":]", 2) == std::u32string_view::npos)
      return false;
    rest_.remove_prefix(2);
    const bool negated = accept(U"^");
    const auto* found =
        std::ranges::find_if(kNamedClasses, [&](const auto& c) { return accept(c.first); });
    expect(found != kNamedClasses.end() && accept(U":]"), "names an unknown class");
    add_class(ranges, found->second, negated);
    return true;
  }

  bool escaped_class(Ranges& ranges) {
    if (rest_.size() < 2 || rest_[0] != '\\' || rest_[1] >= 0x80) return false;
    const char32_t letter = to_lower(rest_[1]);
    if (letter == 'p')
      unsupported("Unicode classes, as in ", quote(pattern_), ", are not supported");
    if (letter != 'd' && letter != 's' && letter != 'w') return false;
    add_class(ranges,
              letter == 'd'   ? kDigits
              : letter == 's' ? kSpaces
                              : kWord,
              letter != rest_[1]);
    rest_.remove_prefix(2);
    return true;
  }

  char32_t character() {
    if (!accept(U"\\")) return take();
    std::optional<int> code;
    if (accept(U"x{")) {
      code = number(16, 7);
      if (!accept(U"}")) code.reset();
    } else if (accept(U"x")) {
      const size_t before = rest_.size();
      code = number(16, 2);
      if (before - rest_.size() != 2) code.reset();
    } else if (rest_.starts_with('0') ||
               (rest_.size() > 1 && among(U"17", rest_[0]) && among(U"07", rest_[1]))) {
      code = number(8, 3);
    } else {
      const char32_t letter = take();
      const size_t control = U"aftnrv"sv.find(letter);
      if (control != std::u32string_view::npos) return U"\a\f\t\n\r\v"sv[control];
      if (letter < 0x80 && !among(U"09AZaz", letter)) return letter;
    }
    const auto character = static_cast<char32_t>(code.value_or(-1));
    expect(character <= kLastCharacter, "has an escape that RE2's syntax lacks");
    return character;
  }

  std::string_view pattern_;
  std::u32string characters_;
  std::u32string_view rest_;
  std::vector<CharacterSet>& sets_;
};

Regex::Regex(std::string_view pattern) : program_(Compiler(pattern, sets_).compile()) {}

bool Regex::CharacterSet::contains(char32_t character) const {
  const auto listed = [&](char32_t c) {
    return std::ranges::any_of(ranges,
                               [&](const auto& r) { return c >= r.first && c <= r.second; });
  };
  const bool found = listed(character) ||
                     (any_case && (listed(to_lower(character)) || listed(to_upper(character))));
  return found != negated;
}

bool Regex::admits(Kind kind, std::u32string_view text, size_t position) {
  const char32_t before = position > 0 ? text[position - 1] : '\n';
  const char32_t after = position < text.size() ? text[position] : '\n';
  switch (kind) {
    case Kind::TextStart: return position == 0;
    case Kind::TextEnd: return position == text.size();
    case Kind::LineStart: return before == '\n';
    case Kind::LineEnd: return after == '\n';
    case Kind::WordEdge: return among(kWord, before) != among(kWord, after);
    case Kind::NoWordEdge: return among(kWord, before) == among(kWord, after);
    default: return kind == Kind::Fork;
  }
}

bool Regex::matches_whole(std::string_view text) const {
  const std::u32string characters = decode_utf8(text);
  const int end = static_cast<int>(program_.size());
  std::vector<size_t> reached_at(end + 1, SIZE_MAX);
  std::vector<int> paths{0};
  std::vector<int> next;
  for (size_t position = 0; !paths.empty(); ++position) {
    check_cancelled_before(end + static_cast<int64_t>(position));
    while (!paths.empty()) {
      const int at = paths.back();
      paths.pop_back();
      if (std::exchange(reached_at[at], position) == position || at == end) continue;
      const auto [kind, operand] = program_[at];
      if (kind == Kind::Jump || kind == Kind::Fork) paths.push_back(at + operand);
      if (admits(kind, characters, position)) paths.push_back(at + 1);
      if (kind == Kind::Character && position < characters.size() &&
          sets_[operand].contains(characters[position]))
        next.push_back(at + 1);
    }
    paths.swap(next);
  }
  return reached_at[end] == characters.size();
}

}  // namespace graphkiln
