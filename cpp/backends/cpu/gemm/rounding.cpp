#include "backends/cpu/gemm/rounding.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/microkernels/conversions.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"

namespace graphkiln::cpu {
namespace {

// Rounding a row pays once it meets this many columns, and scaling a sum once it has so many terms.
constexpr int64_t kLeastColumns = 64, kLeastPiece = 64, kLeastWeights = 1 << 13;
constexpr int64_t kLeastTable = 1 << 16;

// Whether `fits` holds for the largest size in each row. That is NaN if the row has one.
bool all_rows(const Tensor& x, int64_t length, bool (*fits)(float)) {
  std::atomic<bool> all = true;
  parallel_ranges(x.count() / length, length, [&](int64_t row, int64_t end) {
    for (; row < end && all.load(std::memory_order_relaxed); ++row) {
      const auto [least, most] =
          routines<ConversionRoutines>().range(x.as<float>() + row * length, length);
      if (!fits(std::max(most, -least))) all = false;
    }
  });
  return all;
}

struct RoundRows {
  static constexpr std::string_view kType = "graphkiln.RoundRows";
  Operands operands{};
  int64_t depth = 0;

  void parameters(Parameters p) {
    p("operands", operands);
    p("depth", depth);
  }

  void infer(Inference& rule) const {
    expect_float(rule, 0);
    rule.set_type(0, DType::UInt8);
    require(micro_kernel(operands).round_rows != nullptr && depth > 0 && depth <= 1LL << 44,
            "no kernel rounds such rows");
    Dims shape = rule.shape(0);
    require(!shape.empty() && !differ(shape.back(), depth), "its input has shape ", shape,
            ", but its weights have ", depth, " rows");
    shape.back() = micro_kernel(operands).row_bytes(depth);
    rule.set_shape(std::move(shape));
  }

  void bind(Binder& binder) const {
    const View x = binder.dense_input(0);
    emit_rounding(binder, micro_kernel(operands), x, depth, binder.output());
  }
};

// A table is much of a small language model, and its rows go straight into narrow products.
Value* narrow_table(Builder& b, const Match& m) {
  const Tensor& table = m["table"]->constant();
  if (precision_of(b.node) < Precision::Bits16 || !is_float(m["table"]) || table.rank() != 2 ||
      table.count() < kLeastTable || table.shape[1] < kLeastPiece || m["table"]->uses() > 1 ||
      b.attributes.integer("axis", 0) != 0 || !fits_float16(table, table.shape[1])) {
    return nullptr;
  }
  Value* narrow = b.constant(converted(table, DType::Float16));
  return b.cast(b.op("Gather", {narrow, m["indices"]}), DType::Float32);
}

const Registration registered({
    .nodes = {lowered<RoundRows>({1})},
    .node_rules = {{"narrow-embedding", {"Gather($table, indices)"}, narrow_table}},
});

}  // namespace

std::optional<Operands> rounding_for(const Panels& matrix, Precision precision) {
  if (precision < Precision::Bits16 || matrix.columns < kLeastColumns ||
      matrix.depth / matrix.taps < kLeastPiece || matrix.depth * matrix.columns < kLeastWeights) {
    return std::nullopt;
  }
  if (precision == Precision::Bits8 && has_micro_kernel(Operands::Rounded8))
    return Operands::Rounded8;
  return has_micro_kernel(Operands::Rounded16) ? std::optional(Operands::Rounded16) : std::nullopt;
}

void allow_byte_rows(Packing& codes, Precision precision, bool file_allows) {
  using enum Operands;
  const bool allowed =
      precision == Precision::Bits8 || (file_allows && precision != Precision::Bits32);
  if (allowed && codes.block >= kByteBlock)
    codes.operands = codes.operands == F32xQ4 ? I8xQ4 : I8xQ8;
}

bool is_finite(const Tensor& weights) {
  return all_rows(weights, weights.count() / weights.shape[0],
                  [](float size) { return std::isfinite(size); });
}

bool fits_float16(const Tensor& weights, int64_t row_length) {
  return all_rows(weights, row_length,
                  [](float size) { return size == 0 || (size >= 0x1p-14F && size <= 65504); });
}

void emit_rounding(Binder& binder, const MicroKernel& kernel, const View& x, int64_t depth,
                   const View& to) {
  const auto run = [rows = x.count() / depth, depth, &kernel](const Frame& frame) {
    parallel_ranges(rows, depth, [&](int64_t begin, int64_t end) {
      kernel.round_rows(frame.at(0) + begin * depth, depth, end - begin, depth,
                        frame.at<char>(1) + begin * kernel.row_bytes(depth));
    });
  };
  binder.emit({.kernel = "round-rows", .reads = {x}, .writes = {to}, .run = run});
}

Value* left_operand(Builder& b, Value* x, const Packing& weights) {
  const auto round_rows = micro_kernel(weights.operands).round_rows;
  if (round_rows == nullptr) return x;
  // Products are lowered in order, so what an earlier one has built lies ahead of this one too.
  for (const Node* user : x->users) {
    if (user->type != RoundRows::kType) continue;
    const auto [operands, depth] = read_node<RoundRows>(user->attributes);
    if (micro_kernel(operands).round_rows == round_rows && depth == weights.shape.end()[-2])
      return user->output();
  }
  return build_node(b, RoundRows{weights.operands, weights.shape.end()[-2]}, {x})[0];
}

void infer_product(Inference& rule, const Packing& weights) {
  const auto row_bytes = micro_kernel(weights.operands).row_bytes;
  if (row_bytes == nullptr) return infer_anchor(rule, "MatMul", weights.shape);
  require(weights.shape.size() >= 2, "it rounds its rows for no matrix");
  expect_type(rule, 0, DType::UInt8);
  rule.set_type(0, DType::Float32);
  Dims shape = rule.shape(0);
  require(!shape.empty() && !differ(shape.back(), row_bytes(weights.shape.end()[-2])),
          "its input has no rounded rows of ", weights.shape.end()[-2]);
  shape.back() = weights.shape.end()[-2];
  const Fact rows{.dtype = DType::Float32, .shape = std::move(shape)};
  std::vector<const Fact*> inputs{&rows};
  for (size_t i = 1; i < rule.input_count(); ++i) inputs.push_back(&rule.in(i));
  Inference real(rule.node, inputs);
  infer_anchor(real, "MatMul", weights.shape);
  rule.out().shape = real.out().shape;
}

void roughen_epilogues(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (!node.type.starts_with("graphkiln.") || !node.attributes.has("program") ||
        !is_rounded(static_cast<Operands>(node.attributes.integer("operands", 0)))) {
      continue;
    }
    Instructions program = program_of(node.attributes);
    for (Instruction& instruction : program) {
      if (instruction.op == "Gelu") instruction.op = "RoughGelu";
    }
    set_program(node.attributes, program);
  }
}

}  // namespace graphkiln::cpu
