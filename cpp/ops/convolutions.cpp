// Convolutions, as matrix products over a few unfolded positions at a time.

#include "ops/call.h"
#include "ops/inference.h"
#include "ops/panel.h"
#include "ops/sweep.h"

namespace graphkiln {
namespace {

constexpr int64_t kTileWidth = 64;
constexpr int64_t kTileFilters = 256;

// Checks the weights against the attributes, and returns the number of groups.
int64_t check_weights(Inference& rule, size_t bias) {
  rule.expect_same_types(0, 1);
  rule.expect_same_types(0, bias);
  const size_t rank = image_shape(rule).size();
  rule.set_shape(unknown_dims(rank));
  const Dims& weights = rule.shape(1, rank);
  const Ints stated = rule.attributes.ints("kernel_shape");
  for (size_t i = 0; i < stated.size(); ++i) {
    require(stated.size() == rank - 2 && !differ(stated[i], weights[i + 2]), "its kernel_shape ",
            stated, " does not match weights of shape ", weights);
  }
  const int64_t groups = rule.attributes.integer("group", 1);
  require(groups > 0 && !(weights[0].is_constant() && weights[0].value() % groups != 0),
          "weights of shape ", weights, " do not divide into ", groups, " groups");
  return groups;
}

void check_bias(Inference& rule, size_t bias, const Dim& filters) {
  if (rule.has(bias)) unify(rule.shape(bias, 1)[0], filters, "its numbers of biases and filters");
}

std::vector<Sliding<Dim>> infer_forward(Inference& rule, size_t bias) {
  const int64_t groups = check_weights(rule, bias);
  const std::span<const Dim> input = rule.shape(0);
  const std::span<const Dim> weights = rule.shape(1);
  unify(input[1], weights[1] * groups, "the channels of its input and its weights");
  auto axes = slide(rule.attributes, input.subspan(2), weights.subspan(2));
  rule.set_shape(windowed_shape(input[0], weights[0], axes));
  check_bias(rule, bias, weights[0]);
  return axes;
}

// `unfold(panel, image, tile)` fills one row per channel and tap, for one group of one batch item.
template <class T>
void convolve(Call& call, size_t bias_input, const ConvGeometry& conv, const Sweep& sweep,
              FunctionRef<void(Panel<T>&, int64_t, const Sweep::Tile&)> unfold) {
  const T* weights = call.in(1).as<T>();
  const T* bias = call.has(bias_input) ? call.in(bias_input).as<T>() : nullptr;
  T* y = call.out().as<T>();
  const int64_t depth = conv.channels * sweep.taps;
  const int64_t blocks = ceil_div(conv.filters, kTileFilters);
  const auto body = [&](int64_t task, const Sweep::Tile& tile) {
    const int64_t image = task / blocks;
    const int64_t first = task % blocks * kTileFilters;
    const int64_t rows = std::min(kTileFilters, conv.filters - first);
    const int64_t filter = image % conv.groups * conv.filters + first;
    const int64_t width = tile.end - tile.begin;
    Panel<T> panel(depth, width);
    unfold(panel, image, tile);
    T* sums = y + (image * conv.filters + first) * sweep.outputs + tile.begin;
    for (int64_t r = 0; r < rows; ++r) {
      std::fill_n(sums + r * sweep.outputs, width, bias != nullptr ? bias[filter + r] : T{});
    }
    panel.multiply_add({weights + filter * depth, depth, 1}, rows, sums, sweep.outputs);
  };
  sweep.for_each_tile(conv.batch * conv.groups * blocks, kTileWidth,
                      kTileWidth * depth * conv.filters / blocks, body);
}

void conv(Call& call) {
  const ConvGeometry conv = conv_geometry(call.attributes, call.in(0).shape, call.in(1).shape);
  const Sweep sweep(conv.axes);
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    const auto unfold = [&](Panel<T>& panel, int64_t image, const Sweep::Tile& tile) {
      const T* plane = call.in(0).as<T>() + image * conv.channels * sweep.inputs;
      for (int64_t c = 0; c < conv.channels; ++c, plane += sweep.inputs) {
        for (const auto& [tap, output, input, count] : tile.runs) {
          T* row = panel.row(c * sweep.taps + tap) + (output - tile.begin);
          for (int64_t i = 0; i < count; ++i) row[i] = plane[input + i * sweep.step];
        }
      }
    };
    convolve<T>(call, 2, conv, sweep, unfold);
  });
}

const Operators registered{
    {.name = "Conv",
     .inputs = {2, 3},
     .types = Floats,
     .flags = Widens,
     .infer = [](Inference& rule) { infer_forward(rule, 2); },
     .kernel = conv},
};

}  // namespace
}  // namespace graphkiln
