#include <algorithm>
#include <stdexcept>

#include "demo.h"

namespace {

using Median = demo::sliding_median;
using Accumulate = demo::accumulate_;

void median_shape(Median::Specs& specs) {
  if (specs.x.shape.size() != 2) throw std::invalid_argument("x must be a matrix");
  if (specs.window < 1) throw std::invalid_argument("the window must be positive");
  if (specs.shift && !specs.shift->shape.empty())
    throw std::invalid_argument("shift must be a scalar");
  specs.y = {specs.x.dtype, {specs.x.shape[0], specs.x.shape[1] - specs.window + 1}};
}

// Each row of the result starts a cache line, and one window is sorted at a time.
void median_memory(const Median::Specs& specs, Median::Memory& memory) {
  const int64_t stride = (specs.y.shape[1].value() + 15) / 16 * 16;
  memory.y = {.strides = {stride, 1}, .size = specs.y.shape[0].value() * stride, .alignment = 64};
  memory.workspace = specs.window * static_cast<int64_t>(sizeof(float));
}

void median(const Median::Call& call) {
  auto* const window = reinterpret_cast<float*>(call.workspace.data());
  const float shift = call.shift ? *call.shift->data<float>() : 0;
  for (int64_t row = 0; row < call.y.shape[0]; ++row) {
    const float* x = call.x.data<float>() + row * call.x.strides[0];
    float* y = call.y.data<float>() + row * call.y.strides[0];
    for (int64_t column = 0; column < call.y.shape[1]; ++column) {
      std::copy_n(x + column, call.window, window);
      std::nth_element(window, window + call.window / 2, window + call.window);
      y[column] = window[call.window / 2] + shift;
    }
  }
}

const graphkiln::Definition<Median> sliding_median{
    median_shape,
    {{.name = "median",
      .applies = [](const auto& specs) { return specs.x.dtype == graphkiln::DType::Float32; },
      .memory = median_memory,
      .run = median}}};

void accumulate_shape(Accumulate::Specs& specs) {
  if (specs.total.shape != specs.x.shape) throw std::invalid_argument("the shapes must be equal");
}

void add_multiple(const Accumulate::Call& call) {
  float* total = call.total.data<float>();
  const float* x = call.x.data<float>();
  const auto weight = static_cast<float>(call.weight);
  for (int64_t i = 0, count = call.x.count(); i < count; ++i) total[i] += weight * x[i];
}

const graphkiln::Definition<Accumulate> accumulate{accumulate_shape, {{.run = add_multiple}}};

}  // namespace
