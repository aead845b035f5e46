#include "onnx/upgrade_math.h"

#include <cmath>
#include <numeric>

namespace graphkiln {
namespace {

DType type_of(const Value* value) {
  return value != nullptr ? value->fact.dtype : DType::Undefined;
}

}  // namespace

void align_second_operand(Builder& b) {
  const bool per_channel = b.node.type == "PRelu" && Builder::shape(b.in(1)).size() == 1 &&
                           Builder::shape(b.in(0)).size() > 1;
  if (!per_channel && !(b.attributes.flag("broadcast") && b.attributes.has("axis"))) return;
  const size_t rank = Builder::shape(b.in(0)).size();
  const size_t end =
      normalize_axis(b.attributes.integer("axis", 1), rank) + Builder::shape(b.in(1)).size();
  require(end <= rank, "its second input has too many axes");
  Ints trailing(rank - end);
  std::iota(trailing.begin(), trailing.end(), -std::ssize(trailing));
  b.graph.set_input(b.node, 1, b.op("Unsqueeze", {b.in(1), b.ints(trailing)}));
  b.node.attributes.erase("axis");
}

void spell_out_batch_norm_per_element(Builder& b) {
  // Some exporters clear the flag, yet give one number for each channel.
  if (b.attributes.flag("spatial", true) || Builder::shape(b.in(1)).size() == 1) return;
  Value* epsilon = b.scalar(b.attributes.real("epsilon", 1e-5F), b.in(4));
  Value* factor = b.op("Div", {b.in(1), b.op("Sqrt", {b.op("Add", {b.in(4), epsilon})})});
  b.replace(b.op("Add", {b.op("Mul", {b.op("Sub", {b.in(0), b.in(3)}), factor}), b.in(2)}));
}

void name_training_mode(Builder& b) {
  const bool training = b.node.outputs.size() > 1 && !b.attributes.flag("is_test");
  b.node.attributes.set("training_mode", int64_t{training});
}

void cast_infinity_to_nan(Builder& b) {
  const DType to =
      b.node.type == "Cast" ? dtype_from_onnx(b.attributes.get<int64_t>("to")) : type_of(b.in(1));
  if (to != DType::Float8E4M3FNUZ && to != DType::Float8E5M2FNUZ) return;
  Value* x = b.in(0);
  if (!is(type_of(x), Floats)) return;
  b.graph.set_input(b.node, 0, b.op("Where", {b.op("IsInf", {x}), b.scalar(NAN, x), x}));
}

void default_to_first_signal_axis(Builder& b) {
  const bool stated = b.in(2) != nullptr && b.in(2)->constant();
  const int64_t axis = stated ? b.in(2)->constant().to_int() : 1;
  b.graph.set_input(b.node, 2, b.constant(Tensor::scalar(axis)));
}

void give_mask_the_input_type(Builder& b) {
  if (b.node.outputs.size() != 2) return;
  const Values results = b.op("Dropout", {b.in(0)}, {}, 2);
  b.replace({results[0], b.op("CastLike", {results[1], b.in(0)})});
}

void spread_groups_over_channels(Builder& b) {
  Value* groups = b.ints({b.attributes.get<int64_t>("num_groups")});
  Value* channels = b.op("Gather", {b.op("Shape", {b.in(0)}), b.ints({1})});
  Value* shape = b.op("Concat", {groups, b.op("Div", {channels, groups})}, {{"axis", int64_t{0}}});
  for (const size_t input : {1, 2}) {
    Value* spread = b.op("Expand", {b.op("Unsqueeze", {b.in(input), b.ints({1})}), shape});
    b.graph.set_input(b.node, input, b.op("Reshape", {spread, channels}));
  }
}

void name_hamming_coefficients(Builder& b) {
  b.node.attributes.set("alpha", 25.0F / 46);
  b.node.attributes.set("beta", 21.0F / 46);
}

void spell_out_experimental_settings(Builder& b) {
  const Ints axes = b.attributes.flag("across_channels") ? Ints{0, 1, 2, 3} : Ints{0, 2, 3};
  b.replace(b.attributes.flag("normalize_variance", true)
                ? b.op(b.node.type, {b.in(0)}, {{"axes", axes}})
                : b.op("Sub", {b.in(0), b.op("ReduceMean", {b.in(0), b.ints(axes)})}));
}

}  // namespace graphkiln
