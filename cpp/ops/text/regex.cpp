#include "ops/text/regex.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "base/error.h"
#include "base/system/cancellation.h"
#include "ops/text/utf8.h"

namespace graphkiln {
namespace {

using namespace std::literals;

constexpr int kDeepestGroup = 200, kMostRepeats = 1000, kUnbounded = -1;
constexpr size_t kLongestProgram = 100'000;
constexpr int64_t kWorkBetweenChecks = 1 << 14;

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
    check_cancelled_before(length(more));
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

  // The last item comes first, as it does in the reading of a text.
  Code sequence(Flags& flags, int depth) {
    Code code;
    const auto prepend = [&](Code item) {
      std::ranges::reverse(item);  // and back again, with all of the code
      append(code, item);
    };
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      expect(!repetition(), "repeats nothing");
      Code item;
      if (accept(U"\\Q")) {
        while (!rest_.empty() && !accept(U"\\E"))
          prepend(std::exchange(item, literal(take(), flags)));
      } else {
        item = atom(flags, depth);
      }
      if (const auto bounds = repetition()) {
        item = repeated(item, bounds->first, bounds->second);
        accept(U"?");  // laziness does not change the longest match
      }
      prepend(std::move(item));
    }
    std::ranges::reverse(code);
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

  // Sorts them, and joins those that overlap.
  static Ranges merged(Ranges ranges) {
    std::ranges::sort(ranges);
    Ranges apart;
    for (const auto& [first, last] : ranges) {
      if (apart.empty() || first > apart.back().second) apart.emplace_back(first, last);
      apart.back().second = std::max(apart.back().second, last);
    }
    return apart;
  }

  Code one_of(CharacterSet set) {
    set.ranges = merged(std::move(set.ranges));
    for (char32_t c = 0; c < set.ascii.size(); ++c) set.ascii[c] = set.contains(c);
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
    if (CharacterSet set; escaped_class(set, flags)) return one_of(std::move(set));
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
      if (named_class(set.ranges) || escaped_class(set, flags)) continue;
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
    if (!rest_.starts_with(U"[:") || last_name_end_ == std::u32string::npos ||
        last_name_end_ < characters_.size() - rest_.size() + 2)
      return false;
    rest_.remove_prefix(2);
    const bool negated = accept(U"^");
    const auto* found =
        std::ranges::find_if(kNamedClasses, [&](const auto& c) { return accept(c.first); });
    expect(found != kNamedClasses.end() && accept(U":]"), "names an unknown class");
    add_class(ranges, found->second, negated);
    return true;
  }

  // After its \p or \P.
  uint32_t unicode_class(bool negated, Flags flags) {
    std::u32string name;
    if (accept(U"{")) {
      negated = accept(U"^") != negated;
      while (!accept(U"}")) name += take();
    } else {
      name = take();
    }
    const uint32_t categories = categories_named(encode_utf8(name));
    if (categories == 0)
      unsupported("the pattern ", quote(pattern_), " names a class that is not a general category");
    if (flags.any_case && (name == U"Lu" || name == U"Ll" || name == U"Lt"))
      unsupported("the pattern ", quote(pattern_), " both names a case and ignores it");
    return negated ? ~categories : categories;
  }

  bool escaped_class(CharacterSet& set, Flags flags) {
    if (rest_.size() < 2 || rest_[0] != '\\' || rest_[1] >= 0x80) return false;
    const char32_t letter = to_lower(rest_[1]);
    if (letter != 'd' && letter != 's' && letter != 'w' && letter != 'p') return false;
    const bool negated = letter != rest_[1];
    rest_.remove_prefix(2);
    if (letter == 'p') {
      set.categories |= unicode_class(negated, flags);
    } else {
      add_class(set.ranges, letter == 'd' ? kDigits : letter == 's' ? kSpaces : kWord, negated);
    }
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
  size_t last_name_end_ = characters_.rfind(U":]");
  std::u32string_view rest_;
  std::vector<CharacterSet>& sets_;
};

Regex::Regex(std::string_view pattern)
    : program_(Compiler(pattern, sets_).compile()),
      endings_(possible_endings()),
      bits_(as_bits()) {}

std::optional<Regex::Bits> Regex::as_bits() const {
  const int last = static_cast<int>(program_.size());
  const auto asserts = [](const Instruction& step) { return step.kind > Kind::Fork; };
  if (last >= 64 || std::ranges::any_of(program_, asserts)) return std::nullopt;
  Bits bits;
  for (int at = 0; at <= last; ++at) bits.reach[at] = uint64_t{1} << at;
  for (int round = 0; round < last; ++round) {
    for (int at = 0; at < last; ++at) {
      const auto [kind, operand] = program_[at];
      if (kind != Kind::Character) bits.reach[at] |= bits.reach[at + operand];
      if (kind == Kind::Fork) bits.reach[at] |= bits.reach[at + 1];
    }
  }
  for (int at = 0; at < last; ++at) {
    if (program_[at].kind != Kind::Character) continue;
    for (size_t c = 0; c < bits.readers.size(); ++c)
      bits.readers[c] |= static_cast<uint64_t>(sets_[program_[at].operand].ascii[c]) << at;
  }
  return bits;
}

Regex::Ascii Regex::possible_endings() const {
  Ascii endings;
  std::vector<bool> seen(program_.size());
  for (std::vector<int> pending{0}; !pending.empty();) {
    const int at = pending.back();
    pending.pop_back();
    if (at == std::ssize(program_)) return endings.set();  // a match may be empty
    if (seen[at]) continue;
    seen[at] = true;
    const auto [kind, operand] = program_[at];
    if (kind == Kind::Character) endings |= sets_[operand].ascii;
    if (kind == Kind::Jump || kind == Kind::Fork) pending.push_back(at + operand);
    if (kind >= Kind::Fork) pending.push_back(at + 1);
  }
  return endings;
}

bool Regex::CharacterSet::contains(char32_t character) const {
  const auto listed = [&](char32_t c) {
    const auto range = std::ranges::lower_bound(ranges, c, {}, &Ranges::value_type::second);
    return range != ranges.end() && c >= range->first;
  };
  const bool found = listed(character) ||
                     (categories != 0 && (categories & category_of(character)) != 0) ||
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
    default: return among(kWord, before) == among(kWord, after);
  }
}

bool Regex::Search::matches_whole(const Regex& regex, std::string_view text) {
  const auto is_ascii = [](char byte) { return (byte & 0x80) == 0; };
  if (!regex.bits_ || !std::ranges::all_of(text, is_ascii))
    return longest_matches(regex, decode_utf8(text), true)[0] >= 0;
  uint64_t paths = regex.bits_->reach[0];
  cancellable_for(std::ssize(text), [&, &bits = *regex.bits_](int64_t i) {
    uint64_t readers = std::exchange(paths, 0) & bits.readers[text[text.size() - 1 - i]];
    for (; readers != 0; readers &= readers - 1) paths |= bits.reach[std::countr_zero(readers) + 1];
  });
  return (paths >> regex.program_.size() & 1) != 0;
}

// Paths stay in the order of their ends, so the first to reach an instruction has the longest
// match.
std::span<const int64_t> Regex::Search::longest_matches(const Regex& regex,
                                                        std::u32string_view text, bool to_end) {
  const int last = static_cast<int>(regex.program_.size());
  lengths_.assign(text.size() + 1, -1);
  reached_at_.assign(last + 1, -1);
  paths_.clear();
  int64_t work = 0;
  for (int64_t position = std::ssize(text); position >= 0; --position) {
    const char32_t character = position > 0 ? text[position - 1] : kLastCharacter;
    const bool ascii = character < regex.endings_.size();
    if ((!to_end || position == std::ssize(text)) && (!ascii || regex.endings_[character]))
      paths_.push_back({0, position});
    if (paths_.empty() && to_end) break;
    if (paths_.empty()) continue;
    if ((work += regex.size()) > kWorkBetweenChecks) check_cancelled_before(std::exchange(work, 0));
    next_.clear();
    for (auto [at, end] : paths_) {
      for (;; at = pending_.back(), pending_.pop_back()) {
        while (std::exchange(reached_at_[at], position) != position) {
          if (at == last) {
            lengths_[position] = end - position;
            break;
          }
          const auto [kind, operand] = regex.program_[at];
          if (kind == Kind::Character) {
            const CharacterSet& set = regex.sets_[operand];
            if (ascii ? set.ascii[character] : position > 0 && set.contains(character))
              next_.push_back({at + 1, end});
            break;
          }
          if (kind == Kind::Fork) pending_.push_back(at + operand);
          if (kind > Kind::Fork && !admits(kind, text, position)) break;
          at += kind == Kind::Jump ? operand : 1;
        }
        if (pending_.empty()) break;
      }
    }
    paths_.swap(next_);
  }
  return lengths_;
}

}  // namespace graphkiln
