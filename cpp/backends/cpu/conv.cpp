// Convolution as a product whose rows are read straight from the channel-last input.

#include <algorithm>

#include "backends/cpu/fusion.h"
#include "backends/cpu/image.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/map.h"
#include "backends/cpu/product.h"
#include "backends/cpu/stencils.h"
#include "backends/cpu/winograd.h"

namespace graphkiln::cpu {
namespace {

int64_t taps_of(const Shape& weights) { return count_of(std::span(weights).subspan(2)); }

// Dense weights as one matrix per group, of depth by output channels.
Layout as_matrices(const Shape& weights, int64_t groups) {
  return Layout::dense({groups, weights[0] / groups, weights[1] * taps_of(weights)})
      .transposed({0, 2, 1});
}

Value* lower(Builder& b, const Match& m) {
  Value* w = m["w"];
  const size_t rank = w->fact.shape.value_or(Dims{}).size();
  if (!is_float(m["x"]) || rank < 3 || rank > 5 || product(Builder::shape(w)) == 0) return nullptr;
  const int64_t groups = b.attributes.integer("group", 1);
  const Tensor& weights = w->constant();
  if (!weights || is_depthwise(weights.shape, groups))
    return head(b, "graphkiln.Conv", {m["x"], w, m["bias"]}, w);
  // With an input of unknown rank, the shape rule has not checked this yet.
  if (groups < 1 || weights.shape[0] % groups != 0) return nullptr;
  const int64_t tile = choose_winograd_tile(b.node);
  if (const Tensor transformed = tile > 0 ? winograd_weights(weights, tile) : Tensor{}) {
    return head(b, "graphkiln.WinogradConv", {m["x"], b.constant(transformed), m["bias"]}, w,
                {{"tile", tile}});
  }
  Value* packed =
      b.constant(pack_weights(weights, as_matrices(weights.shape, groups), taps_of(weights.shape)));
  return head(b, "graphkiln.Conv", {m["x"], packed, m["bias"]}, w);
}

bool bind(Binder& binder) {
  const Shape weights = binder.attributes().ints("packed_from", binder.input(1).shape);
  const int64_t groups = binder.attributes().integer("group", 1);
  ImageWindow window(binder.attributes(), binder.input(0).shape, std::span(weights).subspan(2));
  const View bias = binder.has(2) ? binder.dense_input(2) : View{};
  if (is_depthwise(weights, groups)) {
    emit_depthwise(binder, window, bias);
    return true;
  }
  const Shape shape = window.output_shape(weights[0]);
  if (weights[1] == 0) {
    const View start = bias ? bias : binder.constant(Tensor::zeros(DType::Float32, {weights[0]}));
    Layout repeated{shape, Ints(shape.size())};
    repeated.strides[1] = 1;
    emit_map(binder, start.with(repeated));
    return true;
  }
  View packed = binder.input(1);
  if (!binder.attributes().has("packed_from")) {
    packed = pack_in_run(binder, binder.dense_input(1).with(as_matrices(weights, groups)),
                         window.taps());
  }
  const int64_t depth = weights[1] * window.taps();

  // Taps that are neighbours in memory make one piece.
  WindowAxis& width = window.axes[2];
  const bool padded = width.pad_begin + width.pad_end > 0;
  const bool joins = groups == 1 && width.dilation == 1 && width.kernel > 1 &&
                     (!padded || window.channels < kFewChannels);
  const Ints order = channels_last(window.rank);
  const View x = joins && padded ? pad_width(binder, width, binder.constant(Tensor::scalar(0.0F)))
                                 : binder.dense_input(0, order);
  if (joins) width.kernel = 1;
  const View zeros = binder.constant(Tensor::zeros(DType::Float32, {depth / window.taps()}));

  const Product product{.groups = groups,
                        .rows = window.batch * window.output_pixels(),
                        .taps = window.taps(),
                        .depth = depth,
                        .columns = weights[0] / groups,
                        .tuned_block_rows = binder.attributes().integer("block_rows", 0)};
  Launch launch{.kernel = "conv",
                .reads = {x, packed, zeros},
                .workspace = product.workspace(),
                .flops = product.flops()};
  const Epilogue epilogue(binder, launch, shape, order, weights[0], bias, true);
  launch.run = [=, half = packed.dtype == DType::BFloat16](const Frame& frame) {
    product.run(frame, epilogue,
                [&](int64_t, int64_t group, int64_t first, int64_t count, const float** table) {
                  locate_taps(window, frame.at(0) + group * (window.channels / groups), frame.at(2),
                              first, count, table);
                  return Panels{frame.operands[1], product.depth, product.columns, half}.nth(group);
                });
  };
  epilogue.emit(binder, std::move(launch));
  return true;
}

void infer(Inference& rule) {
  infer_head(rule, "Conv");
  require(rule.rank(0) <= 5, "it has more than three spatial axes");
  if (!rule.attributes.has("packed_from")) return;
  const Shape& weights = rule.attributes.get<Ints>("packed_from");
  const int64_t groups = rule.attributes.integer("group", 1);
  require(!is_depthwise(weights, groups), "it packs depthwise weights");
  expect_packed(rule, packed_shape(as_matrices(weights, groups)));
}

const Lowerings lowerings{Pass::Nodes, {{"conv", {"Conv(x, w, bias?)"}, lower}}};
const Operators operators{{.name = "graphkiln.Conv", .inputs = {2, kMany}, .infer = infer}};
const Restorable restorable{"graphkiln.Conv"};
const Kernels kernels{{"graphkiln.Conv", bind}};

}  // namespace
}  // namespace graphkiln::cpu
