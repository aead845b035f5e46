#include "backends/cpu/conv/image_window.h"

#include <algorithm>
#include <numeric>

#include "backends/cpu/gemm/rounding.h"

namespace graphkiln::cpu {
namespace {

// Copies the first input between copies of `zero` along its last axis, so that no window is cut
// short there.
View pad_width(Binder& binder, WindowAxis& width, const View& zero, int64_t slack) {
  const View x = binder.input(0);
  Shape shape = x.shape;
  shape.back() += width.pad_begin + width.pad_end;
  const View padded = binder.temporary(x.dtype, {count_of(shape) + slack})
                          .with(Layout::dense(shape, channels_last(x.rank())));
  const auto columns = [&](int64_t first, int64_t count) {
    Layout part{padded.shape, padded.strides, first * padded.strides.back()};
    part.shape.back() = count;
    return padded.with(part);
  };
  for (const View& margin :
       {columns(0, width.pad_begin), columns(width.pad_begin + width.input, width.pad_end)}) {
    if (margin.count() > 0) binder.copy(zero.with(Layout{}.broadcast(margin.shape)), margin);
  }
  binder.copy(x, columns(width.pad_begin, width.input));
  width.input = shape.back();
  width.pad_begin = width.pad_end = 0;
  return padded;
}

auto locator(const ImageWindow& window, int64_t groups, int64_t size) {
  return [=](const char* x, const void* padding, int64_t group, int64_t first, int64_t count,
             const void** table) {
    x += group * (window.channels / groups) * size;
    locate_taps(window, x, size, padding, first, count, table);
  };
}

}  // namespace

Ints channels_last(size_t rank) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Ints channels_first(size_t rank) {
  Ints order(rank);
  const Ints forward = channels_last(rank);
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) order[forward[axis]] = axis;
  return order;
}

ImageWindow::ImageWindow(const Attributes& attributes, const Shape& input,
                         std::span<const int64_t> kernel)
    : batch(input[0]), channels(input[1]), rank(input.size()) {
  axes.fill({.input = 1, .output = 1, .kernel = 1, .stride = 1, .dilation = 1});
  std::ranges::copy_backward(slide(attributes, std::span(input).subspan(2), kernel), axes.end());
}

Shape ImageWindow::output_shape(int64_t output_channels) const {
  Shape shape{batch, output_channels};
  for (const WindowAxis& axis : std::span(axes).last(rank - 2)) shape.push_back(axis.output);
  return shape;
}

bool can_join_taps(const Attributes& conv) {
  const Ints dilations = conv.ints("dilations");
  return conv.integer("group", 1) == 1 && (dilations.empty() || dilations.back() == 1);
}

void locate_taps(const ImageWindow& window, const void* x, int64_t size, const void* padding,
                 int64_t first, int64_t count, const void** table) {
  const auto [depth, height, width] = window.axes;
  const int64_t pixel = window.channels * size;
  for (int64_t done = 0; done < count;) {
    const int64_t line = (first + done) / width.output;
    const int64_t column = (first + done) % width.output;
    const int64_t length = std::min(count - done, width.output - column);
    const int64_t plane = line / height.output;
    const void** entries = table + done;
    for (int64_t d = 0; d < depth.kernel; ++d) {
      const int64_t z = position(depth, plane % depth.output, d);
      for (int64_t h = 0; h < height.kernel; ++h) {
        const int64_t y = position(height, line % height.output, h);
        const int64_t start =
            ((plane / depth.output * depth.input + z) * height.input + y) * width.input;
        const uint64_t limit = is_inside(depth, z) && is_inside(height, y) ? width.input : 0;
        for (int64_t w = 0; w < width.kernel; ++w, entries += count) {
          int64_t at = position(width, column, w);
          int64_t offset = (start + at) * pixel;
          for (int64_t i = 0; i < length; ++i, at += width.stride, offset += width.stride * pixel)
            entries[i] =
                static_cast<uint64_t>(at) < limit ? static_cast<const char*>(x) + offset : padding;
        }
      }
    }
    done += length;
  }
}

GemmRows image_rows(Binder& binder, ImageWindow window, int64_t groups, bool joins_taps,
                    const Tensor& zero, const View& late_zero, int64_t slack) {
  WindowAxis& width = window.axes[2];
  GemmRows rows;
  rows.x = slack > 0 || (joins_taps && width.pad_begin + width.pad_end > 0)
               ? pad_width(binder, width, zero ? binder.constant(zero) : late_zero, slack)
               : binder.dense_input(0, channels_last(window.rank));
  const int64_t channels = window.channels / groups;
  const Layout piece{{channels * (joins_taps ? std::exchange(width.kernel, 1) : 1) + slack}, {0}};
  rows.padding = zero ? binder.constant(zero.gathered(piece)) : binder.dense(late_zero.with(piece));
  rows.locate = locator(window, groups, static_cast<int64_t>(size_of(rows.x.dtype)));
  return rows;
}

GemmRows rounded_image_rows(Binder& binder, ImageWindow window, int64_t groups,
                            const MicroKernel& kernel) {
  const View x = binder.dense_input(0, channels_last(window.rank));
  const int64_t channels = window.channels / groups;
  const int64_t bytes = kernel.row_bytes(channels);
  const View rounded = binder.temporary(DType::UInt8, {x.count() / channels, bytes});
  emit_rounding(binder, kernel, x, channels, rounded);
  window.channels = groups * bytes;
  // A scale of zero cancels whatever the codes are.
  return {rounded, binder.constant(Tensor::zeros(DType::UInt8, {bytes})),
          locator(window, groups, 1)};
}

}  // namespace graphkiln::cpu
