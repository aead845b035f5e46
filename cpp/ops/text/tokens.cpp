// What scikit-learn's text pipelines need beside the standard: tokens, and hashes of them.

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/system/budget_allocator.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/core/prepared.h"
#include "ops/support/scratch.h"
#include "ops/text/regex.h"
#include "ops/text/utf8.h"

namespace graphkiln {
namespace {

using Tokens = BudgetedVector<std::string>;

class Tokenizer {
 public:
  explicit Tokenizer(const Attributes& attributes)
      : marks(attributes.get<int64_t>("mark") != 0),
        padding(attributes.get<std::string>("pad_value")),
        shortest_(attributes.get<int64_t>("mincharnum")),
        separates_(attributes.has("separators")) {
    require(shortest_ > 0, "its mincharnum must be positive");
    std::vector<std::string> patterns{std::string(attributes.text("tokenexp", ""))};
    if (separates_) patterns = attributes.get<std::vector<std::string>>("separators");
    require(separates_ ? !patterns.empty() : !patterns[0].empty(),
            "it needs separators or a tokenexp");
    if (patterns.size() == 1 && patterns[0] == (separates_ ? "" : ".")) {
      require(shortest_ == 1, "its mincharnum rules out its tokens, which are single characters");
      separates_ = false;
      patterns[0] = "(?s).";
    }
    require(std::ssize(patterns) <= kMostPatterns, "it has over ", kMostPatterns, " separators");
    int64_t size = 0;
    for (const std::string& pattern : patterns) {
      size += patterns_.emplace_back(pattern).size();
      require(size <= kLargest, "its patterns are too large");
    }
    work_per_byte = 4 * size + 16;
  }

  Tokens tokens_of(std::string_view text) const {
    expect_scratch({std::ssize(text), kScratchPerCharacter});
    const std::u32string characters = decode_utf8(text);
    Pieces pieces{characters};
    Regex::Search search;
    for (const Regex& pattern : patterns_) {
      for (const std::u32string_view piece : std::exchange(pieces, {})) {
        check_cancelled_before(std::ssize(characters) + pattern.size());
        cut(piece, search.longest_matches(pattern, piece), pieces);
      }
    }
    Tokens tokens(pieces.size());
    cancellable_for(std::ssize(pieces), [&](int64_t i) { tokens[i] = encode_utf8(pieces[i]); });
    return tokens;
  }

  bool marks;
  std::string padding;
  int64_t work_per_byte;

 private:
  using Pieces = std::vector<std::u32string_view>;
  static constexpr int64_t kLargest = 1 << 20, kMostPatterns = 1 << 14, kScratchPerCharacter = 32;

  // As in ONNX Runtime, a match that is empty or too short a token takes one character with it.
  void cut(std::u32string_view text, std::span<const int64_t> lengths, Pieces& pieces) const {
    const auto keep = [&](int64_t begin, int64_t length) {
      if (length >= shortest_) pieces.push_back(text.substr(begin, length));
    };
    int64_t rest = 0;
    for (int64_t at = 0; at < std::ssize(text);) {
      const int64_t length = lengths[at];
      if (length < (separates_ ? 0 : shortest_)) {
        ++at;
        continue;
      }
      keep(separates_ ? rest : at, separates_ ? at - rest : length);
      rest = at += std::max<int64_t>(length, 1);
    }
    if (separates_) keep(rest, std::ssize(text) - rest);
  }

  int64_t shortest_;
  bool separates_;  // whether the patterns match what lies between tokens
  std::vector<Regex> patterns_;
};

void infer_tokenize(Inference& rule) {
  Dims shape = rule.shape(0);
  require(shape.size() == 1 || shape.size() == 2, "its input has shape ", shape,
          ", but needs one or two axes");
  shape.push_back(Dim::unknown());
  rule.set_shape(std::move(shape));
}

void tokenize(Call& call) {
  const auto tokenizer = prepared<Tokenizer>(call.node);
  const auto texts = call.in(0).span<std::string>();
  const int64_t count = std::ssize(texts);
  int64_t bytes = count;
  for (const std::string& text : texts) bytes += std::ssize(text);
  auto rows = cancellable_vector<Tokens>(count);
  parallel_for(count, work_of({bytes, tokenizer->work_per_byte}),
               [&](int64_t i, int) { rows[i] = tokenizer->tokens_of(texts[i]); });

  int64_t width = 0;
  for (const auto& row : rows) width = std::max(width, std::ssize(row));
  const bool marks = tokenizer->marks && width > 0;
  if (marks) width += 2;
  expect_scratch({count, width, std::ssize(tokenizer->padding)});
  Shape shape = call.in(0).shape;
  shape.push_back(width);
  auto* tokens = call.allocate(0, shape).as<std::string>();
  parallel_for(count, work_of({count, width, 16}), [&](int64_t i, int) {
    std::string* token = tokens + i * width;
    if (marks) *token++ = "\2";
    token = std::ranges::move(rows[i], token).out;
    if (marks) *token++ = "\3";
    cancellable_fill(token, tokens + (i + 1) * width - token, tokenizer->padding);
  });
}

// Austin Appleby's MurmurHash3, in its form for 32 bits.
uint32_t murmur_hash(std::string_view key, uint32_t hash) {
  for (size_t at = 0; at < key.size(); at += 4) {
    const size_t length = std::min<size_t>(key.size() - at, 4);
    uint32_t word = 0;
    std::memcpy(&word, &key[at], length);
    hash ^= std::rotl(word * 0xcc9e2d51U, 15) * 0x1b873593U;
    if (length == 4) hash = std::rotl(hash, 13) * 5 + 0xe6546b64U;
  }
  hash ^= static_cast<uint32_t>(key.size());
  hash = (hash ^ hash >> 16) * 0x85ebca6bU;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35U;
  return hash ^ hash >> 16;
}

void infer_hash(Inference& rule) {
  const DType dtype = rule.dtype(0);
  require(!is(dtype, Numbers) || bits_of(dtype) >= 32, "its input cannot have type ", dtype);
  rule.set_type(0, rule.attributes.integer("positive", 1) == 1 ? DType::UInt32 : DType::Int32);
  infer_same_shape(rule);
}

void hash(Call& call) {
  const Tensor& keys = call.in(0);
  const auto seed = static_cast<uint32_t>(call.attributes.integer("seed", 0));
  const size_t size = size_of(keys.dtype);
  auto* hashes = static_cast<uint32_t*>(call.out().data);
  parallel_ranges(keys.count(), 32, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const std::string_view key =
          keys.dtype == DType::String
              ? std::string_view(keys.as<std::string>()[i])
              : std::string_view(static_cast<const char*>(keys.data) + i * size, size);
      check_cancelled_before(std::ssize(key));
      hashes[i] = murmur_hash(key, seed);
    }
  });
}

const Operators registered{
    {.name = "com.microsoft.Tokenizer",
     .types = Strings,
     .infer = infer_tokenize,
     .kernel = tokenize,
     .expand = prepare<Tokenizer>},
    {.name = "com.microsoft.MurmurHash3",
     .types = Numbers | Strings,
     .infer = infer_hash,
     .kernel = hash},
};

}  // namespace
}  // namespace graphkiln
