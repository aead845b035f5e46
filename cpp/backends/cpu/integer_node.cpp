#include "backends/cpu/integer_node.h"

#include <optional>

#include "backends/cpu/epilogue.h"
#include "backends/cpu/fusion.h"
#include "backends/cpu/image.h"
#include "backends/cpu/integer_product.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/packed_once.h"
#include "base/memory.h"

namespace graphkiln::cpu {
namespace {

using enum IntegerNode::Input;
using Reals = std::vector<float>;

Reals encoded(const Levels& levels) {
  return {static_cast<float>(levels.zero), levels.low, levels.high};
}

Levels levels_in(const Attributes& attributes, std::string_view name) {
  const auto& numbers = attributes.get<Reals>(name);
  return {static_cast<int32_t>(numbers[0]), numbers[1], numbers[2]};
}

void check_packing(Inference& rule, const Shape& weights, int64_t columns) {
  const bool is_conv = weights.size() > 2;
  int64_t groups = is_conv ? rule.attributes.integer("group", 1) : 1;
  const bool joins = is_conv && rule.attributes.flag("joins");
  const Ints dilations = rule.attributes.ints("dilations");
  require(!joins || (groups == 1 && (dilations.empty() || dilations.back() == 1)),
          "it joins taps that lie apart");
  if (is_depthwise(weights, groups)) groups = 1;
  const int64_t piece = is_conv ? weights[1] * (joins ? weights.back() : 1) : weights[0];
  const int64_t lanes = routines<IntegerRoutines>().lanes;
  const int64_t panels = ceil_div(columns / groups, routines<IntegerRoutines>().panel_columns);
  const int64_t taps = count_of(weights) / columns / piece;
  const int64_t words = ceil_div(piece, kWordBytes);
  expect_constant(rule, kPanels, DType::Int8,
                  {groups, taps, words, round_up(columns / groups, lanes), kWordBytes});
  expect_constant(rule, kReaches, DType::UInt8, {groups, panels, taps, words});
  expect_constant(rule, kTable, DType::Int32, {IntegerWeights::kRows, columns + lanes});
}

void check_operands(Inference& rule, DType result, int64_t columns) {
  const auto holds_three = [&](std::string_view name) {
    return rule.attributes.get<Reals>(name).size() == 3;
  };
  const auto holds_levels = [&](std::string_view name) {
    const auto& numbers = rule.attributes.get<Reals>(name);
    return holds_three(name) && numbers[0] >= 0 && numbers[0] <= UINT8_MAX;
  };
  const bool adds = rule.has(kResidual);
  require(result == DType::Float32 || !rule.attributes.has("formula"), "its formula has no reals");
  require(result == DType::UInt8
              ? rule.has(kBias) && holds_levels("levels") &&
                    (!adds || (holds_three("residual_factors") && holds_levels("residual_levels")))
              : !adds && (result == DType::Float32 || result == DType::Int32),
          "its operands do not give ", result);
  for (const auto input : {kX, kZero, kScales, kBias, kResidual}) {
    if (input > kZero && !rule.has(input)) continue;
    expect_type(rule, input, input == kScales || input == kBias ? DType::Float32 : DType::UInt8);
    if (input == kX || input == kResidual || !rule.in(input).shape) continue;
    const Dim count = product(rule.shape(input));
    require(!differ(count, 1) || (input != kZero && !differ(count, columns)), "its input ",
            int{input}, " has shape ", rule.shape(input));
  }
}

void infer(Inference& rule) {
  const auto& weights = rule.attributes.get<Ints>("packed_from");
  require(weights.size() >= 2 && weights.size() <= 5, "its weights have shape ", weights);
  const IntegerNode node(rule.node);
  rule.set_type(0, dtype_from_onnx(rule.attributes.get<int64_t>("to")));
  check_operands(rule, rule.out().dtype, node.columns());
  // The shape is that of the same operator on real numbers.
  const Fact x{.dtype = DType::Float32, .shape = rule.shape(kX)};
  std::vector<const Fact*> inputs(rule.input_count());
  inputs[kX] = &x;
  for (size_t i = kInputs; i < inputs.size(); ++i) inputs[i] = &rule.in(i);
  Inference real(rule.node, inputs);
  infer_head(real, node.is_conv() ? "Conv" : "MatMul", kInputs);
  check_packing(rule, weights, node.columns());
  rule.out().shape = real.out().shape;
}

// The left operand as rows in pieces, and the result as a matrix.
struct Rows {
  View x, padding;
  std::optional<ImageWindow> window;
  int64_t piece;
  Shape shape;
  Ints order;
};

Rows matrix_rows(Binder& binder, const Shape& weights) {
  Rows rows{.piece = weights[0], .shape = binder.input(kX).shape};
  if (rows.piece % kWordBytes == 0) {
    rows.x = binder.dense_input(kX);
  } else {
    rows.x = binder.temporary(DType::UInt8, {count_of(rows.shape) + kWordBytes})
                 .with(Layout::dense(rows.shape));
    binder.copy(binder.input(kX), rows.x);
  }
  rows.shape.back() = weights[1];
  return rows;
}

Rows image_rows(Binder& binder, const Shape& weights, bool depthwise) {
  ImageWindow window(binder.attributes(), binder.input(kX).shape, std::span(weights).subspan(2));
  WindowAxis& width = window.axes[2];
  const bool joins = binder.attributes().flag("joins");
  Rows rows{.piece = weights[1] * (joins ? width.kernel : 1),
            .shape = window.output_shape(weights[0]),
            .order = channels_last(window.rank)};
  const View zero = binder.input(kZero);
  const bool overreads = !depthwise && rows.piece % kWordBytes != 0;
  rows.x = joins || overreads ? pad_width(binder, width, zero, kWordBytes)
                              : binder.dense_input(kX, rows.order);
  if (joins) width.kernel = 1;
  const Layout repeated{{depthwise ? window.channels : rows.piece + kWordBytes}, {0}};
  const Tensor& known = binder.in(kZero).constant;
  rows.padding =
      known ? binder.constant(known.gathered(repeated)) : binder.dense(zero.with(repeated));
  rows.window = window;
  return rows;
}

// An input with a number for each column; `fallback` if it is left out.
View per_column(Binder& binder, size_t input, int64_t columns, const Tensor& fallback = {}) {
  const Tensor& known = binder.has(input) ? binder.in(input).constant : fallback;
  if (known) return binder.constant(known.gathered({{columns}, {known.count() > 1 ? 1 : 0}}));
  if (!binder.has(input)) return {};
  const View view = binder.dense_input(input);
  return binder.dense(view.with({{columns}, {view.count() > 1 ? 1 : 0}}));
}

// The operands of the launch. Its result follows them, unless there is an epilogue.
enum Operand : uint8_t { kRows, kPadding, kRowZero, kFactors, kWeights, kShifts, kOther, kResult };

template <class Store>
auto runner(const IntegerProduct& product, const Rows& rows, int64_t group_channels, Store store) {
  return [=, window = rows.window, piece = rows.piece](const Frame& frame) {
    const auto* x = frame.at<const uint8_t>(kRows);
    const auto locate = [&](int64_t group, int64_t first, int64_t count, const uint8_t** table) {
      if (window) {
        return locate_taps(*window, x + group * group_channels, frame.at<const uint8_t>(kPadding),
                           first, count, table);
      }
      for (int64_t r = 0; r < count; ++r) table[r] = x + (first + r) * piece;
    };
    product.run(
        *frame.at<uint8_t>(kRowZero),
        [&](int thread) { return frame.scratch<const uint8_t*>(thread); }, locate,
        [&](const Sums& sums, int64_t row, int64_t column) { store(frame, sums, row, column); });
  };
}

bool bind(Binder& binder) {
  const Attributes& attributes = binder.attributes();
  const IntegerNode node(binder.node());
  const auto& weights = attributes.get<Ints>("packed_from");
  const int64_t columns = node.columns();
  const Rows rows = node.is_conv() ? image_rows(binder, weights, node.is_depthwise())
                                   : matrix_rows(binder, weights);
  const IntegerProduct product(
      {binder.in(kPanels).constant, binder.in(kTable).constant, binder.in(kReaches).constant,
       attributes.flag("centred"), node.is_depthwise()},
      count_of(rows.shape) / columns, columns, rows.piece);
  Launch launch{
      .kernel = node.is_conv() ? "integer-conv" : "integer-matmul",
      .reads = {rows.x, rows.padding, binder.input(kZero),
                per_column(binder, kScales, columns, Tensor::scalar(1.0F)), binder.input(kPanels)},
      .workspace = product.workspace(),
      .flops = product.operations()};
  const View bias = per_column(binder, kBias, columns);
  const IntegerRoutines& routine = routines<IntegerRoutines>();
  const auto stores = [&](auto store) { launch.run = runner(product, rows, weights[1], store); };

  if (binder.out().dtype == DType::Float32) {
    const Epilogue epilogue(binder, launch, rows.shape, rows.order, columns, bias);
    stores([=](const Frame& frame, const Sums& sums, int64_t row, int64_t column) {
      routine.store_reals(sums, frame.at(kFactors) + column, epilogue.finish(frame, row, column),
                          epilogue.result(frame) + row * columns + column, columns);
      epilogue.complete(frame, row, column, sums.rows, sums.columns);
    });
    epilogue.emit(binder, std::move(launch));
    return true;
  }
  launch.reads.push_back(bias);
  launch.reads.emplace_back();
  launch.writes = {binder.output(0, rows.order)};
  if (binder.out().dtype == DType::Int32) {
    stores([=](const Frame& frame, const Sums& sums, int64_t row, int64_t column) {
      routine.store_sums(sums, frame.at<int32_t>(kResult) + row * columns + column, columns);
    });
  } else {
    Residual terms;
    if (binder.has(kResidual)) {
      const View other = binder.input(kResidual);
      require(other.shape == rows.shape, "it cannot add shapes ", other.shape, " and ", rows.shape);
      launch.reads[kOther] = binder.dense_input(kResidual, rows.order);
      launch.overwritable = {kOther};
      const auto& factors = attributes.get<Reals>("residual_factors");
      terms = {nullptr, factors.at(0), factors.at(1), factors.at(2),
               levels_in(attributes, "residual_levels")};
    }
    stores([=, levels = levels_in(attributes, "levels")](const Frame& frame, const Sums& sums,
                                                         int64_t row, int64_t column) {
      const int64_t at = row * columns + column;
      Residual residual = terms;
      if (const auto* other = frame.at<uint8_t>(kOther)) residual.other = other + at;
      routine.store_levels(sums, frame.at(kFactors) + column, frame.at(kShifts) + column, levels,
                           residual, frame.at<uint8_t>(kResult) + at, columns);
    });
  }
  binder.emit(std::move(launch));
  return true;
}

const Operators operators{{.name = IntegerNode::kType, .inputs = {3, kMany}, .infer = infer}};
const Restorable restorable{IntegerNode::kType};
const Kernels kernels{{IntegerNode::kType, bind}};

}  // namespace

IntegerNode::IntegerNode(Builder& b, Value* x, Value* zero, const Tensor& weights,
                         const Ints& weight_zeros, const Attributes* conv)
    : inputs(kInputs),
      attributes{{"packed_from", weights.shape},
                 {"head_inputs", int64_t{kInputs}},
                 {"to", static_cast<int64_t>(DType::Int32)}} {
  Ints order{1, 0};
  int64_t groups = 1;
  int64_t piece = weights.shape[0];
  if (conv != nullptr) {
    for (const char* name : {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}) {
      if (const Attribute* value = conv->find(name)) attributes.set(name, *value);
    }
    order = channels_last(weights.rank());
    groups = conv->integer("group", 1);
    // Taps that are neighbours in memory make one piece.
    const Ints dilations = conv->ints("dilations");
    const bool joins = groups == 1 && weights.shape[1] < kFewChannels && weights.shape.back() > 1 &&
                       (dilations.empty() || dilations.back() == 1);
    attributes.set("joins", int64_t{joins ? 1 : 0});
    piece = weights.shape[1] * (joins ? weights.shape.back() : 1);
    if (is_depthwise()) groups = 1;
  }
  const Shape pieces{groups, columns() / groups, weights.count() / columns() / piece, piece};
  const std::string form = cat(is_depthwise() ? "channels" : "integers", pieces, weight_zeros);
  const auto packed = PackingScope::once(weights, form, [&] {
    return pack_integer_weights(
        weights.gathered(weights.layout().transposed(order)).reshaped(pieces), weight_zeros,
        is_depthwise());
  });
  release_pages(weights.owner, weights.data, weights.bytes());
  attributes.set("centred", int64_t{packed.centred ? 1 : 0});
  inputs[kX] = x;
  inputs[kPanels] = b.constant(packed.panels);
  inputs[kZero] = zero;
  inputs[kTable] = b.constant(packed.table);
  inputs[kReaches] = b.constant(packed.reaches);
}

bool IntegerNode::is_depthwise() const {
  return is_conv() &&
         cpu::is_depthwise(attributes.get<Ints>("packed_from"), attributes.integer("group", 1));
}

void IntegerNode::add_to_sums(Builder& b, const Ints& offsets) {
  const Tensor table = inputs[kTable]->constant().clone();
  int32_t* sums = table.as<int32_t>() + IntegerWeights::kOffsets * table.shape[1];
  for (int64_t c = 0; c < columns(); ++c)
    sums[c] = static_cast<int32_t>(sums[c] + offsets[c % offsets.size()]);
  inputs[kTable] = b.constant(table);
}

void IntegerNode::yield_reals() {
  attributes.set("to", static_cast<int64_t>(DType::Float32));
  set_formula(attributes, {});
}

void IntegerNode::yield_levels(const Levels& levels) {
  attributes.set("to", static_cast<int64_t>(DType::UInt8));
  attributes.erase("formula");
  attributes.set("levels", encoded(levels));
}

void IntegerNode::add_to_levels(Value* other, const Residual& residual) {
  inputs[kResidual] = other;
  attributes.set("residual_factors", Reals{residual.own_factor, residual.factor, residual.offset});
  attributes.set("residual_levels", encoded(residual.levels));
}

}  // namespace graphkiln::cpu
