#include "backends/cpu/gemm/epilogue.h"

#include <algorithm>

#include "backends/cpu/elementwise/fusion.h"

namespace graphkiln::cpu {

Epilogue::Epilogue(Binder& binder, Launch& launch, const Result& result)
    : columns_(result.columns),
      stride_(result.columns),
      element_bytes_(static_cast<int64_t>(size_of(binder.out().dtype))),
      requantization_(result.requantization) {
  const Shape& shape = result.shape;
  const Ints& order = result.order;
  const auto read = [&](const View& view) {
    if (!view) return -1;
    launch.reads.push_back(view);
    return static_cast<int>(launch.reads.size()) - 1;
  };
  a_zero_.index = read(result.a_zero);
  offsets_.index = read(result.offsets);
  scales_.index = read(result.scales);
  bias_.index = read(result.bias);
  residual_ = {read(result.residual), columns_};
  if (result.residual) launch.overwritable.push_back(residual_.index);
  const Instructions program = program_of(binder.attributes());
  const Shape matrix{count_of(shape) / columns_, columns_};
  deferred_ = shape != binder.output_shape();

  std::vector<Operand> inputs(binder.node().inputs.size());
  for (auto i = static_cast<size_t>(binder.attributes().get<int64_t>("anchor_inputs"));
       !deferred_ && i < inputs.size(); ++i) {
    const View view = binder.input(i);
    Layout layout = view.broadcast(shape);
    const int index = read(view.with(layout));
    layout = layout.transposed(order);
    deferred_ = !layout.reshape(matrix) ||
                (layout.strides[1] != 0 && layout.strides[1] != 1 && columns_ > 1);
    if (!deferred_)
      inputs[i] = {index, matrix[0] > 1 ? layout.strides[0] : 0,
                   layout.strides[1] == 0 && columns_ > 1};
  }
  result_ = static_cast<int>(launch.reads.size());
  launch.writes.push_back(deferred_       ? binder.temporary(DType::Float32, shape, order)
                          : result.spaced ? binder.spaced_output(0, order)
                                          : binder.output(0, order));
  if (deferred_) return;
  if (Layout rows = launch.writes.back().transposed(order);
      !rows.is_dense() && rows.reshape(matrix))
    stride_ = rows.strides[0];

  rest_ = Evaluator(program, take_post_ops(binder, program, inputs));
  for (const int64_t source : rest_.operands()) {
    operands_.push_back(source == Instruction::kAnchor ? Operand{result_, stride_}
                                                       : inputs[source]);
  }
  if (addend_.index >= 0 && std::ranges::count(operands_, addend_.index, &Operand::index) == 0) {
    launch.overwritable.push_back(addend_.index);
  }
}

// Returns how many leading instructions fit a `PostOps`.
size_t Epilogue::take_post_ops(Binder& binder, const Instructions& program,
                               const std::vector<Operand>& inputs) {
  int64_t sum = Instruction::kAnchor;
  for (size_t i = 0; i < program.size(); sum = Instruction::result_of(i++)) {
    const auto& [op, sources] = program[i];
    if (count_uses(program, sum) != 1 || (sources[0] != sum && sources[1] != sum)) return i;
    const auto is_number = [&](int64_t source) {
      return source >= 0 && binder.in(source).constant && binder.in(source).constant.count() == 1;
    };
    if (op == "Clip" && is_number(sources[1]) && is_number(sources[2])) {
      low_ = *binder.in(sources[1]).constant.as<float>();
      high_ = *binder.in(sources[2]).constant.as<float>();
      return i + 1;
    }
    const int64_t other = sources[0] == sum ? sources[1] : sources[0];
    if (op != "Add" || other < 0 || inputs[other].repeats || addend_.index >= 0) return i;
    (bias_.index < 0 && inputs[other].row_stride == 0 ? bias_ : addend_) = inputs[other];
  }
  return program.size();
}

void Epilogue::emit(Binder& binder, Launch launch) const {
  const View anchor = launch.writes[0];
  binder.emit(std::move(launch));
  if (deferred_) emit_program(binder, anchor);
}

PostOps Epilogue::post_ops(const Frame& frame, int64_t row, int64_t column) const {
  const auto start = [&]<class T>(const Operand& operand, T) -> const T* {
    return operand.index < 0 ? nullptr
                             : frame.at<T>(operand.index) + row * operand.row_stride + column;
  };
  return {.a_zero = a_zero_.index < 0 ? 0 : *frame.at<uint8_t>(a_zero_.index),
          .offsets = start(offsets_, int32_t{}),
          .scales = start(scales_, float{}),
          .bias = start(bias_, float{}),
          .addend = start(addend_, float{}),
          .addend_stride = residual_.index < 0 ? addend_.row_stride : columns_,
          .low = low_,
          .high = high_,
          .requantization = requantization_ ? &*requantization_ : nullptr,
          .residual = start(residual_, uint8_t{})};
}

void Epilogue::evaluate(const Frame& frame, int64_t row, int64_t column, int64_t rows,
                        int64_t columns) const {
  std::array<Strip, kMostOperands + 1> strips;
  for (size_t i = 0; i < operands_.size(); ++i) {
    const auto& [index, row_stride, repeats] = operands_[i];
    strips[i] = {frame.at(index) + row * row_stride + (repeats ? 0 : column), row_stride, repeats};
  }
  rest_.run(strips.data(), static_cast<float*>(result(frame, row, column)), stride_, rows, columns);
}

}  // namespace graphkiln::cpu
