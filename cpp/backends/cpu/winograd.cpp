// 3x3 convolution by Winograd's algorithm: transform patches of the input, multiply each of their
// positions by its own matrix, and transform back. Tiles of 4 need a quarter of the
// multiplications.

#include "backends/cpu/winograd.h"

#include <algorithm>

#include "backends/cpu/fusion.h"
#include "backends/cpu/image.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/product.h"
#include "backends/cpu/simd/winograd.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace graphkiln::cpu {
namespace {

// Costs in multiply-adds: of streaming one weight from memory, and of transforming one element.
constexpr double kWeightCost = 12, kTransformCost = 24;
constexpr int64_t kAssumedSide = 64;  // of an image whose size is not known at load
// The transformed elements of a block of patches, which should stay in a core's own cache.
constexpr int64_t kBlockElements = 120000;

using Filter = std::array<float, 3>;
constexpr std::array<Filter, 4> kByTwo{
    {{1, 0, 0}, {0.5F, 0.5F, 0.5F}, {0.5F, -0.5F, 0.5F}, {0, 0, 1}}};
constexpr std::array<Filter, 6> kByFour{{{1 / 4.0F, 0, 0},
                                         {-1 / 6.0F, -1 / 6.0F, -1 / 6.0F},
                                         {-1 / 6.0F, 1 / 6.0F, -1 / 6.0F},
                                         {1 / 24.0F, 1 / 12.0F, 1 / 6.0F},
                                         {1 / 24.0F, -1 / 12.0F, 1 / 6.0F},
                                         {0, 0, 1}}};

class Winograd {
 public:
  Winograd(const ImageWindow& window, int64_t filters, int64_t tile, int64_t tuned_block)
      : window_(window),
        filters_(filters),
        tile_(tile),
        positions_((tile + 2) * (tile + 2)),
        down_(ceil_div(window.axes[1].output, tile)),
        across_(ceil_div(window.axes[2].output, tile)),
        patches_(window.batch * down_ * across_),
        input_width_(Panels::count(1, window.channels)),
        output_width_(Panels::count(1, filters)) {
    const int64_t fitting = kBlockElements / (positions_ * (input_width_ + output_width_));
    // Each block reads all the weights, so large ones need many patches to be worth reading.
    const int64_t least = positions_ * window.channels * filters > 2 * kBlockElements ? 48 : 12;
    block_ = std::max(fitting / kTileRows * kTileRows, least);
    if (tuned_block > 0) block_ = std::min(tuned_block, patches_);
    shares_blocks_ = patches_ >= 3 * block_ * ThreadLimit::current() / 2;
    if (shares_blocks_) {
      block_ = ceil_div(patches_, round_up(ceil_div(patches_, block_), ThreadLimit::current()));
    } else {
      block_ = patches_;
    }
    // An odd number of cache lines between positions spreads them over the cache's sets.
    stride_ = (ceil_div(block_ * std::max(input_width_, output_width_), 16) | 1) * 16;
  }

  // Per position, the transformed inputs lie one place after the products, which overwrite them.
  Shape scratch_shape() const {
    return {shares_blocks_ ? ThreadLimit::current() : 1, 2 * positions_, stride_};
  }

  void run(const Frame& frame, const Epilogue& epilogue, float* scratch) const {
    // With one block, its stages are shared among the threads instead.
    parallel_for(ceil_div(patches_, block_), INT32_MAX, [&](int64_t block, int thread) {
      const ThreadLimit limit(shares_blocks_ ? 1 : ThreadLimit::current());
      float* products = scratch + thread * 2 * positions_ * stride_;
      run_block(frame, epilogue, block * block_,
                products + (shares_blocks_ ? 1 : positions_) * stride_, products);
    });
  }

 private:
  Patch patch(int64_t index, bool of_input) const {
    const WindowAxis& height = window_.axes[1];
    const WindowAxis& width = window_.axes[2];
    const int64_t rows = of_input ? height.input : height.output;
    const int64_t columns = of_input ? width.input : width.output;
    const int64_t y = index / across_ % down_ * tile_ - (of_input ? height.pad_begin : 0);
    const int64_t x = index % across_ * tile_ - (of_input ? width.pad_begin : 0);
    const int64_t side = tile_ + (of_input ? 2 : 0);
    return {.origin = (index / (across_ * down_) * rows + y) * columns + x,
            .image_width = columns,
            .channels = of_input ? window_.channels : filters_,
            .top = std::max<int64_t>(-y, 0),
            .bottom = std::min(side, rows - y),
            .left = std::max<int64_t>(-x, 0),
            .right = std::min(side, columns - x)};
  }

  void run_block(const Frame& frame, const Epilogue& epilogue, int64_t first, float* inputs,
                 float* products) const {
    const auto& all = routines<WinogradRoutines>();
    const WinogradTransforms& transforms = tile_ == 2 ? all.by_two : all.by_four;
    const int64_t count = std::min(block_, patches_ - first);
    parallel_for(count, count * positions_ * input_width_, [&](int64_t i, int) {
      transforms.input(frame.at(0), patch(first + i, true), inputs + i * input_width_, stride_);
    });
    const Panels weights{frame.operands[1], window_.channels, filters_};
    parallel_for(positions_, count * positions_ * input_width_ * output_width_ / 8,
                 [&](int64_t p, int) {
                   multiply(inputs + p * stride_, input_width_,
                            {.rows = count,
                             .b = weights.nth(p),
                             .last_column = filters_,
                             .c = products + p * stride_,
                             .c_stride = output_width_,
                             .next = weights.nth((p + 1) % positions_).data});
                 });
    const Finish finish = epilogue.finish(frame, 0, 0);
    parallel_for(count, count * positions_ * output_width_, [&](int64_t i, int) {
      const Patch p = patch(first + i, false);
      transforms.output(products + i * output_width_, stride_, p, finish, epilogue.result(frame));
      for (int64_t y = 0; y < p.bottom; ++y)
        epilogue.complete(frame, p.origin + y * p.image_width, 0, p.right, filters_);
    });
  }

  ImageWindow window_;
  int64_t filters_, tile_, positions_, down_, across_, patches_, input_width_, output_width_;
  int64_t block_, stride_;
  bool shares_blocks_;
};

bool bind(Binder& binder) {
  const Shape weights = binder.attributes().get<Ints>("packed_from");
  const Ints order = channels_last(4);
  const View x = binder.dense_input(0, order);
  const ImageWindow window(binder.attributes(), x.shape, std::span(weights).subspan(2));
  const Winograd winograd(window, weights[0], binder.attributes().get<int64_t>("tile"),
                          binder.attributes().integer("block_rows", 0));
  Launch launch{.kernel = "winograd",
                .reads = {x, binder.input(1)},
                .flops = 2 * window.batch * window.output_pixels() * count_of(weights)};
  const Epilogue epilogue(binder, launch, window.output_shape(weights[0]), order, weights[0],
                          binder.has(2) ? binder.dense_input(2) : View{});
  launch.writes.push_back(binder.temporary(DType::Float32, winograd.scratch_shape()));
  launch.run = [winograd, epilogue, scratch = launch.reads.size() + 1](const Frame& frame) {
    winograd.run(frame, epilogue, frame.at(scratch));
  };
  epilogue.emit(binder, std::move(launch));
  return true;
}

bool suits_winograd(const Shape& weights, const Attributes& attributes) {
  const auto all_one = [&](std::string_view name) {
    return std::ranges::all_of(attributes.ints(name), [](int64_t value) { return value == 1; });
  };
  return weights.size() == 4 && weights[2] == 3 && weights[3] == 3 && all_one("strides") &&
         all_one("dilations") && attributes.integer("group", 1) == 1;
}

void infer(Inference& rule) {
  infer_head(rule, "Conv");
  const Shape& weights = rule.attributes.get<Ints>("packed_from");
  const int64_t tile = rule.attributes.get<int64_t>("tile");
  require(suits_winograd(weights, rule.attributes) && (tile == 2 || tile == 4) &&
              rule.dtype(1) == DType::Float32,
          "Winograd's algorithm does not apply to it");
  expect_packed(rule, {(tile + 2) * (tile + 2), Panels::count(weights[1], weights[0])});
}

const Operators operators{{.name = "graphkiln.WinogradConv", .inputs = {2, kMany}, .infer = infer}};
const Restorable restorable{"graphkiln.WinogradConv"};
const Kernels kernels{{"graphkiln.WinogradConv", bind}};

}  // namespace

int64_t choose_winograd_tile(const Node& conv) {
  const Shape& weights = conv.inputs[1]->constant().shape;
  if (!suits_winograd(weights, conv.attributes)) return 0;
  const int64_t tuned = conv.attributes.integer("winograd_tile", -1);
  if (tuned == 0 || tuned == 2 || tuned == 4) return tuned;
  const auto size = [&](size_t axis, int64_t assumed) {
    const auto& shape = conv.output()->fact.shape;
    return shape && (*shape)[axis].is_constant() ? (*shape)[axis].value() : assumed;
  };
  const auto pairs = static_cast<double>(Panels::count(weights[1], weights[0]));
  const auto channels =
      static_cast<double>(Panels::count(1, weights[0]) + Panels::count(1, weights[1]));
  const auto cost = [&](int64_t tile) {
    const int64_t step = std::max<int64_t>(tile, 1);
    const auto patches = static_cast<double>(size(0, 1) * ceil_div(size(2, kAssumedSide), step) *
                                             ceil_div(size(3, kAssumedSide), step));
    const double transforms = tile == 0 ? 0 : patches * channels * kTransformCost;
    return static_cast<double>((step + 2) * (step + 2)) *
           (pairs * (patches + kWeightCost) + transforms);
  };
  return std::ranges::min({int64_t{0}, int64_t{2}, int64_t{4}}, {}, cost);
}

Tensor winograd_weights(const Tensor& weights, int64_t tile) {
  const std::span<const Filter> points = tile == 2 ? std::span<const Filter>(kByTwo) : kByFour;
  std::vector<float> transform;  // positions by taps
  for (const Filter& down : points) {
    for (const Filter& across : points) {
      for (size_t tap = 0; tap < 9; ++tap)
        transform.push_back(down.at(tap / 3) * across.at(tap % 3));
    }
  }
  const int64_t filters = weights.shape[0];
  const int64_t channels = weights.shape[1];
  const int64_t positions = std::ssize(transform) / 9;
  const int64_t matrix = Panels::count(channels, filters);
  Tensor result{DType::Float32, {positions, matrix}};
  result.owner = allocate_weights(result.bytes());
  result.data = result.owner.get();
  // A packed panel is nine matrices, one per tap, and each position's is a mix of them.
  const int64_t width = routines<MatrixRoutines>().panel_columns;
  parallel_for(ceil_div(filters, width), result.count(), [&](int64_t panel, int) {
    const int64_t columns = std::min(width, filters - panel * width);
    const int64_t size = Panels::count(channels, columns);
    const Tensor taps = Tensor::empty(DType::Float32, {9, size});
    const int64_t start = panel * width * channels;
    pack(weights.as<float>() + 9 * start, {{9 * channels, columns}, {1, 9 * channels}}, 9, false,
         taps.data);
    multiply(transform.data(), 9,
             {.rows = positions,
              .b = {.data = taps.data, .depth = 9, .columns = size, .stride = size},
              .last_column = size,
              .c = result.as<float>() + start,
              .c_stride = matrix});
  });
  release_pages(weights.owner, weights.data, weights.bytes());
  return result;
}

}  // namespace graphkiln::cpu
