#include "ops/ml/predictor.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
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

void softmax(std::span<double> scores, bool keeps_zeros) {
  constexpr double zero = 1e-7;
  const double highest = std::ranges::max(scores);
  for (double& score : scores)
    score = keeps_zeros && std::abs(score) <= zero ? 0 : std::exp(score - highest);
  const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores)
    score = sum == 0 ? 1.0 / static_cast<double>(scores.size()) : score / sum;
}

void apply(Transform transform, std::span<double> scores) {
  switch (transform) {
    case Transform::None: break;
    case Transform::Softmax: softmax(scores, false); break;
    case Transform::SoftmaxZero: softmax(scores, true); break;
    case Transform::Logistic: std::ranges::transform(scores, scores.begin(), logistic); break;
    case Transform::Probit: std::ranges::transform(scores, scores.begin(), probit); break;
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

void Predictor::run(Call& call) const {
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
    predict(converted(part, DType::Float64), scores.data(), classes.data());
    for (int64_t row = 0; row < count; ++row) {
      apply(transform, std::span(scores).subspan(row * width, width));
      if (labels)
        copy_elements(labels.dtype, labels.at(classes[row]), call.out().at(first + row), 1);
    }
    convert({DType::Float64, {count, width}, scores.data(), nullptr},
            {output.dtype, {count, width}, output.at(first * width), nullptr});
  });
}

}  // namespace graphkiln::ml
