#include "ops/ml/predictor.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "ops/support/indexing.h"
#include "ops/support/lookup.h"

namespace graphkiln::ml {
namespace {

constexpr int64_t kRowsPerBlock = 64;

// The inverse of the normal distribution, by Newton's method on the logarithm of its lower tail.
double probit(double p) {
  if (!(p > 0 && p < 1)) return p == 0 ? -INFINITY : p == 1 ? INFINITY : NAN;
  if (p > 0.5) return -probit(1 - p);
  double x = -std::sqrt(-2 * std::log(2 * p));
  for (int step = 0; step < 6; ++step) {
    const double tail = std::erfc(-x / std::numbers::sqrt2) / 2;
    const double density = std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    x -= std::log(tail / p) * tail / density;
  }
  return x;
}

// A score that SOFTMAX_ZERO keeps at zero.
bool is_zero(double score) { return std::abs(score) <= 1e-7; }

void softmax(std::span<double> scores, int64_t width, bool keeps_zeros,
             const VectorRoutines& routines) {
  const double* const end = scores.data() + scores.size();
  for (double* row = scores.data(); row < end; row += width) {
    const double highest = *std::max_element(row, row + width);
    for (double& score : std::span(row, width))
      score = keeps_zeros && is_zero(score) ? -INFINITY : score - highest;
  }
  routines.exp(scores.data(), scores.data(), std::ssize(scores));
  for (double* row = scores.data(); row < end; row += width) {
    const double sum = std::accumulate(row, row + width, 0.0);
    for (double& score : std::span(row, width))
      score = sum == 0 ? 1.0 / static_cast<double>(width) : score / sum;
  }
}

// Takes rows of `width` scores.
void apply(Transform transform, std::span<double> scores, int64_t width,
           const VectorRoutines& routines) {
  switch (transform) {
    case Transform::None: break;
    case Transform::Softmax: softmax(scores, width, false, routines); break;
    case Transform::SoftmaxZero: softmax(scores, width, true, routines); break;
    case Transform::Logistic:
      for (double& score : scores) score = -score;
      routines.exp(scores.data(), scores.data(), std::ssize(scores));
      for (double& score : scores) score = 1 / (1 + score);
      break;
    case Transform::Probit:
      cancellable_for(std::ssize(scores), [&](int64_t i) { scores[i] = probit(scores[i]); });
      break;
  }
}

}  // namespace

size_t choice(const Attributes& attributes, std::string_view attribute,
              std::initializer_list<std::string_view> names, size_t fallback) {
  if (!attributes.has(attribute)) return fallback;
  if (const auto* number = std::get_if<int64_t>(attributes.find(attribute))) {
    require(*number >= 0 && *number < std::ssize(names), attribute, " cannot be ", *number);
    return *number;
  }
  const auto& name = attributes.get<std::string>(attribute);
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), attribute, " cannot be ", quote(name));
  return found - names.begin();
}

std::vector<double> numbers(const Attributes& attributes,
                            std::initializer_list<std::string_view> names) {
  const Tensor list = list_among(attributes, names);
  return list ? list.to_doubles() : std::vector<double>();
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

Predictor::Predictor(const Attributes& attributes, bool classifies)
    : transform(static_cast<Transform>(
          choice(attributes, "post_transform",
                 {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"}))) {
  if (!classifies) return;
  labels =
      required_list(attributes, {"classlabels_strings", "classlabels_ints", "classlabels_int64s"});
  require(labels.count() > 0, "it has no class labels");
}

int64_t Predictor::best(std::span<const double> scores) {
  return std::ranges::max_element(scores) - scores.begin();
}

void Predictor::infer(Inference& rule) const {
  const size_t scores = labels ? 1 : 0;
  if (labels) rule.set_type(0, labels.dtype);
  if (rule.node.type != "ai.onnx.ml.TreeEnsemble") rule.set_type(scores, DType::Float32);
  const Dims& shape = rule.shape(0);
  require(shape.size() == 1 || shape.size() == 2, "its input has shape ", shape,
          ", but needs one or two axes");
  const int64_t given = shape.back().is_constant() ? shape.back().value() : features;
  require(given == features || (allows_more_features && given > features), "its input has ", given,
          " features, but it needs ", features);
  const Dim rows = shape.size() == 2 ? shape[0] : 1;
  if (labels) rule.set_shape(0, {rows});
  rule.set_shape(scores, {rows, width});
}

void Predictor::run(Call& call, const VectorRoutines& routines) const {
  const Tensor& input = call.in(0);
  const Tensor& output = call.out(labels ? 1 : 0);
  const int64_t rows = output.shape[0];
  const int64_t columns = input.shape.back();
  parallel_for(ceil_div(rows, kRowsPerBlock), work_of({rows, work}), [&](int64_t block, int) {
    const int64_t first = block * kRowsPerBlock;
    const int64_t count = std::min(kRowsPerBlock, rows - first);
    std::vector<double> scores(count * width);
    Ints classes(labels ? count : 0);
    const Tensor part{input.dtype, {count, columns}, input.at(first * columns), nullptr};
    predict(converted(part, DType::Float64), scores.data(), classes.data(), routines);
    apply(transform, scores, width, routines);
    if (labels)
      take(labels, {Shape{labels.count()}, 0}, classes,
           {labels.dtype, {count}, call.out().at(first)});
    convert({DType::Float64, {count, width}, scores.data(), nullptr},
            {output.dtype, {count, width}, output.at(first * width), nullptr});
  });
}

}  // namespace graphkiln::ml
