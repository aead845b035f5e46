#include "runtime/bind/traffic.h"

#include <algorithm>

#include "ops/core/op.h"

namespace graphkiln {
namespace {

// An element that strides repeat counts once, as far as the sizes can tell.
int64_t distinct_elements(const View& view) {
  if (!view || view.count() == 0) return 0;
  int64_t count = 1;
  int64_t span = 1;
  for (size_t axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] != 0) count *= view.shape[axis];
    span += (view.shape[axis] - 1) * std::abs(view.strides[axis]);
  }
  return std::min(count, span);
}

bool is_lookup(std::string_view type) {
  return type.starts_with("Gather") || type == "com.microsoft.GatherBlockQuantized" ||
         type == "ai.onnx.ml.ArrayFeatureExtractor";
}

}  // namespace

int64_t traffic_of(const Node& node, const Launch& launch) {
  // If, Loop and Scan only hand their operands to the steps of their bodies.
  if (launch.kernel == "portable" && node.op->enter != nullptr) return 0;
  // A lookup reads no more elements than it writes, however large its table is.
  const int64_t most =
      is_lookup(node.type) && !launch.writes.empty() ? launch.writes[0].count() : INT64_MAX;
  uint64_t bytes = 0;  // it may wrap around, for sizes that no memory will be found for
  const auto add = [&](const View& view, int64_t elements) {
    bytes += static_cast<uint64_t>(elements) * size_of(view.dtype);
  };
  for (const View& read : launch.reads) add(read, std::min(distinct_elements(read), most));
  for (const View& write : launch.writes) add(write, distinct_elements(write));
  return static_cast<int64_t>(bytes);
}

}  // namespace graphkiln
