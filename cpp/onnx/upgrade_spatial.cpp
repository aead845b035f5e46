#include "onnx/upgrade_spatial.h"

#include <algorithm>

#include "ops/core/builder.h"

namespace graphkiln {

void rename_grid_sample_modes(Builder& b) {
  const std::string_view mode = b.attributes.text("mode", "bilinear");
  if (mode == "bilinear" || mode == "bicubic")
    b.node.attributes.set("mode", std::string(mode.substr(2)));
}

// OneHot's negative indices did not yet count from the end.
void ignore_negative_classes(Builder& b) {
  Value* indices = b.cast(b.in(0), DType::Int64);
  Value* negative = b.op("Less", {indices, b.scalar(0, indices)});
  Value* no_class = b.constant(Tensor::scalar(int64_t{INT64_MAX}));
  b.graph.set_input(b.node, 0, b.op("Where", {negative, no_class, indices}));
}

// The first Resize was Upsample, except that its nearest neighbours round up on axes that shrink.
void resize_asymmetrically(Builder& b) {
  Value* scales = b.in(1);
  require(scales != nullptr, "its scales are missing");
  const std::string mode(b.attributes.text("mode", "nearest"));
  const auto resized = [&](Value* x, Value* by, std::string rounding) {
    return b.op("Resize", {x, nullptr, by},
                {{"mode", mode},
                 {"coordinate_transformation_mode", std::string("asymmetric")},
                 {"nearest_mode", std::move(rounding)}});
  };
  const Tensor& known = scales->fact.constant;
  if (mode != "nearest" ||
      (known && std::ranges::all_of(known.to_doubles(), [](double s) { return s >= 1; }))) {
    return b.replace(resized(b.in(0), scales, "floor"));
  }
  Value* one = b.scalar(1, scales);
  Value* shrunk = resized(b.in(0), b.op("Min", {scales, one}), "ceil");
  b.replace(resized(shrunk, b.op("Max", {scales, one}), "floor"));
}

void align_regions_unshifted(Builder& b) {
  if (b.attributes.has("coordinate_transformation_mode")) return;
  b.node.attributes.set("coordinate_transformation_mode", std::string("output_half_pixel"));
}

}  // namespace graphkiln
