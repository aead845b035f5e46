// Softmax and its logarithm, which some exporters spell out in arithmetic.

#include "optimizer/rule.h"

namespace graphkiln {
namespace {

// The axis of a reduction that has just one, and keeps it.
std::optional<int64_t> kept_axis(const Node& reduction) {
  const Ints axes = reduction.inputs[1]->constant().to_ints();
  if (axes.size() != 1 || !reduction.attributes.flag("keepdims", true)) return std::nullopt;
  return normalize_axis(axes[0], Builder::shape(reduction.inputs[0]).size());
}

Value* along_one_axis(Builder& b, const Match& m, std::string type) {
  const auto axis = kept_axis(m.node("top"));
  if (!m.is_closed() || !axis || axis != kept_axis(m.node("total"))) return nullptr;
  return b.op(std::move(type), {m["x"]}, {{"axis", *axis}});
}

const Simplifications registered{
    {"softmax",
     {"Div(powers:Exp(Sub(x, top:ReduceMax(x, $axes))), total:ReduceSum(powers, $sum_axes))"},
     [](Builder& b, const Match& m) { return along_one_axis(b, m, "Softmax"); }},
    // The operator also keeps the logarithms of probabilities near one, which the sum rounds away.
    {"log-softmax",
     {"Sub(low:Sub(x, top:ReduceMax(x, $axes)), Log(total:ReduceSum(Exp(low), $sum_axes)))"},
     [](Builder& b, const Match& m) { return along_one_axis(b, m, "LogSoftmax"); }},
};

}  // namespace
}  // namespace graphkiln
