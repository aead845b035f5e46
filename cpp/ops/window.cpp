#include "ops/window.h"

namespace graphkiln {
namespace {

Ints per_axis(const Attributes& attributes, std::string_view name, size_t count, int64_t least) {
  Ints values = attributes.ints(name);
  if (values.empty()) values.assign(count, least);
  require(values.size() == count, "attribute ", name, " needs ", count, " numbers, but is ",
          values);
  for (const int64_t value : values) {
    require(value >= least && value <= INT32_MAX, "attribute ", name, " is out of range: ", values);
  }
  return values;
}

}  // namespace

std::vector<Sliding<Dim>> slide(const Attributes& attributes, std::span<const Dim> input,
                                std::span<const Dim> kernel) {
  const size_t rank = input.size();
  require(kernel.size() == rank, "its kernel has ", kernel.size(),
          " spatial axes, but its input has ", rank);
  const Ints strides = per_axis(attributes, "strides", rank, 1);
  const Ints dilations = per_axis(attributes, "dilations", rank, 1);
  const Ints pads = per_axis(attributes, "pads", 2 * rank, 0);
  const std::string_view mode = attributes.text("auto_pad", "NOTSET");
  const bool same = mode == "SAME_UPPER" || mode == "SAME_LOWER";
  require(same || mode == "VALID" || mode == "NOTSET" || mode.empty(), "auto_pad ", quote(mode),
          " is unknown");
  std::vector<Sliding<Dim>> axes;
  for (size_t i = 0; i < rank; ++i) {
    require(!kernel[i].is_constant() || kernel[i].value() > 0, "its kernel is empty");
    Sliding<Dim> axis{input[i], 0, pads[i], pads[rank + i], kernel[i], strides[i], dilations[i]};
    const Dim extent = (axis.kernel - 1) * axis.dilation + 1;
    if (mode == "VALID") axis.pad_begin = axis.pad_end = 0;
    if (same) {
      axis.output = ceil_div(axis.input, Dim(axis.stride));
      const Dim padding = max((axis.output - 1) * axis.stride + extent - axis.input, 0);
      axis.pad_begin = (mode == "SAME_UPPER" ? padding : padding + 1) / 2;
      axis.pad_end = padding - axis.pad_begin;
    } else {
      const Dim room = axis.input + axis.pad_begin + axis.pad_end - extent;
      axis.output = room / axis.stride + 1;
      if (attributes.flag("ceil_mode")) {
        // A last window that would start in the end padding is dropped.
        const Dim inside = ceil_div(axis.input + axis.pad_begin, Dim(axis.stride));
        axis.output = max(axis.output, min(ceil_div(room, Dim(axis.stride)) + 1, inside));
      }
      require(!axis.output.is_constant() || axis.output.value() > 0 || axis.input == 0,
              "its window of ", extent, " does not fit an axis of ", axis.input);
    }
    axes.push_back(std::move(axis));
  }
  return axes;
}

std::vector<WindowAxis> slide(const Attributes& attributes, std::span<const int64_t> input,
                              std::span<const int64_t> kernel) {
  std::vector<WindowAxis> axes;
  for (const auto& a :
       slide(attributes, Dims(input.begin(), input.end()), Dims(kernel.begin(), kernel.end()))) {
    axes.push_back({a.input.value(), a.output.value(), a.pad_begin.value(), a.pad_end.value(),
                    a.kernel.value(), a.stride, a.dilation});
  }
  return axes;
}

Dims windowed_shape(const Dim& batch, const Dim& channels, const std::vector<Sliding<Dim>>& axes) {
  Dims shape{batch, channels};
  for (const auto& axis : axes) shape.push_back(axis.output);
  return shape;
}

std::vector<WindowAxis> pool_axes(const Attributes& attributes, const Shape& input) {
  return slide(attributes, std::span(input).subspan(2), attributes.get<Ints>("kernel_shape"));
}

ConvGeometry conv_geometry(const Attributes& attributes, const Shape& input, const Shape& weights) {
  const int64_t groups = attributes.integer("group", 1);
  return {input[0], groups, weights[1], weights[0] / groups,
          slide(attributes, std::span(input).subspan(2), std::span(weights).subspan(2))};
}

}  // namespace graphkiln
