// TfIdfVectorizer, which counts n-grams.

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/core/prepared.h"
#include "ops/support/lookup.h"

namespace graphkiln {
namespace {

// The pool of n-grams as a trie. A token is its position in `tokens`, and so is the state after
// a first token.
class Ngrams {
 public:
  explicit Ngrams(const Attributes& attributes)
      : Ngrams(attributes, required_list(attributes, {"pool_strings", "pool_int64s"})) {}

  Lookup tokens;
  int64_t width = 0;

  int64_t work(int64_t length) const {
    constexpr int64_t work_per_token = 25;
    return work_of({length, most_skips(length) + 1, std::min(longest_, length), work_per_token});
  }

  void count(std::span<const int64_t> text, float* counts) const {
    const int64_t length = std::ssize(text);
    cancellable_fill(counts, width, 0.0F);
    for (int64_t skips = 0; skips <= most_skips(length); ++skips) {
      // Single tokens are the same however many are skipped, and count once.
      const int64_t shortest = std::max<int64_t>(shortest_, skips > 0 ? 2 : 1);
      for (int64_t start = 0; start < length; ++start) {
        if (start % 256 == 255) check_cancelled();
        int64_t state = 0;
        for (int64_t n = 1, at = start; n <= longest_ && at < length; ++n, at += skips + 1) {
          if (n % 256 == 0) check_cancelled();
          if (n == 1) {
            state = text[at];
          } else if (const auto found = next_.find(edge(state, text[at])); found != next_.end()) {
            state = found->second;
          } else {
            break;
          }
          const auto [column, weight] = endings_[state];
          if (n >= shortest && column >= 0) counts[column] = weight + (adds_ ? counts[column] : 0);
        }
      }
    }
  }

 private:
  struct Ending {
    int64_t column = -1;  // negative if no n-gram ends here
    float weight = 0;
  };

  Ngrams(const Attributes& attributes, const Tensor& pool)
      : tokens(pool),
        shortest_(attributes.get<int64_t>("min_gram_length")),
        longest_(attributes.get<int64_t>("max_gram_length")),
        most_skips_(attributes.get<int64_t>("max_skip_count")),
        endings_(tokens.size() + 1) {
    const auto& mode = attributes.get<std::string>("mode");
    require(mode == "TF" || mode == "IDF" || mode == "TFIDF", "mode cannot be ", quote(mode));
    adds_ = mode != "IDF";
    require(shortest_ > 0 && shortest_ <= longest_ && most_skips_ >= 0,
            "its n-gram lengths or max_skip_count are impossible");
    const Ints& columns = attributes.get<Ints>("ngram_indexes");
    for (const int64_t column : columns) {
      require(column >= 0, "ngram_indexes cannot hold ", column);
      width = std::max(width, checked_add(column, 1));
    }
    std::vector<float> weights(columns.size(), 1);
    if (const Tensor given = list_among(attributes, {"weights"})) {
      require(given.count() == std::ssize(columns), "weights and ngram_indexes differ in length");
      if (mode != "TF") std::ranges::copy(given.span<float>(), weights.begin());
    }
    add_pool(tokens.find(pool), attributes.get<Ints>("ngram_counts"), columns, weights);
  }

  void add_pool(const Ints& pool, Ints starts, const Ints& columns,
                std::span<const float> weights) {
    starts.push_back(std::ssize(pool));
    require(std::ranges::is_sorted(starts) && starts[0] >= 0, "ngram_counts does not fit its pool");
    size_t ngram = 0;
    for (int64_t n = 1; n < std::ssize(starts); ++n) {
      require((starts[n] - starts[n - 1]) % n == 0, "ngram_counts does not fit its pool");
      for (int64_t at = starts[n - 1]; at < starts[n]; ++ngram) {
        require(ngram < columns.size(), "ngram_indexes is shorter than its pool");
        int64_t state = pool[at++];
        for (int64_t i = 1; i < n; ++i) {
          state = next_.emplace(edge(state, pool[at++]), endings_.size()).first->second;
          if (state == std::ssize(endings_)) endings_.emplace_back();
        }
        endings_[state] = {columns[ngram], weights[ngram]};
      }
    }
  }

  int64_t most_skips(int64_t length) const {
    return longest_ > 1 ? std::min(most_skips_, length) : 0;
  }
  int64_t edge(int64_t state, int64_t token) const { return state * (tokens.size() + 1) + token; }

  int64_t shortest_, longest_, most_skips_;
  bool adds_;  // whether repeats count
  IntegerMap next_;
  std::vector<Ending> endings_;  // per state
};

void infer_tfidf(Inference& rule) {
  rule.set_type(0, DType::Float32);
  Dims shape = rule.shape(0);
  require(shape.size() == 1 || shape.size() == 2, "its input has shape ", shape,
          ", but needs one or two axes");
  shape.back() = prepared<Ngrams>(rule.node)->width;
  rule.set_shape(std::move(shape));
}

void tfidf(Call& call) {
  const auto ngrams = prepared<Ngrams>(call.node);
  const Ints tokens = ngrams->tokens.find(call.in(0));
  const int64_t length = call.in(0).shape.back();
  auto* counts = call.out().as<float>();
  const int64_t rows = call.out().count() / ngrams->width;
  parallel_ranges(rows, ngrams->work(length) + ngrams->width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      ngrams->count(std::span(tokens).subspan(row * length, length), counts + row * ngrams->width);
  });
}

const Operators registered{
    {.name = "TfIdfVectorizer",
     .types = Strings | Integers,
     .infer = infer_tfidf,
     .kernel = tfidf,
     .expand = prepare<Ngrams>},
};

}  // namespace
}  // namespace graphkiln
