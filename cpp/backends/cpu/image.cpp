#include "backends/cpu/image.h"

#include "backends/cpu/kernels.h"

namespace graphkiln::cpu {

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

}  // namespace graphkiln::cpu
