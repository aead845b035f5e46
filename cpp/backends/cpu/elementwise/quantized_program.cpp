#include "backends/cpu/elementwise/quantized_program.h"

#include <algorithm>

#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/microkernels/conversions.h"
#include "backends/cpu/quantized/affine.h"
#include "ops/support/broadcast.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kTaskElements = 8192, kPiece = 1024;

// Between a dense rectangle of floats and one of bytes, whose rows are `stride` apart.
void for_rows(int64_t rows, int64_t columns, int64_t stride, auto convert) {
  if (stride == columns) return convert(0, 0, rows * columns);
  for (int64_t row = 0; row < rows; ++row) convert(row * columns, row * stride, columns);
}

struct BoundProgram {
  Evaluator evaluator;
  // For each operand, and then the result. Operands that are floats have no scale.
  std::vector<Layout> layouts;
  std::vector<std::optional<ByteScale>> scales;

  // A part of a tile with at most `kPiece` elements.
  void run_piece(const Frame& frame, const Tile& tile, int64_t top, int64_t left, int64_t rows,
                 int64_t columns) const {
    const auto bytes = routines<ConversionRoutines>().bytes;
    const size_t out = layouts.size() - 1;
    const auto row_stride = [&](size_t i) { return layouts[i].strides.rbegin()[1]; };
    const auto start = [&](size_t i) {
      return tile.offset_in(layouts[i]) + top * row_stride(i) + left * layouts[i].strides.back();
    };
    alignas(64) std::array<std::array<float, kPiece>, kMostOperands + 1> reals;
    std::array<Strip, kMostOperands> strips;
    for (size_t i = 0; i < out; ++i) {
      const bool repeats = layouts[i].strides.back() == 0;
      if (!scales[i]) {
        strips[i] = {frame.at(i) + start(i), row_stride(i), repeats};
        continue;
      }
      const int64_t width = repeats ? 1 : columns;
      for_rows(rows, width, row_stride(i), [&](int64_t real, int64_t byte, int64_t count) {
        bytes.widen(frame.at<uint8_t>(i) + start(i) + byte, &reals[i][real], 0, count, *scales[i]);
      });
      strips[i] = {reals[i].data(), width, repeats};
    }
    float* const result = reals[out].data();
    evaluator.run(strips.data(), result, columns, rows, columns);
    for_rows(rows, columns, row_stride(out), [&](int64_t real, int64_t byte, int64_t count) {
      bytes.narrow(result + real, frame.at<uint8_t>(out) + start(out) + byte, 0, count,
                   *scales[out]);
    });
  }

  void operator()(const Frame& frame) const {
    for_each_tile(layouts.back().shape, kTaskElements, 1, [&](const Tile& tile) {
      const int64_t width = std::min(tile.columns, kPiece);
      const int64_t height = kPiece / width;
      for (int64_t top = 0; top < tile.rows; top += height) {
        for (int64_t left = 0; left < tile.columns; left += width) {
          run_piece(frame, tile, top, left, std::min(height, tile.rows - top),
                    std::min(width, tile.columns - left));
        }
      }
    });
  }
};

// A program whose result is unsigned bytes, and whose operands are floats or bytes.
struct QuantizedProgram {
  static constexpr std::string_view kType = "graphkiln.QuantizedElementwise";

  // For each input, and then the result.
  std::vector<float> scales;
  Ints zeros;

  void parameters(Parameters p) {
    p("scales", scales);
    p("zeros", zeros);
  }

  void add(Affine affine) {
    scales.push_back(affine.scale);
    zeros.push_back(affine.zero);
  }

  void infer(Inference& rule) const {
    const size_t count = rule.input_count();
    require(scales.size() == count + 1 && zeros.size() == count + 1 &&
                std::ranges::all_of(zeros, [](int64_t z) { return z >= -kSignBit && z <= 255; }),
            "its scales or zero points are malformed");
    const Fact real{.dtype = DType::Float32};
    std::vector<const Fact*> inputs(count, &real);
    Inference widened(rule.node, inputs);
    check_program(widened, 0);
    for (size_t i = 0; i < count; ++i) {
      if (rule.dtype(i) != DType::UInt8 && rule.dtype(i) != DType::Int8) expect_float(rule, i);
    }
    rule.set_type(0, DType::UInt8);
    Dims shape;
    for (size_t i = 0; i < count; ++i) shape = broadcast(shape, rule.shape(i));
    rule.set_shape(std::move(shape));
  }

  void bind(Binder& binder) const {
    BoundProgram program{Evaluator(program_of(binder.attributes()))};
    Launch launch = binder.elementwise("quantized-elementwise", program.evaluator.operands(), true);
    const View& result = launch.writes[0];
    const auto add_view = [&](const View& view, size_t i) {
      const int flip = view.dtype == DType::Int8 ? kSignBit : 0;
      program.layouts.push_back(view.broadcast(result.shape).transposed(result.order()));
      program.scales.emplace_back();
      if (view.dtype != DType::Float32)
        program.scales.back() = {scales[i], static_cast<int>(zeros[i]) + flip, flip};
    };
    for (size_t i = 0; i < launch.reads.size(); ++i)
      add_view(launch.reads[i], program.evaluator.operands()[i]);
    add_view(result, scales.size() - 1);
    coalesce(program.layouts, 2);
    launch.run = std::move(program);
    binder.emit(std::move(launch));
  }
};

// The scale of the DequantizeLinear behind an operand. One that is broadcast stays apart, or it
// would be computed over and over.
std::optional<Affine> dequantization_of(const Value* operand, const Value* result) {
  const Node* node = operand->producer;
  if (node == nullptr || node->type != "DequantizeLinear" || node->attributes.has(kReserved))
    return std::nullopt;
  const auto &part = operand->fact.shape, &whole = result->fact.shape;
  const auto wide_axes = [](const Dims& shape) {
    return std::ranges::count_if(shape, [](const Dim& dim) { return dim != 1; });
  };
  return part && whole && wide_axes(*part) < wide_axes(*whole) ? std::nullopt : affine_of(*node);
}

Value* quantize_program(Builder& b, const Match& m) {
  Value* real = m["x"];
  const auto result = affine_of(b.node);
  if (!result || b.node.output()->fact.dtype != DType::UInt8 || real->producer == nullptr)
    return nullptr;
  Values inputs;
  Instructions program;
  if (real->producer->type == "graphkiln.Elementwise" && real->uses() == 1) {
    inputs = real->producer->inputs;
    program = program_of(real->producer->attributes);
  } else if (dequantization_of(real, real)) {
    // Only the scale changes.
    inputs = {real, b.scalar(1, real)};
    program = {{"Mul", {0, 1, Instruction::kNone}}};
  } else {
    return nullptr;
  }
  QuantizedProgram node;
  for (Value*& input : inputs) {
    const auto affine = dequantization_of(input, real);
    node.add(affine.value_or(Affine{1, 0}));
    if (affine) input = input->producer->input(0);
  }
  node.add(*result);
  Attributes attributes;
  set_program(attributes, program);
  return build_node(b, node, std::move(inputs), std::move(attributes))[0];
}

const RuleSet rules = [] {
  RuleSet set;
  set.add({{"quantized-elementwise", {"QuantizeLinear(x, scale, zero?)"}, quantize_program}});
  return set;
}();

const Registration registered({.nodes = {lowered<QuantizedProgram>({1, kMany})}});

}  // namespace

void fuse_quantization(Graph& graph) {
  if (rewrite(graph, [&](Node& node) { return rules.apply(graph, node); })) graph.sweep();
}

}  // namespace graphkiln::cpu
