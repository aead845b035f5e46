// 3x3 convolution by Winograd's algorithm: transform patches of the input, multiply each of their
// positions by its own matrix, and transform back. Tiles of 4 need a quarter of the
// multiplications. A dilated patch takes every so many pixels, and the taps along a third axis are
// further channels.
//
// Every input of a patch takes part in all its outputs, and cancels only up to rounding. So a patch
// with a far outlying or non-finite value is computed directly.

#include "backends/cpu/conv/winograd.h"

#include <algorithm>
#include <numeric>

#include "backends/cpu/conv/image_window.h"
#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/microkernels/winograd.h"
#include "backends/cpu/weight_cache.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"

namespace graphkiln::cpu {
namespace {

// Costs in multiply-adds: of streaming one weight from memory, and of transforming one element.
constexpr double kWeightCost = 12, kTransformCost = 24;
constexpr int64_t kAssumedSide = 64;  // of an image whose size is not known at load
// How many times the energy of one of its windows a patch may have. It is 4 times in an even one.
// At this limit, that window's outputs are good to about 5e-5 of their own size.
constexpr float kMostContrast = 256;

using Filter = std::array<float, 3>;
constexpr std::array<Filter, 4> kByTwo{
    {{1, 0, 0}, {0.5F, 0.5F, 0.5F}, {0.5F, -0.5F, 0.5F}, {0, 0, 1}}};
constexpr std::array<Filter, 6> kByFour{{{1 / 4.0F, 0, 0},
                                         {-1 / 6.0F, -1 / 6.0F, -1 / 6.0F},
                                         {-1 / 6.0F, 1 / 6.0F, -1 / 6.0F},
                                         {1 / 24.0F, 1 / 12.0F, 1 / 6.0F},
                                         {1 / 24.0F, -1 / 12.0F, 1 / 6.0F},
                                         {0, 0, 1}}};

// Along a dilated axis, each stretch of `tile * dilation` outputs holds `dilation` patches.
int64_t patches_along(int64_t outputs, int64_t tile, int64_t dilation) {
  return outputs / (tile * dilation) * dilation + std::min(outputs % (tile * dilation), dilation);
}

// A patch along one axis: where it starts, and which of its points are inside the image.
struct Stretch {
  int64_t start, first, last;
};

Stretch stretch_along(const WindowAxis& axis, int64_t index, int64_t tile, bool of_input) {
  const int64_t step = axis.dilation;
  const auto points_in = [&](int64_t length) {
    return length <= 0 ? 0 : step == 1 ? length : ceil_div(length, step);
  };
  const int64_t phase = step == 1 ? 0 : index % step;
  const int64_t start = (index - phase) * tile + phase - (of_input ? axis.pad_begin : 0);
  const int64_t rest = points_in((of_input ? axis.input : axis.output) - start);
  return {start, points_in(-start), std::min(tile + (of_input ? 2 : 0), rest)};
}

using Energies = std::array<std::array<float, 6>, 6>;  // of a patch's pixels

bool is_uneven(const Energies& square, const Patch& outputs) {
  float total = 0;
  for (const auto& row : square) total += (row[0] + row[1] + row[2]) + (row[3] + row[4] + row[5]);
  if (!std::isfinite(total)) return true;
  bool has_faint_window = false;
  for (int64_t y = 0; y < outputs.bottom; ++y) {
    std::array<float, 6> sums;
    for (size_t x = 0; x < sums.size(); ++x)
      sums[x] = square[y][x] + square[y + 1][x] + square[y + 2][x];
    for (int64_t x = 0; x < outputs.right; ++x)
      has_faint_window |= sums[x] + sums[x + 1] + sums[x + 2] < total / kMostContrast;
  }
  return has_faint_window;
}

class Winograd {
 public:
  Winograd(const ImageWindow& window, int64_t filters, int64_t tile, int64_t tuned_block)
      : window_(window),
        filters_(filters),
        tile_(tile),
        positions_((tile + 2) * (tile + 2)),
        down_(patches_along(window.axes[1].output, tile, window.axes[1].dilation)),
        across_(patches_along(window.axes[2].output, tile, window.axes[2].dilation)),
        patches_(window.batch * window.axes[0].output * down_ * across_),
        depth_(window.axes[0].kernel * window.channels),
        // The last tap, like the others, is stored in whole vectors.
        input_width_(padded(depth_ - window.channels + padded(window.channels))),
        output_width_(padded(filters)),
        weights_(float_panels(depth_, filters)) {
    // The transformed elements of a block of patches should stay in a core's own cache.
    const int64_t room = caches().l2 / 64 * 15;
    const int64_t fitting = room / (positions_ * (input_width_ + output_width_));
    // Each block reads all the weights, so large ones need many patches to be worth reading.
    const int64_t least = positions_ * depth_ * filters > 2 * room ? 48 : 12;
    block_ = std::max(fitting - fitting % weights_.kernel->rows, least);
    if (tuned_block > 0) block_ = std::min(tuned_block, patches_);
    shares_blocks_ = patches_ >= 3 * block_ * run_context().threads / 2;
    if (shares_blocks_) {
      block_ = ceil_div(patches_, round_up(ceil_div(patches_, block_), run_context().threads));
    } else {
      block_ = patches_;
    }
    // An odd number of cache lines between positions spreads them over the cache's sets.
    stride_ = (ceil_div(block_ * std::max(input_width_, output_width_), 16) | 1) * 16;
  }

  // Per position, the transformed inputs lie one place after the products, which overwrite them.
  Shape scratch_shape() const {
    return {shares_blocks_ ? run_context().threads : 1, 2 * positions_, stride_};
  }

  // Holds each input pixel's energy, and then a byte per patch that says whether it is uneven.
  Shape survey_shape() const { return {input_pixels() + ceil_div(patches_, sizeof(float))}; }

  void run(const Frame& frame, const Epilogue& epilogue, float* scratch, float* survey) const {
    const int64_t channels = window_.channels;
    const float* gains = frame.at(1) + positions_ * depth_ * output_width_;
    parallel_ranges(input_pixels(), channels / 2 + 4, [&](int64_t begin, int64_t end) {
      routines<WinogradRoutines>().energies(frame.at(0) + begin * channels, gains, channels,
                                            end - begin, survey + begin);
    });
    const std::span<bool> uneven(reinterpret_cast<bool*>(survey + input_pixels()), patches_);
    // With one block, its stages are shared among the threads instead.
    parallel_for(ceil_div(patches_, block_), INT32_MAX, [&](int64_t block, int thread) {
      const ContextScope limit(&RunContext::threads, shares_blocks_ ? 1 : run_context().threads);
      float* products = scratch + thread * 2 * positions_ * stride_;
      run_block(frame, epilogue, block * block_,
                products + (shares_blocks_ ? 1 : positions_) * stride_, products, survey, uneven);
    });
    if (std::ranges::count(uneven, true) > 0) run_directly(frame, epilogue, uneven);
  }

 private:
  int64_t input_pixels() const {
    return window_.batch * window_.axes[0].input * window_.axes[1].input * window_.axes[2].input;
  }

  const WinogradTransforms& transforms() const {
    const auto& all = routines<WinogradRoutines>();
    return tile_ == 2 ? all.by_two : all.by_four;
  }

  // A patch of the output, or of the input as one tap along the third axis reads it.
  Patch patch(int64_t index, bool of_input, int64_t tap = 0) const {
    const auto& [depth, height, width] = window_.axes;
    const int64_t rows = of_input ? height.input : height.output;
    const int64_t columns = of_input ? width.input : width.output;
    const int64_t line = index / across_;
    int64_t plane = line / down_;
    const Stretch y = stretch_along(height, line % down_, tile_, of_input);
    const Stretch x = stretch_along(width, index % across_, tile_, of_input);
    if (of_input && window_.rank == 5) {
      const int64_t z = position(depth, plane % depth.output, tap);
      if (!is_inside(depth, z)) return {.channels = window_.channels};
      plane = plane / depth.output * depth.input + z;
    }
    return {.origin = (plane * rows + y.start) * columns + x.start,
            .row_step = height.dilation * columns,
            .column_step = width.dilation,
            .channels = of_input ? window_.channels : filters_,
            .top = y.first,
            .bottom = y.last,
            .left = x.first,
            .right = x.last};
  }

  void complete(const Frame& frame, const Epilogue& epilogue, const Patch& p) const {
    const int64_t neighbours = p.column_step == 1 ? p.right : 1;
    for (int64_t y = 0; y < p.bottom; ++y) {
      for (int64_t x = 0; x < p.right; x += neighbours)
        epilogue.complete(frame, p.pixel(y, x), 0, neighbours, filters_);
    }
  }

  void run_block(const Frame& frame, const Epilogue& epilogue, int64_t first, float* inputs,
                 float* products, const float* energies, std::span<bool> uneven) const {
    const int64_t count = std::min(block_, patches_ - first);
    parallel_for(count, count * positions_ * input_width_, [&](int64_t i, int) {
      Energies square{};
      for (int64_t tap = 0; tap < window_.axes[0].kernel; ++tap) {
        const Patch p = patch(first + i, true, tap);
        transforms().input(frame.at(0), p, inputs + i * input_width_ + tap * window_.channels,
                           stride_);
        for (int64_t y = p.top; y < p.bottom; ++y) {
          for (int64_t x = p.left; x < p.right; ++x) square[y][x] += energies[p.pixel(y, x)];
        }
      }
      uneven[first + i] = is_uneven(square, patch(first + i, false));
    });
    parallel_for(positions_, count * positions_ * input_width_ * output_width_ / 8,
                 [&](int64_t p, int) {
                   multiply(inputs + p * stride_, input_width_,
                            {.rows = count,
                             .b = weights_.nth(frame.at(1), p),
                             .c = products + p * stride_,
                             .c_stride = output_width_,
                             .next = weights_.nth(frame.at(1), (p + 1) % positions_).data});
                 });
    const PostOps post_ops = epilogue.post_ops(frame, 0, 0);
    parallel_for(count, count * positions_ * output_width_, [&](int64_t i, int) {
      if (uneven[first + i]) return;
      const Patch p = patch(first + i, false);
      transforms().output(products + i * output_width_, stride_, p, post_ops,
                          static_cast<float*>(epilogue.result(frame)));
      complete(frame, epilogue, p);
    });
  }

  // The weights of a direct convolution, whose depth is tap in the plane, third axis and channel.
  // Keeping them would add a quarter or more to the model's size, for a rare case.
  Tensor direct_weights(const float* transformed) const {
    const int64_t matrix = depth_ * output_width_;
    const int64_t panel = depth_ * weights_.kernel->columns;
    Tensor weights = Tensor::empty(DType::Float32, {9, matrix});
    parallel_for(ceil_div(matrix, panel), 9 * matrix, [&](int64_t i, int) {
      transforms().recover(transformed + i * panel, matrix, weights.as<float>() + 9 * i * panel,
                           std::min(panel, matrix - i * panel));
    });
    return weights;
  }

  void run_directly(const Frame& frame, const Epilogue& epilogue, std::span<bool> uneven) const {
    const Tensor weights = direct_weights(frame.at(1));
    const std::vector<float> zeros(window_.channels);
    const int64_t taps = window_.taps();
    parallel_for(patches_, INT32_MAX, [&](int64_t index, int) {
      if (!uneven[index]) return;
      const Patch p = patch(index, false);
      std::vector<const void*> located(taps);
      std::vector<const void*> table(taps * p.right);
      for (int64_t y = 0; y < p.bottom; ++y) {
        for (int64_t x = 0; x < p.right; ++x) {
          locate_taps(window_, frame.at(0), sizeof(float), zeros.data(), p.pixel(y, x), 1,
                      located.data());
          for (int64_t tap = 0; tap < taps; ++tap)
            table[(tap % 9 * (taps / 9) + tap / 9) * p.right + x] = located[tap];
        }
        PostOps post_ops = epilogue.post_ops(frame, p.pixel(y, 0), 0);
        post_ops.addend_stride *= p.column_step;
        multiply(
            {.a = table.data(),
             .rows = p.right,
             .b = panels_for(Operands::F32xF32, {9 * depth_, filters_, taps}).nth(weights.data),
             .c = epilogue.result(frame, p.pixel(y, 0)),
             .c_stride = p.column_step * filters_,
             .post_ops = post_ops});
      }
      complete(frame, epilogue, p);
    });
  }

  ImageWindow window_;
  int64_t filters_, tile_, positions_, down_, across_, patches_;
  int64_t depth_, input_width_, output_width_, block_, stride_;
  Panels weights_;
  bool shares_blocks_;
};

bool suits_winograd(const Shape& weights, const Attributes& attributes) {
  const auto ends_in_two = [](const Ints& values, int64_t each) {
    return values.size() >= 2 && values.back() == each && values.end()[-2] == each;
  };
  const Ints strides = attributes.ints("strides");
  return (weights.size() == 4 || weights.size() == 5) && ends_in_two(weights, 3) &&
         (strides.empty() || ends_in_two(strides, 1)) && attributes.integer("group", 1) == 1;
}

// The depth of each position's product.
int64_t depth_of(const Shape& weights) {
  return weights[1] * (weights.size() == 5 ? weights[2] : 1);
}

// How strongly each input channel acts on the outputs: the sum of its weights' squares.
std::vector<float> gains_of(const Tensor& weights) {
  const AxisSplit split(weights.shape, 1);
  std::vector<float> squares(split.length * split.inner);
  for (int64_t filter = 0; filter < split.outer; ++filter) {
    routines<WinogradRoutines>().add_squares(weights.as<float>() + filter * squares.size(),
                                             squares.data(), std::ssize(squares));
  }
  std::vector<float> gains(split.length);
  for (int64_t i = 0; i < std::ssize(squares); ++i) gains[i / split.inner] += squares[i];
  return gains;
}

// One packed matrix per position, and then the gains.
Tensor transform_filters(const Tensor& weights, int64_t tile, const std::vector<float>& gains) {
  const std::span<const Filter> points = tile == 2 ? std::span<const Filter>(kByTwo) : kByFour;
  std::vector<float> transform;  // positions by taps
  for (const Filter& down : points) {
    for (const Filter& across : points) {
      for (size_t tap = 0; tap < 9; ++tap)
        transform.push_back(down.at(tap / 3) * across.at(tap % 3));
    }
  }
  const int64_t filters = weights.shape[0];
  const int64_t channels = weights.count() / filters / 9;
  const int64_t positions = std::ssize(transform) / 9;
  const int64_t matrix = channels * padded(filters);
  Tensor result = empty_weights(DType::Float32, {positions * matrix + std::ssize(gains)});
  std::ranges::copy(gains, result.as<float>() + positions * matrix);
  // A packed panel is nine matrices, one per tap, and each position's is a mix of them.
  const int64_t width = micro_kernel(Operands::F32xF32).columns;
  parallel_for(ceil_div(filters, width), result.count(), [&](int64_t panel, int) {
    const int64_t columns = std::min(width, filters - panel * width);
    const int64_t size = channels * padded(columns);
    const Tensor taps = Tensor::empty(DType::Float32, {9, size});
    const int64_t start = panel * width * channels;
    pack(float_panels(9 * channels, columns), {.data = weights.at(9 * start), .taps = 9},
         {{9 * channels, columns}, {1, 9 * channels}}, sizeof(float), taps.data);
    multiply(transform.data(), 9,
             {.rows = positions,
              .b = panels_for(Operands::F32xF32, {.depth = 9, .columns = size, .stride = size})
                       .nth(taps.data),
              .c = result.as<float>() + start,
              .c_stride = matrix});
  });
  return result;
}

struct WinogradConv {
  static constexpr std::string_view kType = "graphkiln.WinogradConv";
  Packing weights;
  int64_t tile = 0;

  void parameters(Parameters p) {
    weights.parameters(p);
    p("tile", tile);
  }

  void infer(Inference& rule) const {
    const Shape& shape = weights.shape;
    weights.check({Operands::F32xF32});
    infer_anchor(rule, "Conv", shape);
    require(suits_winograd(shape, rule.attributes) && (tile == 2 || tile == 4),
            "Winograd's algorithm does not apply to it");
    expect_constant(rule, 1, DType::Float32,
                    {(tile + 2) * (tile + 2) * depth_of(shape) * padded(shape[0]) + shape[1]});
  }

  void bind(Binder& binder) const {
    const Shape& shape = weights.shape;
    const Ints order = channels_last(shape.size());
    const View x = binder.dense_input(0, order);
    const ImageWindow window(binder.attributes(), x.shape, std::span(shape).subspan(2));
    const Winograd winograd(window, shape[0], tile, binder.attributes().integer("block_rows", 0));
    Launch launch{.kernel = "winograd",
                  .micro_kernel = micro_kernel(Operands::F32xF32).name,
                  .reads = {x, binder.input(1)},
                  .flops = work_of({2, window.batch, window.output_pixels(), count_of(shape)})};
    const Epilogue epilogue(binder, launch,
                            {.shape = window.output_shape(shape[0]),
                             .order = order,
                             .columns = shape[0],
                             .bias = binder.has(2) ? binder.dense_input(2) : View{}});
    launch.writes.push_back(binder.temporary(DType::Float32, winograd.scratch_shape()));
    launch.writes.push_back(binder.temporary(DType::Float32, winograd.survey_shape()));
    launch.run = [winograd, epilogue, scratch = launch.reads.size() + 1](const Frame& frame) {
      winograd.run(frame, epilogue, frame.at(scratch), frame.at(scratch + 1));
    };
    epilogue.emit(binder, std::move(launch));
  }
};

const Registration registered({.nodes = {lowered<WinogradConv>({2, kMany})}});

// The side of the output tile, or zero for the direct product.
int64_t choose_tile(const Node& conv) {
  const Shape& weights = conv.inputs[1]->constant().shape;
  if (!suits_winograd(weights, conv.attributes)) return 0;
  const int64_t tuned = conv.attributes.integer("winograd_tile", -1);
  if (tuned == 0 || tuned == 2 || tuned == 4) return tuned;
  const auto& shape = conv.output()->fact.shape;
  const auto size = [&](size_t axis, int64_t assumed) {
    return shape && (*shape)[axis].is_constant() ? (*shape)[axis].value() : assumed;
  };
  // With a known rank, the shape rule has checked these.
  Ints dilations = shape ? conv.attributes.ints("dilations") : Ints{};
  dilations.resize(weights.size() - 2, 1);
  const auto pairs = static_cast<double>(depth_of(weights) * padded(weights[0]));
  const auto channels = static_cast<double>(padded(weights[0]) + padded(depth_of(weights)));
  const auto cost = [&](int64_t tile) {
    const int64_t step = std::max<int64_t>(tile, 1);
    auto patches = static_cast<double>(size(0, 1));
    for (size_t axis = 2; axis < weights.size(); ++axis) {
      patches *= static_cast<double>(patches_along(
          size(axis, kAssumedSide), axis + 2 < weights.size() ? 1 : step, dilations[axis - 2]));
    }
    const double transforms = tile == 0 ? 0 : patches * channels * kTransformCost;
    return static_cast<double>((step + 2) * (step + 2)) *
           (pairs * (patches + kWeightCost) + transforms);
  };
  return std::ranges::min({int64_t{0}, int64_t{2}, int64_t{4}}, {}, cost);
}

}  // namespace

Value* lower_to_winograd(Builder& b) {
  const Tensor& weights = b.in(1)->constant();
  const int64_t tile = choose_tile(b.node);
  if (tile == 0) return nullptr;
  const Tensor transformed = WeightCache::once({weights}, cat("winograd", tile), [&] {
    const std::vector<float> gains = gains_of(weights);
    // The transform would make NaN of an infinite weight.
    if (!std::isfinite(std::accumulate(gains.begin(), gains.end(), 0.0F))) return Tensor{};
    return transform_filters(weights.rank() == 4
                                 ? weights
                                 : weights.gathered(weights.layout().transposed({0, 2, 1, 3, 4})),
                             tile, gains);
  });
  if (!transformed) return nullptr;
  return build_anchor(b, WinogradConv{{weights.shape}, tile},
                      {b.in(0), b.constant(transformed), b.in(2)});
}

}  // namespace graphkiln::cpu
