#pragma once

#include <span>

#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/core/prepared.h"
#include "ops/support/vector_routines.h"

// What the classifiers and regressors of ai.onnx.ml share.
namespace graphkiln::ml {

// Numbered as in TreeEnsemble.
enum class Transform : uint8_t { None, Softmax, Logistic, SoftmaxZero, Probit };

// The position among `names` of an attribute that gives either a name or that position.
size_t choice(const Attributes& attributes, std::string_view attribute,
              std::initializer_list<std::string_view> names, size_t fallback = 0);

// Empty if none of the attributes is there.
std::vector<double> numbers(const Attributes& attributes,
                            std::initializer_list<std::string_view> names);

double logistic(double x);

// A model that turns each row of features into a row of scores, and perhaps a label.
class Predictor {
 public:
  Predictor(const Attributes& attributes, bool classifies);
  virtual ~Predictor() = default;

  void infer(Inference& rule) const;
  void run(Call& call, const VectorRoutines& routines = kPortableRoutines) const;

 protected:
  // Takes float64 rows. Fills `width` scores, at first zero, for each row, and one class for each
  // if there are labels.
  virtual void predict(const Tensor& rows, double* scores, int64_t* classes,
                       const VectorRoutines& routines) const = 0;

  // The first of the highest.
  static int64_t best(std::span<const double> scores);

  Tensor labels;  // absent in a regressor
  Transform transform;
  int64_t width = 1;     // scores per row
  int64_t features = 0;  // that a row needs
  bool allows_more_features = false;
  int64_t work = 1;  // element operations per row
};

// The entry of an operator that is one kind of predictor.
template <class T>
Op predictor(std::string_view name, size_t outputs) {
  return {.name = name,
          .outputs = {outputs},
          .types = Numbers,
          .infer = [](Inference& rule) { prepared<T>(rule.node)->infer(rule); },
          .kernel = [](Call& call) { prepared<T>(call.node)->run(call); },
          .expand = prepare<T>};
}

}  // namespace graphkiln::ml
