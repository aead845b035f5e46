#include "backends/cpu/image.h"

#include <algorithm>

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

}  // namespace graphkiln::cpu
