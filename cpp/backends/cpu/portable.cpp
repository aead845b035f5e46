// Portable kernels that only need help: this processor's vector routines, or a better layout.

#include "backends/cpu/microkernels/isa.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"
#include "ops/core/call.h"
#include "ops/support/vector_routines.h"

namespace graphkiln::cpu {
namespace {

// Calls `kernel` on dense operands. The first input and the outputs have their axes in `order`.
void emit_call(Binder& binder, std::string_view name, void (*kernel)(Call&),
               const Ints& order = {}) {
  const auto tensor_of = [&](const View& view, bool ordered) -> Tensor {
    return {view.dtype, ordered && !order.empty() ? view.transposed(order).shape : view.shape};
  };
  Launch launch{.kernel = name};
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < binder.node().inputs.size(); ++i) {
    launch.reads.push_back(binder.has(i) ? binder.dense_input(i, i == 0 ? order : Ints{}) : View{});
    inputs.push_back(tensor_of(launch.reads[i], i == 0));
  }
  for (size_t i = 0; i < binder.node().outputs.size(); ++i) {
    launch.writes.push_back(binder.output(i, order));
    outputs.push_back(tensor_of(launch.writes[i], true));
  }
  launch.run = [=, &node = binder.node()](const Frame& frame) {
    std::vector<Tensor> reads = inputs;
    std::vector<Tensor> writes = outputs;
    void* const* address = frame.operands;
    for (Tensor& tensor : reads) tensor.data = *address++;
    for (Tensor& tensor : writes) tensor.data = *address++;
    Call call(node, std::move(reads), std::move(writes), nullptr, order);
    kernel(call);
  };
  binder.emit(std::move(launch));
}

template <void (*Kernel)(Call&, const VectorRoutines&), DType... Types>
bool bind_vectorized(Binder& binder) {
  if (((binder.in(0).dtype != Types) && ...)) return false;
  emit_call(binder, "vectorized", [](Call& call) { Kernel(call, routines<VectorRoutines>()); });
  return true;
}

template <VectorRoutines::Map VectorRoutines::* Function>
bool bind_map(Binder& binder) {
  if (binder.in(0).dtype != DType::Float64) return false;
  Launch launch = binder.elementwise("vectorized");
  launch.overwritable = {0};
  launch.run = [count = launch.reads[0].count()](const Frame& frame) {
    parallel_ranges(count, 4, [&](int64_t begin, int64_t end) {
      (routines<VectorRoutines>().*Function)(frame.at<double>(0) + begin,
                                             frame.at<double>(1) + begin, end - begin);
    });
  };
  binder.emit(std::move(launch));
  return true;
}

// Resizes an image in the layout that it has, unless that leaves only short rows to work on.
bool bind_resize(Binder& binder) {
  const View x = binder.input(0);
  const Ints order = x.order();
  if (std::ranges::is_sorted(order) || x.shape[order.back()] < 8) return false;
  emit_call(binder, "resize", binder.node().op->kernel, order);
  return true;
}

constexpr auto bind_predictor =
    bind_vectorized<predict_linear, DType::Float32, DType::Float64, DType::Int64>;

const Registration registered({.kernels = {
                                   {"MatMul", bind_vectorized<matmul, DType::Float64>},
                                   {"Conv", bind_vectorized<conv, DType::Float64>},
                                   {"DeformConv",
                                    bind_vectorized<deform_conv, DType::Float32, DType::Float64>},
                                   {"CumSum", bind_vectorized<cum_sum, DType::Float32>},
                                   {"CumProd", bind_vectorized<cum_prod, DType::Float32>},
                                   {"ai.onnx.ml.LinearClassifier", bind_predictor},
                                   {"ai.onnx.ml.LinearRegressor", bind_predictor},
                                   {"ai.onnx.ml.SVMClassifier", bind_predictor},
                                   {"ai.onnx.ml.SVMRegressor", bind_predictor},
                                   {"Exp", bind_map<&VectorRoutines::exp>},
                                   {"Tanh", bind_map<&VectorRoutines::tanh>},
                                   {"Sqrt", bind_map<&VectorRoutines::sqrt>},
                                   {"Resize", bind_resize},
                               }});

}  // namespace
}  // namespace graphkiln::cpu
