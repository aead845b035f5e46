// Operators on strings.

#include <cstring>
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

bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

// Or the text's length. `string_view::find` may take the product of the two lengths.
size_t position_of(std::string_view part, std::string_view text) {
  if (part.size() > text.size()) return text.size();
  const void* found = memmem(text.data(), text.size(), part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : text.size();
}

// Without a delimiter, each run of whitespace is one, and both ends are trimmed.
void add_pieces(std::string_view text, std::string_view delimiter, int64_t most_splits,
                std::vector<std::string_view>& pieces) {
  while (delimiter.empty() && !text.empty() && is_space(text.back())) text.remove_suffix(1);
  for (int64_t splits = 0; !delimiter.empty() || !text.empty(); ++splits) {
    check_cancelled_before(std::ssize(text));
    while (delimiter.empty() && is_space(text.front())) text.remove_prefix(1);
    const size_t end = splits == most_splits ? text.size()
                       : delimiter.empty()   ? std::ranges::find_if(text, is_space) - text.begin()
                                             : position_of(delimiter, text);
    pieces.push_back(text.substr(0, end));
    if (end >= text.size()) break;
    text.remove_prefix(end + delimiter.size());
  }
}

void split(Call& call) {
  const std::string_view delimiter = call.attributes.text("delimiter", "");
  const int64_t most_splits = call.attributes.integer("maxsplit", -1);
  const int64_t rows = call.in(0).count();
  std::vector<std::string_view> pieces;
  Ints starts{0};
  int64_t width = 0;
  cancellable_for(rows, [&, texts = call.in(0).as<std::string>()](int64_t i) {
    add_pieces(texts[i], delimiter, most_splits, pieces);
    starts.push_back(std::ssize(pieces));
    width = std::max(width, starts[i + 1] - starts[i]);
  });
  Shape shape = call.in(0).shape;
  shape.push_back(width);
  auto* y = call.allocate(0, shape).as<std::string>();
  cancellable_for(rows, [&](int64_t i) {
    check_cancelled_before(width);
    const int64_t count = starts[i + 1] - starts[i];
    cancellable_for(count, [&](int64_t k) { y[i * width + k] = pieces[starts[i] + k]; });
    if (call.output_count() > 1) call.out(1).as<int64_t>()[i] = count;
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
