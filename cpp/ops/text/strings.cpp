// Operators on strings.

#include <unordered_set>

#include "base/system/budget.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/core/prepared.h"
#include "ops/text/regex.h"
#include "ops/text/utf8.h"

namespace graphkiln {
namespace {

std::string recased(std::string_view text, char32_t (*change)(char32_t)) {
  std::u32string characters = decode_utf8(text);
  std::ranges::transform(characters, characters.begin(), change);
  return encode_utf8(characters);
}

class Normalizer {
 public:
  explicit Normalizer(const Attributes& attributes)
      : case_sensitive_(attributes.flag("is_case_sensitive")) {
    const std::string_view action = attributes.text("case_change_action", "NONE");
    change_ = action == "LOWER" ? to_lower : action == "UPPER" ? to_upper : nullptr;
    require(change_ != nullptr || action == "NONE", "case_change_action cannot be ", quote(action));
    const std::string_view locale = attributes.text("locale", "");
    // Only these two languages pair letters otherwise than the rest.
    if (locale.starts_with("tr") || locale.starts_with("az"))
      unsupported("the locale ", quote(locale), " is not supported");
    if (!attributes.has("stopwords")) return;
    for (const std::string& word : attributes.get<std::vector<std::string>>("stopwords"))
      stopwords_.insert(key(word));
  }

  bool drops(const std::string& word) const {
    return !stopwords_.empty() && stopwords_.contains(key(word));
  }
  std::string changed(const std::string& word) const {
    return change_ != nullptr ? recased(word, change_) : word;
  }

 private:
  std::string key(const std::string& word) const {
    return case_sensitive_ ? word : recased(word, to_lower);
  }

  bool case_sensitive_;
  char32_t (*change_)(char32_t);
  std::unordered_set<std::string> stopwords_;
};

void infer_normalizer(Inference& rule) {
  Dims shape = rule.shape(0);
  require(shape.size() == 1 || (shape.size() == 2 && !differ(shape[0], 1)), "its input has shape ",
          shape, ", but must be one row");
  shape.back() = Dim::unknown();
  rule.set_shape(std::move(shape));
}

void normalize(Call& call) {
  const auto normalizer = prepared<Normalizer>(call.node);
  std::vector<std::string> kept;
  kept.reserve(call.in(0).count());
  cancellable_for(call.in(0).count(), [&](int64_t i) {
    const std::string& word = call.in(0).as<std::string>()[i];
    check_cancelled_before(std::ssize(word));
    if (!normalizer->drops(word)) kept.push_back(normalizer->changed(word));
  });
  if (kept.empty()) kept.emplace_back();
  Shape shape = call.in(0).shape;
  shape.back() = std::ssize(kept);
  auto* words = call.allocate(0, shape).as<std::string>();
  cancellable_for(std::ssize(kept), [&](int64_t i) { words[i] = std::move(kept[i]); });
}

void concat(Call& call) {
  const Tensor& result = call.out();
  // Text is not charged to the budget, so this alone keeps a loop from doubling it without end.
  if (const Budget* budget = run_context().budget) {
    int64_t bytes = 0;
    for (const Tensor& input : {call.in(0), call.in(1)}) {
      for (const std::string& part : input.span<std::string>())
        bytes = checked_add(bytes, work_of({std::ssize(part), result.count() / input.count()}));
    }
    budget->expect_room(bytes);
  }
  for (size_t input = 0; input < 2; ++input) {
    const Layout layout = call.in(input).layout().broadcast(result.shape);
    const auto* parts = call.in(input).as<std::string>();
    cancellable_for(result.count(), [&, texts = result.as<std::string>()](int64_t i) {
      const std::string& part = parts[offset_of(layout, i, layout.rank())];
      check_cancelled_before(std::ssize(part));
      texts[i] += part;
    });
  }
}

void infer_split(Inference& rule) {
  rule.set_type(1, DType::Int64);
  Dims shape = rule.shape(0);
  rule.set_shape(1, shape);
  shape.push_back(Dim::unknown());
  rule.set_shape(std::move(shape));
}

// Without a delimiter, each run of whitespace is one, and both ends are trimmed.
std::vector<std::string_view> pieces_of(std::string_view text, std::string_view delimiter,
                                        int64_t most_splits) {
  constexpr std::string_view whitespace = " \t\n\v\f\r";
  constexpr size_t none = std::string_view::npos;
  std::vector<std::string_view> pieces;
  if (delimiter.empty()) text = text.substr(0, text.find_last_not_of(whitespace) + 1);
  while (!delimiter.empty() || !text.empty()) {
    check_cancelled_before(std::ssize(text));
    if (delimiter.empty()) text.remove_prefix(text.find_first_not_of(whitespace));
    const size_t end = std::ssize(pieces) == most_splits ? none
                       : delimiter.empty()               ? text.find_first_of(whitespace)
                                                         : text.find(delimiter);
    pieces.push_back(text.substr(0, end));
    if (end == none) break;
    text.remove_prefix(end + delimiter.size());
  }
  return pieces;
}

void split(Call& call) {
  const std::string_view delimiter = call.attributes.text("delimiter", "");
  const int64_t most_splits = call.attributes.integer("maxsplit", -1);
  std::vector<std::vector<std::string_view>> rows;
  int64_t width = 0;
  cancellable_for(call.in(0).count(), [&, texts = call.in(0).as<std::string>()](int64_t i) {
    rows.push_back(pieces_of(texts[i], delimiter, most_splits));
    width = std::max(width, std::ssize(rows[i]));
  });
  Shape shape = call.in(0).shape;
  shape.push_back(width);
  auto* pieces = call.allocate(0, shape).as<std::string>();
  cancellable_for(std::ssize(rows), [&](int64_t i) {
    check_cancelled_before(width);
    cancellable_for(std::ssize(rows[i]), [&](int64_t k) { pieces[i * width + k] = rows[i][k]; });
    if (call.output_count() > 1) call.out(1).as<int64_t>()[i] = std::ssize(rows[i]);
  });
}

struct Pattern : Regex {
  explicit Pattern(const Attributes& attributes) : Regex(attributes.text("pattern", "")) {}
};

void infer_match(Inference& rule) {
  rule.set_type(0, DType::Bool);
  infer_same_shape(rule);
}

void match(Call& call) {
  const auto pattern = prepared<Pattern>(call.node);
  const auto* texts = call.in(0).as<std::string>();
  auto* results = call.out().as<bool>();
  int64_t work = 0;
  for (const std::string& text : call.in(0).span<std::string>())
    work = std::max(work, work_of({std::ssize(text) + 16, pattern->size() + 4}));
  parallel_ranges(call.out().count(), work, [&](int64_t begin, int64_t end) {
    Regex::Search search;
    for (int64_t i = begin; i < end; ++i) results[i] = search.matches_whole(*pattern, texts[i]);
  });
}

const Operators registered{
    {.name = "StringNormalizer",
     .types = Strings,
     .infer = infer_normalizer,
     .kernel = normalize,
     .expand = prepare<Normalizer>},
    {.name = "StringConcat",
     .inputs = {2},
     .types = Strings,
     .infer = infer_broadcast,
     .kernel = concat},
    {.name = "StringSplit",
     .outputs = {1, 2},
     .types = Strings,
     .infer = infer_split,
     .kernel = split},
    {.name = "RegexFullMatch",
     .types = Strings,
     .infer = infer_match,
     .kernel = match,
     .expand = prepare<Pattern>},
};

}  // namespace
}  // namespace graphkiln
