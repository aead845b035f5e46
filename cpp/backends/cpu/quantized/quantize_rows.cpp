#include "backends/cpu/quantized/quantize_rows.h"

#include "backends/cpu/microkernels/gemm/byte_blocks.h"
#include "base/system/thread_pool.h"

namespace graphkiln::cpu {
namespace {

int64_t row_bytes(int64_t depth) {
  return checked_multiply(ceil_div(depth, ByteBlock::kSize), sizeof(ByteBlock));
}

struct QuantizeRows {
  static constexpr std::string_view kType = "graphkiln.QuantizeRows";
  int64_t depth = 0;

  void parameters(Parameters p) { p("depth", depth); }

  void infer(Inference& rule) const {
    expect_float(rule, 0);
    rule.set_type(0, DType::UInt8);
    Dims shape = rule.shape(0);
    require(depth > 0 && !shape.empty() && !differ(shape.back(), depth), "its input has shape ",
            shape, ", but K is ", depth);
    shape.back() = row_bytes(depth);
    rule.set_shape(std::move(shape));
  }

  void bind(Binder& binder) const {
    const View x = binder.dense_input(0);
    const auto run = [rows = x.count() / depth, depth = depth](const Frame& frame) {
      parallel_ranges(rows, 2 * depth, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          routines<ByteBlockRoutines>().quantize(
              frame.at(0) + row * depth, depth,
              frame.at<ByteBlock>(1) + row * ceil_div(depth, ByteBlock::kSize));
        }
      });
    };
    binder.emit({.kernel = "quantize-rows", .reads = {x}, .writes = {binder.output()}, .run = run});
  }
};

const Registration registered({.nodes = {lowered<QuantizeRows>({1})}});

}  // namespace

// Products are lowered in order, so what an earlier one has built lies ahead of this one too.
Value* quantized_rows(Builder& b, Value* x, int64_t depth) {
  for (const Node* user : x->users) {
    if (user->type == QuantizeRows::kType &&
        read_node<QuantizeRows>(user->attributes).depth == depth)
      return user->output();
  }
  return build_node(b, QuantizeRows{depth}, {x})[0];
}

Fact expect_quantized_rows(Inference& rule, size_t input, int64_t depth) {
  expect_type(rule, input, DType::UInt8);
  Dims shape = rule.shape(input);
  require(!shape.empty() && !differ(shape.back(), row_bytes(depth)),
          "its input has no quantized rows of ", depth);
  shape.back() = depth;
  return {.dtype = DType::Float32, .shape = std::move(shape)};
}

}  // namespace graphkiln::cpu
