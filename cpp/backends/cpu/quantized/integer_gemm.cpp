#include "backends/cpu/quantized/integer_gemm.h"

#include "backends/cpu/conv/depthwise_pooling.h"
#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/microkernels/conversions.h"
#include "backends/cpu/weight_cache.h"
#include "base/tensor/convert.h"

namespace graphkiln::cpu {
namespace {

using enum IntegerGemm::Input;

DType type_of(IntegerGemm::Input input) {
  return input == kOffsets                    ? DType::Int32
         : input == kScales || input == kBias ? DType::Float32
                                              : DType::UInt8;
}

// An input with a number for each column; `fallback` if it is left out.
View per_column(Binder& binder, size_t input, int64_t columns, const Tensor& fallback = {}) {
  const Tensor& known = binder.has(input) ? binder.in(input).constant : fallback;
  if (known) return binder.constant(known.gathered({{columns}, {known.count() > 1 ? 1 : 0}}));
  if (!binder.has(input)) return {};
  const View view = binder.dense_input(input);
  return binder.dense(view.with({{columns}, {view.count() > 1 ? 1 : 0}}));
}

// Filters as floats.
Tensor less_zeros(const Tensor& filters, const Ints& zeros) {
  Tensor result = converted(filters, DType::Float32);
  const int64_t taps = filters.count() / filters.shape[0];
  for (int64_t i = 0; i < result.count(); ++i)
    result.as<float>()[i] -= static_cast<float>(zeros[i / taps % zeros.size()]);
  return result;
}

}  // namespace

bool has_exact_float_sums(const Tensor& filters, const Ints& zeros) {
  const Tensor centred = less_zeros(filters, zeros);
  const int64_t taps = filters.count() / filters.shape[0];
  double sum = 0;
  for (int64_t i = 0; i < centred.count(); ++i) {
    sum = (i % taps == 0 ? 0 : sum) + std::abs(centred.as<float>()[i]);
    if (sum * UINT8_MAX > 0x1p24) return false;
  }
  return true;
}

void IntegerGemm::parameters(Parameters p) {
  weights.parameters(p);
  p("group", groups);
  p("joins_taps", joins_taps);
  p("has_zeros", has_zeros);
  p("result", result);
  auto& [own, sum, own_factor, factor, offset] = requantization;
  for (const auto& [name, q] : {std::pair("own", &own), std::pair("sum", &sum)}) {
    p(cat(name, "_zero"), q->zero);
    p(cat(name, "_low"), q->low);
    p(cat(name, "_high"), q->high);
  }
  p("own_factor", own_factor);
  p("residual_factor", factor);
  p("residual_offset", offset);
}

Panels IntegerGemm::panels() const {
  const Shape& shape = weights.shape;
  const int64_t depth = count_of(shape) / columns();
  const int64_t piece = is_conv() ? shape[1] * (joins_taps ? shape.back() : 1) : depth;
  return panels_for(weights.operands, {.depth = depth,
                                       .columns = columns() / groups,
                                       .taps = depth / piece,
                                       .has_zeros = has_zeros});
}

void IntegerGemm::infer(Inference& rule) const {
  const Shape& shape = weights.shape;
  require(shape.size() >= 2 && shape.size() <= 5 && groups >= 1 && columns() % groups == 0 &&
              (is_conv() || groups == 1),
          "its weights have shape ", shape);
  weights.check({Operands::U8xI8});
  const auto is_byte = [](int32_t zero) { return zero >= 0 && zero <= UINT8_MAX; };
  require(result == DType::Float32 || !rule.attributes.has("program"), "its program has no reals");
  require(result == DType::UInt8
              ? is_byte(requantization.own.zero) && is_byte(requantization.sum.zero)
              : !rule.has(kResidual) && (result == DType::Float32 || result == DType::Int32),
          "its operands do not give a result of its type");
  rule.set_type(0, result);
  for (const Input input : {kX, kZero, kOffsets, kScales, kBias, kResidual}) {
    if (input > kZero && !rule.has(input)) continue;
    expect_type(rule, input, type_of(input));
    if (input == kX || input == kResidual || !rule.in(input).shape) continue;
    const Dim count = product(rule.shape(input));
    require(!differ(count, 1) || (input != kZero && !differ(count, columns())), "its input ",
            int{input}, " has shape ", rule.shape(input));
  }
  if (is_depthwise()) {
    expect_constant(rule, kPanels, DType::Float32, shape);
  } else {
    expect_packed(rule, kPanels, panels(), groups);
  }
  // The shape is that of the same operator on real numbers.
  const Fact x{.dtype = DType::Float32, .shape = rule.shape(kX)};
  std::vector<const Fact*> inputs(rule.input_count());
  inputs[kX] = &x;
  for (size_t i = kInputs; i < inputs.size(); ++i) inputs[i] = &rule.in(i);
  Inference real(rule.node, inputs);
  infer_anchor(real, is_conv() ? "Conv" : "MatMul", shape, kInputs);
  require(!joins_taps || (is_conv() && can_join_taps(rule.attributes)),
          "it joins taps that lie apart");
  rule.out().shape = real.out().shape;
}

void IntegerGemm::bind(Binder& binder) const {
  Epilogue::Result out{.a_zero = binder.input(kZero),
                       .offsets = per_column(binder, kOffsets, columns())};
  if (result != DType::Int32)
    out.scales = per_column(binder, kScales, columns(), Tensor::scalar(1.0F));
  out.bias = per_column(binder, kBias, columns());
  if (result == DType::UInt8) out.requantization = requantization;
  std::optional<ImageWindow> window;
  out.shape = binder.input(kX).shape;
  if (is_conv()) {
    window.emplace(binder.attributes(), out.shape, std::span(weights.shape).subspan(2));
    out.shape = window->output_shape(columns());
    out.order = channels_last(window->rank);
  } else {
    out.shape.back() = columns();
  }
  if (binder.has(kResidual)) {
    out.residual = binder.dense_input(kResidual, out.order);
    require(out.residual.shape == out.shape, "it cannot add shapes ", out.residual.shape, " and ",
            out.shape);
  }
  if (is_depthwise()) return emit_depthwise(binder, *window, std::move(out));

  out.spaced = true;
  Gemm gemm{.name = is_conv() ? "integer-conv" : "integer-matmul",
            .b = binder.input(kPanels),
            .panels = panels(),
            .groups = groups,
            .result = std::move(out)};
  // The kernel reads each piece of a row in whole steps.
  const int64_t slack =
      -(gemm.panels.depth / gemm.panels.taps) & (gemm.panels.kernel->depth_step - 1);
  if (window) {
    gemm.a = image_rows(binder, *window, groups, joins_taps, binder.in(kZero).constant,
                        binder.input(kZero), slack);
  } else {
    const Shape shape = binder.input(kX).shape;
    View x =
        slack == 0
            ? binder.dense_input(kX)
            : binder.temporary(DType::UInt8, {count_of(shape) + slack}).with(Layout::dense(shape));
    if (slack > 0) binder.copy(binder.input(kX), x);
    gemm.a = matrix_rows(x);
  }
  std::move(gemm).emit(binder);
}

IntegerGemmDraft::IntegerGemmDraft(Builder& b, Value* x, Value* zero, const Tensor& plain,
                                   const Ints& zeros)
    : attributes(b.attributes) {
  weights = {plain.shape, Operands::U8xI8};
  if (is_conv()) {
    groups = attributes.integer("group", 1);
    joins_taps =
        can_join_taps(attributes) && plain.shape[1] < kFewChannels && plain.shape.back() > 1;
  }
  inputs[kX] = x;
  inputs[kZero] = zero;
  if (is_depthwise()) {
    inputs[kPanels] = b.constant(less_zeros(plain, zeros));
    return;
  }
  const bool is_unsigned = plain.dtype == DType::UInt8;
  has_zeros = std::ranges::count(zeros, is_unsigned ? kSignBit : 0) < std::ssize(zeros);
  const Panels p = panels();
  const std::string form = cat(p.kernel->name, Ints{groups, p.taps}, zeros);
  inputs[kPanels] = b.constant(WeightCache::once({plain}, form, [&] {
    const Tensor by_column = plain.gathered(
        plain.layout().transposed(is_conv() ? channels_last(plain.rank()) : Ints{1, 0}));
    std::vector<float> each(columns());
    for (size_t c = 0; c < each.size(); ++c) each[c] = static_cast<float>(zeros[c % zeros.size()]);
    return packed(p, {.data = by_column.data, .is_unsigned = is_unsigned, .zeros = each.data()},
                  Layout::dense({groups, p.columns, p.depth}).transposed({0, 2, 1}), 1);
  }));
}

IntegerGemmDraft::IntegerGemmDraft(const Node& node)
    : IntegerGemm(read_node<IntegerGemm>(node.attributes)),
      inputs(node.inputs),
      attributes(node.attributes) {
  inputs.resize(kInputs);
}

Value* IntegerGemmDraft::build(Builder& b) const {
  Attributes all = as_anchor(attributes, kInputs);
  if (result != DType::Float32) all.erase("program");
  return build_node<IntegerGemm>(b, *this, inputs, std::move(all))[0];
}

}  // namespace graphkiln::cpu
