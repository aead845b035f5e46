// The operators of ai.onnx.ml that prepare numeric features. All are composites.

#include <cmath>

#include "base/tensor/convert.h"
#include "ops/ml/predictor.h"
#include "ops/support/lookup.h"

namespace graphkiln::ml {
namespace {

// Integers are computed on as float32.
Value* as_real(Builder& b, Value* x) {
  return x->fact.dtype == DType::Float64 ? x : b.cast(x, DType::Float32);
}

// An attribute with one number for each feature, or one for all, in the type of `like`.
Value* per_feature(Builder& b, const Tensor& list, const Value* like) {
  if (like->fact.dtype == DType::Undefined) unsupported("the type of its input is unknown");
  const auto& shape = like->fact.shape;
  if (list.count() != 1 && shape && (shape->empty() || differ(shape->back(), list.count())))
    fail("its input has shape ", *shape, ", but it has numbers for ", list.count(), " features");
  return b.constant(converted(list.count() == 1 ? list.reshaped({}) : list, like->fact.dtype));
}

void expand_scaler(Builder& b) {
  Value* x = as_real(b, b.in(0));
  if (const Tensor offset = list_among(b.attributes, {"offset"}))
    x = b.op("Sub", {x, per_feature(b, offset, x)});
  if (const Tensor scale = list_among(b.attributes, {"scale"}))
    x = b.op("Mul", {x, per_feature(b, scale, x)});
  b.replace(b.cast(x, DType::Float32));
}

void expand_binarizer(Builder& b) {
  const DType dtype = b.in(0)->fact.dtype;
  Value* x = is(dtype, Floats) ? b.in(0) : b.cast(b.in(0), DType::Float64);
  b.replace(b.cast(b.op("Greater", {x, b.scalar(b.attributes.real("threshold", 0), x)}), dtype));
}

void expand_imputer(Builder& b) {
  Value* x = b.in(0);
  const Tensor imputed =
      required_list(b.attributes, {"imputed_value_floats", "imputed_value_int64s"});
  const Tensor replaced = is(imputed.dtype, Floats)
                              ? Tensor::scalar(b.attributes.real("replaced_value_float", 0))
                              : Tensor::scalar(b.attributes.integer("replaced_value_int64", 0));
  Value* missing = std::isnan(replaced.to_double())
                       ? b.op("IsNaN", {x})
                       : b.op("Equal", {x, per_feature(b, replaced, x)});
  b.replace(b.op("Where", {missing, per_feature(b, imputed, x), x}));
}

void expand_normalizer(Builder& b) {
  const std::array reductions{"ReduceMax", "ReduceL1", "ReduceL2"};
  Value* x = as_real(b, b.in(0));
  Value* norm =
      b.op(reductions.at(choice(b.attributes, "norm", {"MAX", "L1", "L2"})), {x, b.ints({-1})});
  Value* divisor = b.op("Where", {b.op("Equal", {norm, b.scalar(0, x)}), b.scalar(1, x), norm});
  b.replace(b.cast(b.op("Div", {x, divisor}), DType::Float32));
}

// A vector counts as one row.
Value* as_rows(Builder& b, Value* x) {
  return Builder::shape(x).size() == 1 ? b.op("Unsqueeze", {x, b.ints({0})}) : x;
}

void expand_extractor(Builder& b) {
  Value* indices = b.op("Reshape", {b.in(1), b.ints({-1})});
  b.replace(b.op("Gather", {as_rows(b, b.in(0)), indices}, {{"axis", int64_t{-1}}}));
}

// Each input is cut or padded with zeros to its stated width.
void expand_vectorizer(Builder& b) {
  const Ints& widths = b.attributes.get<Ints>("inputdimensions");
  require(widths.size() == b.node.inputs.size(), "inputdimensions needs one size for each input");
  Values parts;
  for (size_t i = 0; i < widths.size(); ++i) {
    require(widths[i] >= 0, "inputdimensions cannot hold ", widths[i]);
    if (widths.size() > 1 && b.in(i) != nullptr && !b.in(i)->fact.shape) {
      // Alone, so that its possible ranks do not multiply with those of the others.
      parts.push_back(b.op(b.node.type, {b.in(i)}, {{"inputdimensions", Ints{widths[i]}}}));
      continue;
    }
    Value* x = b.cast(b.op("Flatten", {as_rows(b, b.in(i))}), DType::Float32);
    if (Builder::shape(x)[1] != widths[i]) {
      x = b.op("Pad", {x, b.ints({0, 0, 0, widths[i]})});
      x = b.op("Slice", {x, b.ints({0}), b.ints({widths[i]}), b.ints({1})});
    }
    parts.push_back(x);
  }
  b.replace(b.op("Concat", parts, {{"axis", int64_t{1}}}));
}

const Operators registered{
    {.name = "ai.onnx.ml.Scaler", .types = Numbers, .expand = expand_scaler},
    {.name = "ai.onnx.ml.Binarizer", .types = Numbers, .expand = expand_binarizer},
    {.name = "ai.onnx.ml.Imputer", .types = Numbers, .expand = expand_imputer},
    {.name = "ai.onnx.ml.Normalizer", .types = Numbers, .expand = expand_normalizer},
    {.name = "ai.onnx.ml.ArrayFeatureExtractor", .inputs = {2}, .expand = expand_extractor},
    {.name = "ai.onnx.ml.FeatureVectorizer",
     .inputs = {1, kMany},
     .types = Numbers,
     .expand = expand_vectorizer},
};

}  // namespace
}  // namespace graphkiln::ml
