// Losses of classification.

#include "base/system/cancellation.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

std::string_view reduction_of(const Attributes& attributes) {
  const std::string_view mode = attributes.text("reduction", "mean");
  require(mode == "none" || mode == "sum" || mode == "mean", "reduction cannot be ", quote(mode));
  return mode;
}

void infer_likelihood_loss(Inference& rule) {
  const bool reduces = reduction_of(rule.attributes) != "none";
  if (reduces) rule.set_shape({});
  rule.expect(1, Integers);
  rule.expect_same_types(0, 2);
  Dims shape = rule.shape(0);
  require(shape.size() >= 2, "its input has shape ", shape, ", which lacks classes");
  if (rule.has(2)) unify(shape[1], rule.shape(2, 1)[0], "the numbers of classes and weights");
  shape.erase(shape.begin() + 1);
  const Dims& labels = rule.shape(1, shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = unify(shape[axis], labels[axis], "the sizes of scores and labels");
  if (!reduces) rule.set_shape(std::move(shape));
}

template <class T>
void likelihood_loss_as(Call& call) {
  const std::string_view reduction = reduction_of(call.attributes);
  std::optional<int64_t> ignored;
  if (call.attributes.has("ignore_index")) ignored = call.attributes.get<int64_t>("ignore_index");
  const AxisSplit split(call.in(0).shape, 1);
  const int64_t classes = split.length;
  const int64_t places = split.inner;
  const T* scores = call.in(0).as<T>();
  const auto* labels = call.in(1).as<int64_t>();
  T* losses = call.out().as<T>();
  double total = 0;
  double weights = 0;
  cancellable_for(split.outer * places, [&](int64_t i) {
    const int64_t label = labels[i];
    T loss = 0;
    if (label != ignored) {
      require(label >= 0 && label < classes, "label ", label, " is out of range for ", classes,
              " classes");
      const T weight = call.has(2) ? call.in(2).as<T>()[label] : 1;
      loss = -scores[(i / places * classes + label) * places + i % places] * weight;
      weights += weight;
    }
    total += loss;
    if (reduction == "none") losses[i] = loss;
  });
  if (reduction != "none") *losses = static_cast<T>(reduction == "sum" ? total : total / weights);
}

void likelihood_loss(Call& call) {
  dispatch_floats(call.in(0).dtype, [&]<class T>() { likelihood_loss_as<T>(call); });
}

void expand_cross_entropy(Builder& b) {
  Value* logs = b.op("LogSoftmax", {b.in(0)}, {{"axis", int64_t{1}}});
  b.replace({b.op("NegativeLogLikelihoodLoss", {logs, b.in(1), b.in(2)}, b.attributes), logs});
}

const Operators registered{
    {.name = "NegativeLogLikelihoodLoss",
     .inputs = {2, 3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_likelihood_loss,
     .kernel = likelihood_loss},
    {.name = "SoftmaxCrossEntropyLoss",
     .inputs = {2, 3},
     .outputs = {1, 2},
     .types = Floats,
     .expand = expand_cross_entropy},
};

}  // namespace
}  // namespace graphkiln
