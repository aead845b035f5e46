#include "ops/nn/window.h"

#include "ops/support/choice.h"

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

enum class AutoPad : uint8_t { NotSet, Valid, SameUpper, SameLower };

AutoPad auto_pad_of(const Attributes& attributes) {
  if (attributes.text("auto_pad", "").empty()) return AutoPad::NotSet;
  return choice<AutoPad>(attributes, "auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

// The axes as the attributes state them, without their outputs.
std::vector<Sliding<Dim>> stated_axes(const Attributes& attributes, std::span<const Dim> input,
                                      std::span<const Dim> kernel) {
  const size_t rank = input.size();
  require(kernel.size() == rank, "its kernel has ", kernel.size(),
          " spatial axes, but its input has ", rank);
  product(kernel);  // fails if the taps cannot be counted
  const Ints strides = per_axis(attributes, "strides", rank, 1);
  const Ints dilations = per_axis(attributes, "dilations", rank, 1);
  Ints pads = per_axis(attributes, "pads", 2 * rank, 0);
  if (auto_pad_of(attributes) == AutoPad::Valid) pads.assign(2 * rank, 0);
  std::vector<Sliding<Dim>> axes;
  for (size_t i = 0; i < rank; ++i) {
    require(!kernel[i].is_constant() || kernel[i].value() > 0, "its kernel is empty");
    axes.push_back({input[i], 0, pads[i], pads[rank + i], kernel[i], strides[i], dilations[i]});
  }
  return axes;
}

Dim extent_of(const Sliding<Dim>& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

Dim leading_half(const Dim& padding, AutoPad mode) {
  return (mode == AutoPad::SameUpper ? padding : padding + 1) / 2;
}

std::vector<WindowAxis> in_numbers(const std::vector<Sliding<Dim>>& symbolic) {
  std::vector<WindowAxis> axes;
  axes.reserve(symbolic.size());
  for (const auto& a : symbolic) {
    axes.push_back({a.input.value(), a.output.value(), a.pad_begin.value(), a.pad_end.value(),
                    a.kernel.value(), a.stride, a.dilation});
  }
  return axes;
}

std::vector<Sliding<Dim>> slide(const Attributes& attributes, std::span<const Dim> input,
                                std::span<const Dim> kernel, bool may_overhang) {
  const AutoPad mode = auto_pad_of(attributes);
  std::vector<Sliding<Dim>> axes = stated_axes(attributes, input, kernel);
  for (Sliding<Dim>& axis : axes) {
    const Dim extent = extent_of(axis);
    if (mode >= AutoPad::SameUpper) {
      axis.output = ceil_div(axis.input, Dim(axis.stride));
      const Dim padding = max((axis.output - 1) * axis.stride + extent - axis.input, 0);
      axis.pad_begin = leading_half(padding, mode);
      axis.pad_end = padding - axis.pad_begin;
      continue;
    }
    const Dim room = axis.input + axis.pad_begin + axis.pad_end - extent;
    axis.output = room / axis.stride + 1;
    const auto round_up_to = [&](const Dim& most) {
      axis.output = max(axis.output, min(ceil_div(room, Dim(axis.stride)) + 1, most));
    };
    if (attributes.flag("ceil_mode")) {
      // A last window that would start in the end padding is dropped.
      round_up_to(ceil_div(axis.input + axis.pad_begin, Dim(axis.stride)));
    } else if (may_overhang && axis.stride > 1 && !(room - axis.input + 1).is_non_negative()) {
      round_up_to(min(axis.input, 1));
    }
    const int64_t least = may_overhang ? 0 : 1;
    require(!axis.output.is_constant() || axis.output.value() >= least || axis.input == 0,
            "its window of ", extent, " does not fit an axis of ", axis.input);
  }
  return axes;
}

}  // namespace

std::vector<Sliding<Dim>> slide(const Attributes& attributes, std::span<const Dim> input,
                                std::span<const Dim> kernel) {
  return slide(attributes, input, kernel, false);
}

std::vector<Sliding<Dim>> slide_pool(const Attributes& attributes, std::span<const Dim> input) {
  return slide(attributes, input, to_dims(attributes.get<Ints>("kernel_shape")), true);
}

std::vector<WindowAxis> slide(const Attributes& attributes, std::span<const int64_t> input,
                              std::span<const int64_t> kernel) {
  return in_numbers(slide(attributes, Dims(input.begin(), input.end()),
                          Dims(kernel.begin(), kernel.end()), true));
}

std::vector<Sliding<Dim>> slide_transposed(const Attributes& attributes, std::span<const Dim> input,
                                           std::span<const Dim> kernel) {
  const AutoPad mode = auto_pad_of(attributes);
  std::vector<Sliding<Dim>> axes = stated_axes(attributes, input, kernel);
  const Ints extra = per_axis(attributes, "output_padding", axes.size(), 0);
  Ints wanted = attributes.ints("output_shape");
  // Some exporters put the batch and the channels first.
  if (wanted.size() == axes.size() + 2) wanted.erase(wanted.begin(), wanted.begin() + 2);
  require(wanted.empty() || wanted.size() == axes.size(), "its output_shape ", wanted,
          " does not have ", axes.size(), " spatial axes");
  for (size_t i = 0; i < axes.size(); ++i) {
    Sliding<Dim>& axis = axes[i];
    const Dim full = (axis.input - 1) * axis.stride + extent_of(axis);
    if (wanted.empty() && mode < AutoPad::SameUpper) {
      axis.output = full + extra[i] - axis.pad_begin - axis.pad_end;
    } else {
      axis.output = wanted.empty() ? axis.input * axis.stride : wanted[i];
      axis.pad_begin = leading_half(max(full + extra[i] - axis.output, 0), mode);
    }
    axis.pad_end = full - axis.pad_begin - axis.output;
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

ConvGeometry conv_transpose_geometry(const Attributes& attributes, const Shape& input,
                                     const Shape& weights) {
  const int64_t groups = attributes.integer("group", 1);
  return {input[0], groups, weights[0] / groups, weights[1],
          in_numbers(slide_transposed(attributes, Dims(input.begin() + 2, input.end()),
                                      Dims(weights.begin() + 2, weights.end())))};
}

}  // namespace graphkiln
