#pragma once

#include <vector>

#include "graph/attributes.h"
#include "graph/dim.h"

namespace graphkiln {

// How a convolution or pool slides along one spatial axis.
template <class Size>
struct Sliding {
  Size input, output, pad_begin, pad_end, kernel;
  int64_t stride, dilation;
};
using WindowAxis = Sliding<int64_t>;

// Reads and checks strides, dilations, pads, auto_pad and ceil_mode. `input` and `kernel` hold the
// spatial axes only. The window must fit.
std::vector<Sliding<Dim>> slide(const Attributes& attributes, std::span<const Dim> input,
                                std::span<const Dim> kernel);
// The same for a pool. As in ONNX Runtime, a window that is larger than the padded input by less
// than a stride covers it once, and one that is larger still gives no output.
std::vector<Sliding<Dim>> slide_pool(const Attributes& attributes, std::span<const Dim> input);
// Either, in numbers, for a node whose shape rule has passed.
std::vector<WindowAxis> slide(const Attributes& attributes, std::span<const int64_t> input,
                              std::span<const int64_t> kernel);

// The same for a ConvTranspose, with output_padding and output_shape. Tap `k` of input `i` adds to
// output `i * stride + k * dilation - pad_begin`. `pad_end` is negative where the output is longer.
std::vector<Sliding<Dim>> slide_transposed(const Attributes& attributes, std::span<const Dim> input,
                                           std::span<const Dim> kernel);

// Batch, channels, and each window axis's output.
Dims windowed_shape(const Dim& batch, const Dim& channels, const std::vector<Sliding<Dim>>& axes);

// The axes of a pool over an input of this shape, from its attribute kernel_shape.
std::vector<WindowAxis> pool_axes(const Attributes& attributes, const Shape& input);

// A Conv whose shape rule has passed. Channels and filters are those of one group.
struct ConvGeometry {
  int64_t batch, groups, channels, filters;
  std::vector<WindowAxis> axes;
};
ConvGeometry conv_geometry(const Attributes& attributes, const Shape& input, const Shape& weights);
ConvGeometry conv_transpose_geometry(const Attributes& attributes, const Shape& input,
                                     const Shape& weights);

}  // namespace graphkiln
