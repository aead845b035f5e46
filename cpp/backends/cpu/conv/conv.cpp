// Convolution as a product whose rows are read straight from the channel-last input.

#include "backends/cpu/conv/depthwise_pooling.h"
#include "backends/cpu/conv/winograd.h"
#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/gemm/rounding.h"

namespace graphkiln::cpu {
namespace {

int64_t taps_of(const Shape& weights) { return count_of(std::span(weights).subspan(2)); }

// Dense weights as one matrix per group, of depth by output channels.
Layout as_matrices(const Shape& weights, int64_t groups) {
  return Layout::dense({groups, weights[0] / groups, weights[1] * taps_of(weights)})
      .transposed({0, 2, 1});
}

struct Conv {
  static constexpr std::string_view kType = "graphkiln.Conv";
  Packing weights;

  void parameters(Parameters p) { weights.parameters(p); }

  void infer(Inference& rule) const {
    weights.check_for_gemm();
    infer_anchor(rule, "Conv", weights.shape);
    require(rule.rank(0) <= 5, "it has more than three spatial axes");
    if (weights.shape.empty()) return;
    const int64_t groups = rule.attributes.integer("group", 1);
    require(!is_depthwise(weights.shape, groups), "it packs depthwise weights");
    const Shape matrices = as_matrices(weights.shape, groups).shape;
    expect_packed(rule, 1,
                  panels_for(weights.operands, {matrices[1], matrices[2], taps_of(weights.shape)}),
                  groups);
  }

  void bind(Binder& binder) const {
    const bool is_packed = !weights.shape.empty();
    const Shape plain = is_packed ? weights.shape : binder.input(1).shape;
    const int64_t groups = binder.attributes().integer("group", 1);
    const ImageWindow window(binder.attributes(), binder.input(0).shape,
                             std::span(plain).subspan(2));
    const View bias = binder.has(2) ? binder.dense_input(2) : View{};
    if (is_depthwise(plain, groups) ||
        (!is_packed && binder.in(1).constant && has_small_groups(plain, groups)))
      return emit_depthwise(binder, window, {.bias = bias});
    const Shape shape = window.output_shape(plain[0]);
    if (plain[1] == 0) {
      const View start = bias ? bias : binder.constant(Tensor::zeros(DType::Float32, {plain[0]}));
      Layout repeated{shape, Ints(shape.size())};
      repeated.strides[1] = 1;
      return emit_program(binder, start.with(repeated));
    }
    const WindowAxis& width = window.axes[2];
    const bool rounds = is_packed && is_rounded(weights.operands);
    const bool joins_taps =
        !rounds && !is_paired(weights.operands) && can_join_taps(binder.attributes()) &&
        width.kernel > 1 &&
        (width.pad_begin + width.pad_end == 0 || window.channels < kFewChannels);
    const Panels matrix{plain[1] * window.taps(), plain[0] / groups,
                        window.taps() / (joins_taps ? width.kernel : 1)};
    Gemm{.name = "conv",
         .a = rounds ? rounded_image_rows(binder, window, groups, micro_kernel(weights.operands))
                     : image_rows(binder, window, groups, joins_taps, Tensor::scalar(0.0F)),
         .b = is_packed
                  ? binder.input(1)
                  : pack_in_run(binder, binder.dense_input(1).with(as_matrices(plain, groups)),
                                window.taps()),
         .panels = panels_for(is_packed ? weights.operands : Operands::F32xF32, matrix),
         .groups = groups,
         .result = {.shape = shape,
                    .order = channels_last(window.rank),
                    .spaced = true,
                    .bias = bias}}
        .emit(binder);
  }
};

Value* lower(Builder& b, const Match& m) {
  Value* w = m["w"];
  const Dims shape = w->fact.shape.value_or(Dims{});
  if (!is_float(m["x"]) || shape.size() < 3 || shape.size() > 5 || product(shape) == 0)
    return nullptr;
  const int64_t groups = b.attributes.integer("group", 1);
  const Tensor& weights = w->constant();
  if (!weights || is_depthwise(weights.shape, groups) || has_small_groups(weights.shape, groups))
    return build_anchor(b, Conv{}, {m["x"], w, m["bias"]});
  // With an input of unknown rank, the shape rule has not checked this yet.
  if (groups < 1 || weights.shape[0] % groups != 0) return nullptr;
  if (Value* result = lower_to_winograd(b)) return result;
  Conv node{{weights.shape}};
  w = b.constant(pack_floats(weights, as_matrices(weights.shape, groups), precision_of(b.node),
                             node.weights.operands, taps_of(weights.shape), true));
  return build_anchor(b, node, {m["x"], w, m["bias"]});
}

const Registration registered({
    .nodes = {lowered<Conv>({2, kMany})},
    .node_rules = {{"conv", {"Conv(x, w, bias?)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
