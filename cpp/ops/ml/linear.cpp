// Linear models and support vector machines.

#include <array>
#include <cmath>
#include <numeric>

#include "base/system/cancellation.h"
#include "ops/ml/predictor.h"

namespace graphkiln::ml {
namespace {

using Reals = std::vector<double>;

// Sums `term(a[i], b[i])` in several lanes, so that the compiler may use vectors.
double sum_of(const double* a, const double* b, int64_t count, auto term) {
  constexpr int lanes = 8;
  std::array<double, lanes> sums{};
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
#pragma GCC unroll lanes
    for (int lane = 0; lane < lanes; ++lane) sums[lane] += term(a[i + lane], b[i + lane]);
  }
  for (; i < count; ++i) sums[0] += term(a[i], b[i]);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

double dot(const double* a, const double* b, int64_t count) {
  return sum_of(a, b, count, std::multiplies());
}

// The length of each of `rows` rows of an attribute.
int64_t row_length(const Reals& values, int64_t rows, std::string_view name) {
  require(rows > 0 && !values.empty() && std::ssize(values) % rows == 0, "its ", values.size(), " ",
          name, " do not make ", rows, " rows");
  return std::ssize(values) / rows;
}

// A predictor that takes its rows one by one.
class RowPredictor : public Predictor {
 protected:
  RowPredictor(const Attributes& attributes, bool classifies)
      : Predictor(attributes, classifies), coefficients(numbers(attributes, {"coefficients"})) {}

  // Returns the class.
  virtual int64_t predict_row(const double* row, std::span<double> scores) const = 0;

  Reals coefficients;

 private:
  void predict(const Tensor& rows, double* scores, int64_t* classes) const final {
    for (int64_t i = 0; i < rows.shape[0]; ++i) {
      check_cancelled_before(work);
      const int64_t chosen =
          predict_row(rows.as<double>() + i * features, std::span(scores + i * width, width));
      if (labels) classes[i] = chosen;
    }
  }
};

template <bool classifies>
class Linear : public RowPredictor {
 public:
  explicit Linear(const Attributes& attributes)
      : RowPredictor(attributes, classifies), intercepts_(numbers(attributes, {"intercepts"})) {
    width = classifies ? labels.count() : attributes.integer("targets", 1);
    // One score may stand for two classes.
    const int64_t scores = classifies && width == 2 && intercepts_.size() == 1 ? 1 : width;
    features = row_length(coefficients, scores, "coefficients");
    if (intercepts_.empty()) intercepts_.resize(scores);
    require(std::ssize(intercepts_) == scores, "it needs ", scores, " intercepts");
    work = std::ssize(coefficients);
  }

 private:
  int64_t predict_row(const double* row, std::span<double> scores) const override {
    for (size_t i = 0; i < intercepts_.size(); ++i)
      scores[i] = dot(row, &coefficients[i * features], features) + intercepts_[i];
    if (intercepts_.size() < scores.size()) scores[1] = std::exchange(scores[0], -scores[0]);
    return best(scores);
  }

  Reals intercepts_;
};

class Machine : public RowPredictor {
 protected:
  Machine(const Attributes& attributes, bool classifies)
      : RowPredictor(attributes, classifies),
        rho(numbers(attributes, {"rho"})),
        kernel_(static_cast<Kernel>(
            choice(attributes, "kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"}))),
        vectors_(numbers(attributes, {"support_vectors"})),
        parameters_(numbers(attributes, {"kernel_params"})) {
    require(!rho.empty(), "attribute \"rho\" is missing");
    parameters_.resize(3);
    work = std::ssize(vectors_) + 10 * std::ssize(coefficients);
  }

  void expect_vectors(int64_t count) { features = row_length(vectors_, count, "support_vectors"); }

  // The kernel's value for a row and each support vector.
  Reals similarities(const double* row) const {
    const double gamma = parameters_[0];
    const auto squared_gap = [](double a, double b) { return (a - b) * (a - b); };
    Reals values(vectors_.size() / features);
    const double* vector = vectors_.data();
    for (double& value : values) {
      value = kernel_ == Kernel::Radial
                  ? std::exp(-gamma * sum_of(row, vector, features, squared_gap))
                  : dot(row, vector, features);
      if (kernel_ == Kernel::Polynomial)
        value = std::pow(gamma * value + parameters_[1], parameters_[2]);
      if (kernel_ == Kernel::Sigmoid) value = std::tanh(gamma * value + parameters_[1]);
      vector += features;
    }
    return values;
  }

  Reals rho;

 private:
  enum class Kernel : uint8_t { Linear, Polynomial, Radial, Sigmoid };

  Kernel kernel_;
  Reals vectors_, parameters_;
};

class SvmRegressor : public Machine {
 public:
  explicit SvmRegressor(const Attributes& attributes)
      : Machine(attributes, false),
        supports_(attributes.integer("n_supports", 0)),
        one_class_(attributes.flag("one_class")) {
    features = row_length(coefficients, 1, "coefficients");
    if (supports_ == 0) return;
    require(std::ssize(coefficients) == supports_, "it needs ", supports_, " coefficients");
    expect_vectors(supports_);
  }

 private:
  int64_t predict_row(const double* row, std::span<double> scores) const override {
    const double score = rho[0] + dot(supports_ > 0 ? similarities(row).data() : row,
                                      coefficients.data(), std::ssize(coefficients));
    scores[0] = !one_class_ ? score : score > 0 ? 1 : -1;
    return 0;
  }

  int64_t supports_;
  bool one_class_;
};

// Turns the odds of each class against each other one into probabilities, by the second method of
// Wu, Lin and Weng (2004). It stops where libsvm does, since the models come from there.
void couple(const Reals& odds, std::span<double> p) {
  const size_t k = p.size();
  Reals q(k * k);
  for (size_t i = 0; i < k; ++i) {
    for (size_t j = 0; j < k; ++j) {
      if (i == j) continue;
      q[i * k + i] += odds[j * k + i] * odds[j * k + i];
      q[i * k + j] = -odds[j * k + i] * odds[i * k + j];
    }
  }
  const auto gradient = [&](size_t i) { return dot(&q[i * k], p.data(), std::ssize(p)); };
  const auto objective = [&] {
    double sum = 0;
    for (size_t i = 0; i < k; ++i) sum += p[i] * gradient(i);
    return sum;
  };
  std::ranges::fill(p, 1.0 / static_cast<double>(k));
  for (int round = 0; round < 100; ++round) {
    check_cancelled_before(std::ssize(q));
    double level = objective();
    double error = 0;
    for (size_t i = 0; i < k; ++i) error = std::max(error, std::abs(gradient(i) - level));
    if (error < 0.005 / static_cast<double>(k)) break;
    for (size_t i = 0; i < k; ++i) {
      const double slope = gradient(i);
      const double step = (level - slope) / q[i * k + i];
      level = (level + step * (step * q[i * k + i] + 2 * slope)) / ((1 + step) * (1 + step));
      p[i] += step;
      for (double& share : p) share /= 1 + step;
    }
  }
}

class SvmClassifier : public Machine {
 public:
  explicit SvmClassifier(const Attributes& attributes)
      : Machine(attributes, true),
        classes_(labels.count()),
        slopes_(numbers(attributes, {"prob_a"})),
        offsets_(numbers(attributes, {"prob_b"})) {
    for (const int64_t count : attributes.ints("vectors_per_class")) {
      require(count >= 0, "vectors_per_class cannot hold ", count);
      starts_.push_back(checked_add(starts_.back(), count));
    }
    width = classes_;
    if (starts_.back() == 0) {
      features = row_length(coefficients, classes_, "coefficients");
      return;
    }
    expect_vectors(starts_.back());
    const int64_t pairs = classes_ * (classes_ - 1) / 2;
    require(std::ssize(starts_) == classes_ + 1 && std::ssize(rho) == pairs &&
                row_length(coefficients, classes_ - 1, "coefficients") == starts_.back(),
            "its vectors_per_class, rho and coefficients do not fit ", classes_, " classes");
    require(slopes_.size() == offsets_.size() && (slopes_.empty() || std::ssize(slopes_) == pairs),
            "prob_a and prob_b need ", pairs, " numbers each");
    work += pairs * (slopes_.empty() ? 10 : 100);
    if (slopes_.empty() && classes_ > 2) width = pairs;
  }

 private:
  int64_t predict_row(const double* row, std::span<double> scores) const override {
    if (starts_.back() > 0) return hold_duels(similarities(row), scores);
    for (int64_t i = 0; i < classes_; ++i)
      scores[i] = dot(row, &coefficients[i * features], features) + rho[0];
    return best(scores);
  }

  // Each pair of classes has its own decision, and the class that wins most is chosen.
  int64_t hold_duels(const Reals& similar, std::span<double> scores) const {
    constexpr double least_odds = 1e-7;
    const auto share = [&](int64_t of, int64_t coefficient_row) {
      return dot(coefficients.data() + coefficient_row * starts_.back() + starts_[of],
                 similar.data() + starts_[of], starts_[of + 1] - starts_[of]);
    };
    Reals wins(classes_);
    Reals odds(slopes_.empty() ? 0 : classes_ * classes_);
    for (int64_t i = 0, pair = 0; i < classes_; ++i) {
      for (int64_t j = i + 1; j < classes_; ++j, ++pair) {
        const double decision = share(i, j - 1) + share(j, i) + rho[pair];
        ++wins[decision > 0 ? i : j];
        if (odds.empty()) {
          scores[pair] = decision;
          continue;
        }
        const double chance = logistic(-(decision * slopes_[pair] + offsets_[pair]));
        odds[i * classes_ + j] = std::clamp(chance, least_odds, 1 - least_odds);
        odds[j * classes_ + i] = 1 - odds[i * classes_ + j];
      }
    }
    if (!odds.empty()) {
      couple(odds, scores);
    } else if (classes_ == 2) {
      scores[1] = std::exchange(scores[0], -scores[0]);
    }
    return best(wins);
  }

  int64_t classes_;
  Reals slopes_, offsets_;
  Ints starts_{0};  // of each class's support vectors
};

const Operators registered{
    predictor<Linear<true>>("ai.onnx.ml.LinearClassifier", 2),
    predictor<Linear<false>>("ai.onnx.ml.LinearRegressor", 1),
    predictor<SvmClassifier>("ai.onnx.ml.SVMClassifier", 2),
    predictor<SvmRegressor>("ai.onnx.ml.SVMRegressor", 1),
};

}  // namespace
}  // namespace graphkiln::ml
