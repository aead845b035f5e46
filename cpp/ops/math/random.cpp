// Random draws. A node with a seed draws the same numbers on every run, with any number of threads.

#include <array>
#include <bit>
#include <numeric>
#include <random>

#include "base/simd_for.h"
#include "base/system/cancellation.h"
#include "base/tensor/convert.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

// Draws what std::mt19937 does, several times as fast, since it works on vectors of 32-bit words.
class Twister {
 public:
  explicit Twister(uint32_t seed) {
    for (uint32_t i = 0; i < kWords; seed = 1812433253 * (seed ^ seed >> 30) + ++i)
      state_[i] = seed;
  }
  explicit Twister(std::seed_seq&& seeds) { seeds.generate(state_.begin(), state_.end()); }

  uint32_t operator()() {
    if (used_ == kWords) refill();
    return draws_[used_++];
  }

 private:
  static constexpr int64_t kWords = 624, kReach = 397;

  [[gnu::noinline]] void refill() {
    // Each word depends on the next, so the new ones go behind the old.
    std::array<uint32_t, 2 * kWords> words;
    std::ranges::copy(state_, words.begin());
    constexpr int64_t kIndependent = kWords / 3;
    for (uint32_t* x = words.data(); x < words.data() + kWords; x += kIndependent) {
      simd_for(kIndependent, [x](int64_t i) {
        const uint32_t joined = (x[i] & 0x80000000) | (x[i + 1] & 0x7fffffff);
        x[i + kWords] = x[i + kReach] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0df);
      });
    }
    simd_for(kWords, [&](int64_t i) {
      uint32_t x = state_[i] = words[kWords + i];
      x ^= x >> 11;
      x ^= x << 7 & 0x9d2c5680;
      x ^= x << 15 & 0xefc60000;
      draws_[i] = x ^ x >> 18;
    });
    used_ = 0;
  }

  std::array<uint32_t, kWords> state_, draws_;
  int64_t used_ = kWords;
};

// The distributions of <random> differ between standard libraries. For a whole seed, these numbers
// are those of NumPy's RandomState and so of onnx's own evaluator.
class Generator {
 public:
  explicit Generator(const Attributes& attributes) : engine_(seed_of(attributes)) {
    if (const uint64_t key = run_context().iteration)
      engine_ = Twister(std::seed_seq{uint64_t{engine_()}, key >> 32, key});
  }

  // From 0 up to, but without, 1.
  double uniform() {
    const int64_t high = engine_() >> 5;
    return static_cast<double>(high << 26 | engine_() >> 6) * 0x1p-53;
  }

  // By Marsaglia's polar method, which gives two at a time.
  double normal() {
    if (std::exchange(has_spare_, !has_spare_)) return spare_;
    while (true) {
      const double x = 2 * uniform() - 1;
      const double y = 2 * uniform() - 1;
      const double square = x * x + y * y;
      if (square >= 1 || square == 0) continue;
      const double factor = std::sqrt(-2 * std::log(square) / square);
      spare_ = factor * x;
      return factor * y;
    }
  }

 private:
  static uint32_t seed_of(const Attributes& attributes) {
    if (!attributes.has("seed")) return std::random_device{}();
    if (const auto* whole = std::get_if<int64_t>(attributes.find("seed")))
      return *whole ^ *whole >> 32;
    const float seed = attributes.get<float>("seed");
    const bool whole = seed >= 0 && seed < 0x1p32 && seed == std::trunc(seed);
    return whole ? static_cast<uint32_t>(seed) : std::bit_cast<uint32_t>(seed);
  }

  Twister engine_;
  double spare_ = 0;
  bool has_spare_ = false;
};

// Stores `draw(generator, index)` for each element of the first output.
void fill(Call& call, auto draw) {
  Generator generator(call.attributes);
  const Tensor& y = call.out();
  std::array<double, 512> numbers;
  for (int64_t first = 0, total = y.count(); first < total; first += std::ssize(numbers)) {
    check_cancelled();
    const int64_t count = std::min(std::ssize(numbers), total - first);
    for (int64_t i = 0; i < count; ++i) numbers[i] = draw(generator, first + i);
    convert(DType::Float64, numbers.data(), y.dtype, y.at(first), count);
  }
}

void set_drawn_type(Inference& rule, DType fallback, int types) {
  const bool named = rule.attributes.has("dtype");
  const DType dtype = named ? dtype_from_onnx(rule.attributes.get<int64_t>("dtype")) : fallback;
  require(dtype == DType::Undefined || is(dtype, types), "it cannot draw ", dtype, " elements");
  rule.set_type(0, dtype);
}

void infer_drawn(Inference& rule) {
  set_drawn_type(rule, DType::Float32, Floats);
  rule.set_shape(to_dims(rule.attributes.get<Ints>("shape")));
}

template <int Drawn>
void infer_drawn_like(Inference& rule) {
  set_drawn_type(rule, rule.dtype(0), Drawn);
  infer_same_shape(rule);
}

void uniform(Call& call) {
  const double low = call.attributes.real("low", 0);
  const double span = call.attributes.real("high", 1) - low;
  fill(call, [&](Generator& generator, int64_t) { return low + span * generator.uniform(); });
}

void normal(Call& call) {
  const double mean = call.attributes.real("mean", 0);
  const double scale = call.attributes.real("scale", 1);
  fill(call, [&](Generator& generator, int64_t) { return mean + scale * generator.normal(); });
}

void bernoulli(Call& call) {
  const std::vector<double> chances = call.in(0).to_doubles();
  fill(call, [&](Generator& generator, int64_t i) { return generator.uniform() < chances[i]; });
}

void infer_multinomial(Inference& rule) {
  set_drawn_type(rule, DType::Int32, Integers);
  const Dims& shape = rule.shape(0, 2);
  require(shape[1] != 0, "it has no classes to draw from");
  rule.set_shape({shape[0], rule.attributes.integer("sample_size", 1)});
}

void multinomial(Call& call) {
  const int64_t classes = call.in(0).shape[1];
  const int64_t samples = call.out().shape[1];
  std::vector<double> totals = call.in(0).to_doubles();
  cancellable_for(call.in(0).shape[0], [&](int64_t row) {
    check_cancelled_before(classes);
    const auto first = totals.begin() + row * classes;
    const double top = std::accumulate(first, first + classes, kLowest<double>, larger);
    require(std::isfinite(top), "the largest log-probability of a row is ", top);
    double total = 0;
    cancellable_for(classes, [&](int64_t i) { first[i] = total += std::exp(first[i] - top); });
  });
  fill(call, [&](Generator& generator, int64_t i) {
    const auto first = totals.begin() + i / samples * classes;
    const auto last = first + classes - 1;
    return static_cast<double>(std::upper_bound(first, last, generator.uniform() * *last) - first);
  });
}

void infer_dropout(Inference& rule) {
  if (rule.has(1)) rule.expect(1, Floats);
  if (rule.has(2)) rule.expect(2, Bools);
  rule.set_type(1, DType::Bool);
  for (const size_t output : {0, 1}) rule.set_shape(output, rule.shape(0));
}

// Outside training nothing is dropped.
void expand_dropout(Builder& b) {
  const Value* training = b.in(2);
  if (training != nullptr && (!training->constant() || training->constant().to_int() != 0)) return;
  Values results{b.in(0)};
  if (b.node.outputs.size() > 1)
    results.push_back(b.op("Expand", {b.constant(Tensor::scalar(true)), b.op("Shape", {b.in(0)})}));
  b.replace(results);
}

void dropout(Call& call) {
  const bool training = call.has(2) && call.in(2).to_int() != 0;
  const double ratio = !training ? 0 : call.has(1) ? call.in(1).to_double() : 0.5;
  require(ratio >= 0 && ratio < 1, "the ratio must be at least 0 and below 1, but is ", ratio);
  const std::vector<double> values = call.in(0).to_doubles();
  bool* mask = call.output_count() > 1 ? call.out(1).as<bool>() : nullptr;
  fill(call, [&](Generator& generator, int64_t i) {
    const bool kept = generator.uniform() >= ratio;
    if (mask != nullptr) mask[i] = kept;
    // The standard multiplies by the mask, so a NaN stays.
    return values[i] * (kept ? 1 : 0) / (1 - ratio);
  });
}

const Operators registered{
    {.name = "RandomUniform",
     .inputs = {0},
     .flags = Random,
     .infer = infer_drawn,
     .kernel = uniform},
    {.name = "RandomNormal",
     .inputs = {0},
     .flags = Random,
     .infer = infer_drawn,
     .kernel = normal},
    {.name = "RandomUniformLike",
     .flags = Random,
     .infer = infer_drawn_like<Floats>,
     .kernel = uniform},
    {.name = "RandomNormalLike",
     .flags = Random,
     .infer = infer_drawn_like<Floats>,
     .kernel = normal},
    {.name = "Bernoulli",
     .types = Floats,
     .flags = Random,
     .infer = infer_drawn_like<Numbers | Bools>,
     .kernel = bernoulli},
    {.name = "Multinomial",
     .types = Floats,
     .flags = Random,
     .infer = infer_multinomial,
     .kernel = multinomial},
    {.name = "Dropout",
     .inputs = {1, 3},
     .outputs = {1, 2},
     .types = Floats,
     .flags = Random,
     .infer = infer_dropout,
     .kernel = dropout,
     .expand = expand_dropout},
};

}  // namespace
}  // namespace graphkiln
