// Linear models and support vector machines.

#include <array>
#include <cmath>
#include <numeric>

#include "base/simd_for.h"
#include "base/system/cancellation.h"
#include "ops/ml/predictor.h"
#include "ops/support/panel.h"

namespace graphkiln::ml {
namespace {

using Reals = std::vector<double>;

// Sums in several lanes, so that the compiler may use vectors.
double dot(const double* a, const double* b, int64_t count) {
  constexpr int lanes = 8;
  std::array<double, lanes> sums{};
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
#pragma GCC unroll lanes
    for (int lane = 0; lane < lanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// By multiplying, where the exponent allows.
void raise_to(double exponent, std::span<double> values) {
  if (exponent < 1 || exponent > 8 || exponent != std::floor(exponent)) {
    for (double& value : values) value = std::pow(value, exponent);
    return;
  }
  const Reals bases(values.begin(), values.end());
  for (int power = 1; power < exponent; ++power)
    simd_for(std::ssize(values), [&](int64_t i) { values[i] *= bases[i]; });
}

// The length of each of `rows` rows of an attribute.
int64_t row_length(const Reals& values, int64_t rows, std::string_view name) {
  require(rows > 0 && !values.empty() && std::ssize(values) % rows == 0, "its ", values.size(), " ",
          name, " do not make ", rows, " rows");
  return std::ssize(values) / rows;
}

// A predictor that compares each row with some vectors, and decides from the results.
class VectorPredictor : public Predictor {
 protected:
  enum class Kernel : uint8_t { Linear, Polynomial, Radial, Sigmoid };

  VectorPredictor(const Attributes& attributes, bool classifies)
      : Predictor(attributes, classifies), coefficients(numbers(attributes, {"coefficients"})) {}

  // Sets the `count` vectors, and with them the number of features.
  void set_vectors(const Reals& values, int64_t count, std::string_view name) {
    features = row_length(values, count, name);
    count_ = count;
    work += std::ssize(values) + 4 * count;
    for (int64_t first = 0; first < count; first += kPanelWidth) {
      const int64_t columns = std::min(kPanelWidth, count - first);
      Panel<double>& panel = panels_.emplace_back(features, columns);
      for (int64_t i = 0; i < columns * features; ++i)
        panel.row(i % features)[i / features] = values[first * features + i];
    }
  }

  // Takes the kernel's value for a row and each vector. Returns the class.
  virtual int64_t decide(const double* similar, std::span<double> scores) const = 0;

  Reals coefficients;
  Kernel kernel = Kernel::Linear;
  double gamma = 0, shift = 0, degree = 0;

 private:
  static constexpr int64_t kPanelWidth = 64;

  void predict(const Tensor& rows, double* scores, int64_t* classes,
               const VectorRoutines& routines) const final {
    // As many rows at once as keep their values in cache.
    const int64_t pitch = round_up(count_, 8);
    const int64_t most = std::max<int64_t>(4096 / pitch / 8 * 8, 8);
    Reals values;
    for (int64_t first = 0; first < rows.shape[0]; first += most) {
      const int64_t count = std::min(most, rows.shape[0] - first);
      values.assign(count * pitch, 0);
      double* sums = values.data();
      for (size_t i = 0; i < panels_.size(); ++i) {
        panels_[i].multiply_add(
            {rows.as<double>() + first * features, features, 1}, count, sums + i * kPanelWidth,
            pitch,
            kernel == Kernel::Radial ? routines.add_squared_gaps : routines.multiply_doubles);
      }
      apply_kernel(values, routines);
      for (int64_t i = 0; i < count; ++i) {
        check_cancelled_before(work / 16);
        const int64_t chosen =
            decide(sums + i * pitch, std::span(scores + (first + i) * width, width));
        if (labels) classes[first + i] = chosen;
      }
    }
  }

  // Takes products, or for a radial kernel squared distances.
  void apply_kernel(std::span<double> values, const VectorRoutines& routines) const {
    if (kernel == Kernel::Linear) return;
    const bool radial = kernel == Kernel::Radial;
    simd_for(std::ssize(values),
             [values, slope = radial ? -gamma : gamma, start = radial ? 0 : shift](int64_t i) {
               values[i] = slope * values[i] + start;
             });
    if (kernel == Kernel::Polynomial) return raise_to(degree, values);
    (radial ? routines.exp : routines.tanh)(values.data(), values.data(), std::ssize(values));
  }

  int64_t count_ = 0;
  std::vector<Panel<double>> panels_;
};

template <bool classifies>
class Linear : public VectorPredictor {
 public:
  explicit Linear(const Attributes& attributes)
      : VectorPredictor(attributes, classifies), intercepts_(numbers(attributes, {"intercepts"})) {
    width = classifies ? labels.count() : attributes.integer("targets", 1);
    // One score may stand for two classes.
    const int64_t scores = classifies && width == 2 && intercepts_.size() == 1 ? 1 : width;
    set_vectors(coefficients, scores, "coefficients");
    if (intercepts_.empty()) intercepts_.resize(scores);
    require(std::ssize(intercepts_) == scores, "it needs ", scores, " intercepts");
  }

 private:
  int64_t decide(const double* similar, std::span<double> scores) const override {
    for (size_t i = 0; i < intercepts_.size(); ++i) scores[i] = similar[i] + intercepts_[i];
    if (intercepts_.size() < scores.size()) scores[1] = std::exchange(scores[0], -scores[0]);
    return best(scores);
  }

  Reals intercepts_;
};

class Machine : public VectorPredictor {
 protected:
  Machine(const Attributes& attributes, bool classifies)
      : VectorPredictor(attributes, classifies),
        rho(numbers(attributes, {"rho"})),
        stated_(static_cast<Kernel>(
            choice(attributes, "kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"}))) {
    require(!rho.empty(), "attribute \"rho\" is missing");
    work = std::ssize(coefficients);
  }

  // Without support vectors a machine is linear, whatever kernel it states.
  void set_support_vectors(const Attributes& attributes, int64_t count) {
    set_vectors(numbers(attributes, {"support_vectors"}), count, "support_vectors");
    Reals parameters = numbers(attributes, {"kernel_params"});
    parameters.resize(3);
    kernel = stated_;
    gamma = parameters[0];
    shift = parameters[1];
    degree = parameters[2];
  }

  Reals rho;

 private:
  Kernel stated_;
};

class SvmRegressor : public Machine {
 public:
  explicit SvmRegressor(const Attributes& attributes)
      : Machine(attributes, false),
        supports_(attributes.integer("n_supports", 0)),
        one_class_(attributes.flag("one_class")) {
    if (supports_ == 0) {
      set_vectors(coefficients, 1, "coefficients");
      return;
    }
    require(std::ssize(coefficients) == supports_, "it needs ", supports_, " coefficients");
    set_support_vectors(attributes, supports_);
  }

 private:
  int64_t decide(const double* similar, std::span<double> scores) const override {
    const double score =
        rho[0] + (supports_ > 0 ? dot(similar, coefficients.data(), supports_) : *similar);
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
      set_vectors(coefficients, classes_, "coefficients");
      return;
    }
    set_support_vectors(attributes, starts_.back());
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
  int64_t decide(const double* similar, std::span<double> scores) const override {
    if (starts_.back() > 0) return hold_duels(similar, scores);
    for (int64_t i = 0; i < classes_; ++i) scores[i] = similar[i] + rho[0];
    return best(scores);
  }

  // Each pair of classes has its own decision, and the class that wins most is chosen.
  int64_t hold_duels(const double* similar, std::span<double> scores) const {
    constexpr double least_odds = 1e-7;
    const auto share = [&](int64_t of, int64_t coefficient_row) {
      return dot(coefficients.data() + coefficient_row * starts_.back() + starts_[of],
                 similar + starts_[of], starts_[of + 1] - starts_[of]);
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

void graphkiln::predict_linear(Call& call, const VectorRoutines& routines) {
  const auto run = [&]<class T>() { prepared<T>(call.node)->run(call, routines); };
  const bool classifies = call.node.type.ends_with("Classifier");
  if (call.node.type.starts_with("ai.onnx.ml.SVM"))
    return classifies ? run.operator()<ml::SvmClassifier>() : run.operator()<ml::SvmRegressor>();
  classifies ? run.operator()<ml::Linear<true>>() : run.operator()<ml::Linear<false>>();
}
