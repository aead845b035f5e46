// A task takes a strip of one head's state through all the tokens, so it stays in the first cache.

#include "ops/nn/linear_attention.h"

#include <algorithm>

#include "backends/cpu/microkernels/linear_attention.h"
#include "backends/cpu/registry.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"

namespace graphkiln::cpu {
namespace {

using enum LinearAttention::Input;
constexpr size_t kOutput = 6, kPresent = 7;

void run_strip(const LinearAttention& a, bool has_past, const Frame& frame, int64_t matrix,
               int64_t column, float* workspace) {
  const auto& [width, update, read] = routines<LinearAttentionRoutines>();
  const StateStrip strip{workspace, a.key_size, std::min(width, a.value_size - column),
                         workspace + a.key_size * width};
  const int64_t head = matrix % a.heads;
  const int64_t place = matrix * a.key_size * a.value_size + column;
  if (!has_past || strip.columns < width) std::fill_n(strip.state, strip.rows * width, 0.0F);
  for (int64_t row = 0; has_past && row < strip.rows; ++row)
    std::copy_n(frame.at(kPast) + place + row * a.value_size, strip.columns,
                strip.state + row * width);

  cancellable_for(a.length, [&](int64_t t) {
    const int64_t token = matrix / a.heads * a.length + t;
    update(strip, frame.at(kKey) + a.key_at(token, head),
           frame.at(kValue) + a.value_at(token, head) + column,
           a.decays > 0 ? frame.at(kDecay) + a.decay_at(token, head) : nullptr, a.decays_per_head(),
           a.betas > 0 ? frame.at(kBeta) + a.beta_at(token, head) : nullptr);
    for (int64_t h = head * a.outputs_per_head(); h < (head + 1) * a.outputs_per_head(); ++h) {
      check_cancelled_before(strip.rows);
      read(strip, frame.at(kQuery) + a.query_at(token, h), a.scale,
           frame.at(kOutput) + a.output_at(token, h) + column);
    }
  });
  for (int64_t row = 0; row < strip.rows; ++row) {
    std::copy_n(strip.state + row * width, strip.columns,
                frame.at(kPresent) + place + row * a.value_size);
  }
}

bool bind(Binder& binder) {
  if (binder.node().outputs.size() > 2 || binder.out(0).dtype != DType::Float32 ||
      binder.out(1).dtype != DType::Float32) {
    return false;
  }
  Launch launch{.kernel = "linear-attention"};
  std::array<Shape, 6> shapes;
  for (size_t i = 0; i < shapes.size(); ++i)
    shapes[i] = launch.reads.emplace_back(binder.has(i) ? binder.dense_input(i) : View{}).shape;
  launch.writes = {binder.output(0), binder.output(1)};
  const LinearAttention a(binder.node(), shapes);
  const int64_t width = routines<LinearAttentionRoutines>().width;
  const int64_t strips = ceil_div(a.value_size, width);
  const int64_t size = launch.writes[1].count();
  launch.workspace = a.key_size * (width + 1) * sizeof(float);
  launch.flops = work_of({a.length, size, 5 + 2 * a.outputs_per_head()});
  launch.run = [=, has_past = binder.has(kPast),
                work = size + launch.flops / 32](const Frame& frame) {
    parallel_for(a.batch * a.heads * strips, work, [&](int64_t task, int thread) {
      run_strip(a, has_past, frame, task / strips, task % strips * width, frame.scratch(thread));
    });
  };
  binder.emit(std::move(launch));
  return true;
}

const Registration registered({
    .kernels = {{"LinearAttention", bind}, {"com.microsoft.LinearAttention", bind}},
});

}  // namespace
}  // namespace graphkiln::cpu
