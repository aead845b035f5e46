// Convolutions, as matrix products over a few unfolded positions at a time.

#include <cmath>

#include "base/simd_for.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/nn/sweep.h"
#include "ops/support/choice.h"
#include "ops/support/indexing.h"
#include "ops/support/operands.h"
#include "ops/support/panel.h"
#include "ops/support/scalar_math.h"
#include "ops/support/scratch.h"
#include "ops/vision/sampler.h"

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

std::vector<Sliding<Dim>> infer_forward(Inference& rule, size_t bias) {
  require(!rule.attributes.flag("ceil_mode"), "it cannot have a ceil_mode");
  const int64_t groups = check_weights(rule, bias);
  const std::span<const Dim> input = rule.shape(0);
  const std::span<const Dim> weights = rule.shape(1);
  unify(input[1], weights[1] * groups, "the channels of its input and its weights");
  auto axes = slide(rule.attributes, input.subspan(2), weights.subspan(2));
  rule.set_shape(windowed_shape(input[0], weights[0], axes));
  expect_shape(rule, bias, {weights[0]});
  return axes;
}

// `unfold(panel, image, tile)` fills one row per channel and tap, for one group of one batch item.
// It reads `reads` inputs for each element.
template <class T>
void convolve(Call& call, const VectorRoutines& routines, size_t bias_input,
              const ConvGeometry& conv, const Sweep& sweep, int64_t reads,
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
    panel.multiply_add({weights + filter * depth, depth, 1}, rows, sums, sweep.outputs,
                       routines.multiply<T>());
  };
  sweep.for_each_tile(conv.batch * conv.groups * blocks, kTileWidth,
                      work_of({conv.channels, reads}), ceil_div(conv.filters, blocks), body);
}

void infer_deform_conv(Inference& rule) {
  rule.expect_same_types(0, 2);
  rule.expect_same_types(0, 4);
  const auto axes = infer_forward(rule, 3);
  const Dims& input = rule.shape(0);
  const int64_t groups = rule.attributes.integer("offset_group", 1);
  require(groups > 0 && !differ(input[1] / groups * groups, input[1]), "its ", input[1],
          " channels do not divide into ", groups, " offset groups");
  const Dim taps = product(std::span(rule.shape(1)).subspan(2)) * groups;
  expect_shape(rule, 2, windowed_shape(input[0], taps * std::ssize(axes), axes));
  expect_shape(rule, 4, windowed_shape(input[0], taps, axes));
}

// The points that one offset group reads for a tile, tap by tap.
template <class T>
Sampler<T> deformed_points(Call& call, const Sweep& sweep, int64_t group, const Sweep::Tile& tile) {
  const size_t rank = sweep.axes.size();
  const auto kernel = std::span(call.in(1).shape).subspan(2);
  const auto outputs = std::span(call.out().shape).subspan(2);
  Sampler<T> sampler(std::span(call.in(0).shape).subspan(2));
  Ints tap(rank);
  for (int64_t row = group * sweep.taps; row < (group + 1) * sweep.taps;
       ++row, advance(tap, kernel)) {
    const T* offsets = call.in(2).as<T>() + row * rank * sweep.outputs;
    const T* mask = call.has(4) ? call.in(4).as<T>() + row * sweep.outputs : nullptr;
    Ints position = position_of(tile.begin, outputs);
    for (int64_t o = tile.begin; o < tile.end; ++o, advance(position, outputs)) {
      sampler.start_point(mask != nullptr ? mask[o] : 1);
      for (size_t i = 0; i < rank; ++i) {
        const WindowAxis& a = sweep.axes[i];
        const int64_t regular = position[i] * a.stride + tap[i] * a.dilation - a.pad_begin;
        sampler.locate(i, static_cast<T>(regular) + offsets[i * sweep.outputs + o]);
      }
    }
  }
  return sampler;
}

// Undoes an unfolding: adds a tile's columns, one row per tap, to the places they would come from.
template <class T>
void fold(const Sweep& sweep, const Sweep::Tile& tile, const T* columns, int64_t pitch, T* plane) {
  for (const auto& [tap, output, input, count] : tile.runs) {
    const T* row = columns + tap * pitch + (output - tile.begin);
    const auto add = [row, sums = plane + input](int64_t i, int64_t at) {
      sums[at] = plus(sums[at], row[i]);
    };
    if (sweep.step == 1) {
      simd_for(count, [=](int64_t i) { add(i, i); });
    } else {
      for (int64_t i = 0; i < count; ++i) add(i, i * sweep.step);
    }
  }
}

void infer_conv_transpose(Inference& rule) {
  const int64_t groups = check_weights(rule, 2);
  const std::span<const Dim> input = rule.shape(0);
  const std::span<const Dim> weights = rule.shape(1);
  unify(input[1], weights[0], "the channels of its input and its weights");
  const auto axes = slide_transposed(rule.attributes, input.subspan(2), weights.subspan(2));
  rule.set_shape(windowed_shape(input[0], weights[1] * groups, axes));
  expect_shape(rule, 2, {weights[1] * groups});
}

// Computes `count` filters from `first` on, for one group of one batch item.
template <class T>
void spread(Call& call, const ConvGeometry& conv, const Sweep& sweep, int64_t image, int64_t first,
            int64_t count) {
  const int64_t group = image % conv.groups;
  const int64_t per_channel = conv.filters * sweep.taps;
  const T* x = call.in(0).as<T>() + image * conv.channels * sweep.outputs;
  const T* weights = call.in(1).as<T>() + group * conv.channels * per_channel + first * sweep.taps;
  T* y = call.out().as<T>() + (image * conv.filters + first) * sweep.inputs;
  for (int64_t f = 0; f < count; ++f) {
    const T bias = call.has(2) ? call.in(2).as<T>()[group * conv.filters + first + f] : 0;
    cancellable_fill(y + f * sweep.inputs, sweep.inputs, bias);
  }
  if (conv.channels == 0) return;
  const int64_t most = items_at_once(kTileWidth, count * sweep.taps);
  for (int64_t begin = 0; begin < sweep.outputs; begin += most) {
    const int64_t width = std::min(most, sweep.outputs - begin);
    check_cancelled();
    Panel<T> panel(conv.channels, width);
    for (int64_t c = 0; c < conv.channels; ++c)
      std::copy_n(x + c * sweep.outputs + begin, width, panel.row(c));
    std::vector<T> columns(checked_multiply(count * sweep.taps, width));
    panel.multiply_add({weights, 1, per_channel}, count * sweep.taps, columns.data(), width);
    const Sweep::Tile tile = sweep.tile(begin, begin + width);
    for (int64_t f = 0; f < count; ++f) {
      fold(sweep, tile, &columns[f * sweep.taps * width], width, y + f * sweep.inputs);
    }
  }
}

void conv_transpose(Call& call) {
  constexpr int64_t kFilters = 16;
  ConvGeometry conv = conv_transpose_geometry(call.attributes, call.in(0).shape, call.in(1).shape);
  // Sweep the convolution that this one is the transpose of.
  for (WindowAxis& axis : conv.axes) std::swap(axis.input, axis.output);
  const Sweep sweep(conv.axes);
  const int64_t blocks = ceil_div(conv.filters, kFilters);
  const int64_t work = work_of({call.in(0).count(), sweep.taps, conv.filters});
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    parallel_for(conv.batch * conv.groups * blocks, work, [&](int64_t task, int) {
      const int64_t first = task % blocks * kFilters;
      spread<T>(call, conv, sweep, task / blocks, first, std::min(kFilters, conv.filters - first));
    });
  });
}

void infer_col2im(Inference& rule) {
  const Dims& input = rule.shape(0, 3);
  const Dims image = rule.elements(1);
  const Dims block = rule.elements(2);
  require(!image.empty(), "its image has no axes");
  Dim positions = 1;
  for (const auto& axis : slide(rule.attributes, image, block)) positions = positions * axis.output;
  Dims shape{input[0], input[1] / product(block)};
  require(!differ(shape[1] * product(block), input[1]) && !differ(positions, input[2]),
          "columns of shape ", input, " do not make an image of ", image, " from blocks of ",
          block);
  shape.insert(shape.end(), image.begin(), image.end());
  rule.set_shape(std::move(shape));
}

void col2im(Call& call) {
  const Sweep sweep(slide(call.attributes, call.in(1).to_ints(), call.in(2).to_ints()));
  const int64_t per_plane = sweep.taps * sweep.outputs;
  const int64_t most = items_at_once(std::max<int64_t>(sweep.outputs, 1), sweep.taps);
  zero_elements(call.out().dtype, call.out().data, call.out().count());
  for (int64_t first = 0; first < sweep.outputs; first += most) {
    check_cancelled();
    const Sweep::Tile tile = sweep.tile(first, std::min(sweep.outputs, first + most));
    dispatch_numbers(call.in(0).dtype, [&]<class T>() {
      parallel_ranges(call.out().count() / sweep.inputs, sweep.taps * most,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t plane = begin; plane < end; ++plane) {
                          fold(sweep, tile, call.in(0).as<T>() + plane * per_plane + first,
                               sweep.outputs, call.out().as<T>() + plane * sweep.inputs);
                        }
                      });
    });
  }
}

bool ends_in_silu(const Attributes& attributes) {
  return choice<int>(attributes, "activation", {"none", "silu", "swish"}) != 0;
}

void infer_causal_conv(Inference& rule) {
  for (size_t i = 1; i < rule.input_count(); ++i) rule.expect_same_types(0, i);
  ends_in_silu(rule.attributes);
  const Dims& input = rule.shape(0, 3);
  rule.set_shape(input);
  const Dim taps = rule.shape(1, 3)[2];
  const int64_t dilation = rule.attributes.integer("dilation", 1);
  require(taps != 0 && dilation > 0, "its kernel size and dilation must be positive");
  const Dims state{input[0], input[1], (taps - 1) * dilation};
  rule.set_shape(1, state);
  expect_shape(rule, 1, {input[1], 1, taps});
  expect_shape(rule, 2, {input[1]});
  expect_shape(rule, 3, state);
}

void causal_conv(Call& call) {
  const int64_t channels = call.in(0).shape[1];
  const int64_t length = call.in(0).shape[2];
  const int64_t taps = call.in(1).shape[2];
  const int64_t history = call.out(1).shape[2];
  const int64_t dilation = call.attributes.integer("dilation", 1);
  const bool silu = ends_in_silu(call.attributes);
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    const auto body = [&](int64_t begin, int64_t end) {
      std::vector<T> samples = cancellable_vector<T>(history + length);
      for (int64_t row = begin; row < end; ++row) {
        if (call.has(3)) std::copy_n(call.in(3).as<T>() + row * history, history, samples.data());
        std::copy_n(call.in(0).as<T>() + row * length, length, samples.data() + history);
        std::copy_n(samples.data() + length, history, call.out(1).as<T>() + row * history);
        const T* weights = call.in(1).as<T>() + row % channels * taps;
        const T bias = call.has(2) ? call.in(2).as<T>()[row % channels] : 0;
        T* y = call.out().as<T>() + row * length;
        cancellable_for(length, [&](int64_t t) {
          check_cancelled_before(taps);
          T sum = bias;
          for (int64_t k = 0; k < taps; ++k) sum += weights[k] * samples[t + k * dilation];
          y[t] = silu ? sum / (1 + std::exp(-sum)) : sum;
        });
      }
    };
    parallel_ranges(call.in(0).shape[0] * channels, work_of({length, taps}) + history, body);
  });
}

const Operators registered{
    {.name = "Conv",
     .inputs = {2, 3},
     .types = Floats,
     .flags = Widens,
     .infer = [](Inference& rule) { infer_forward(rule, 2); },
     .kernel = portably<conv>},
    {.name = "DeformConv",
     .inputs = {3, 5},
     .types = Floats,
     .flags = Widens,
     .infer = infer_deform_conv,
     .kernel = portably<deform_conv>},
    {.name = "ConvTranspose",
     .inputs = {2, 3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_conv_transpose,
     .kernel = conv_transpose},
    {.name = "Col2Im",
     .inputs = {3},
     .types = Numbers,
     .flags = Widens,
     .infer = infer_col2im,
     .kernel = col2im},
    {.name = "CausalConvWithState",
     .inputs = {2, 4},
     .outputs = {2},
     .types = Floats,
     .flags = Widens,
     .infer = infer_causal_conv,
     .kernel = causal_conv},
};

}  // namespace

void conv(Call& call, const VectorRoutines& routines) {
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
    convolve<T>(call, routines, 2, conv, sweep, 1, unfold);
  });
}

void deform_conv(Call& call, const VectorRoutines& routines) {
  const ConvGeometry conv = conv_geometry(call.attributes, call.in(0).shape, call.in(1).shape);
  const Sweep sweep(conv.axes);
  const int64_t sharing = call.in(0).shape[1] / call.attributes.integer("offset_group", 1);
  const int64_t reads = taps_per_point(std::span(call.in(0).shape).subspan(2));
  expect_scratch({sweep.taps, reads, 8, 16});  // of the narrowest tile
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    const auto unfold = [&](Panel<T>& panel, int64_t image, const Sweep::Tile& tile) {
      const int64_t width = tile.end - tile.begin;
      std::optional<Sampler<T>> points;
      for (int64_t c = 0; c < conv.channels;) {
        const int64_t plane = image * conv.channels + c;
        if (c == 0 || plane % sharing == 0)
          points = deformed_points<T>(call, sweep, plane / sharing, tile);
        const T* x = call.in(0).as<T>() + plane * sweep.inputs;
        const bool four = std::min(conv.channels - c, sharing - plane % sharing) >= 4;
        for (int64_t tap = 0; tap < sweep.taps; ++tap) {
          T* row = panel.row(c * sweep.taps + tap);
          if (four) {
            points->template read<4>(x, tap * width, width, row, sweep.inputs,
                                     panel.row(sweep.taps) - panel.row(0));
          } else {
            points->read(x, tap * width, width, row);
          }
        }
        c += four ? 4 : 1;
      }
    };
    convolve<T>(call, routines, 3, conv, sweep, reads, unfold);
  });
}

}  // namespace graphkiln
