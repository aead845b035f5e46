// MatMulNBits with weights that stay narrow in memory. A few rows widen them in registers; many
// widen a slice of one panel at a time, for the float32 kernel.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/fusion.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/packed_once.h"
#include "backends/cpu/product.h"
#include "backends/cpu/simd/codes.h"
#include "backends/cpu/simd/levels.h"
#include "base/convert.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kFewRows = 3;
constexpr int64_t kSliceDepth = 384, kMostTaskRows = 384;
constexpr int64_t kTasksPerThread = 4;

// The sizes of the weights, and of the panels that they become.
struct Geometry {
  int64_t depth, columns, block, given_bits;
  bool real_zeros;
  int64_t bits = std::max<int64_t>(given_bits, 4);
  int64_t width = routines<MatrixRoutines>().panel_columns;

  Geometry(const Attributes& attributes, bool real_zeros)
      : depth(attributes.get<int64_t>("K")),
        columns(attributes.get<int64_t>("N")),
        block(attributes.get<int64_t>("block_size")),
        given_bits(attributes.integer("bits", 4)),
        real_zeros(real_zeros) {}

  int64_t blocks() const { return ceil_div(depth, block); }
  int64_t panels() const { return ceil_div(columns, width); }
  int64_t header_bytes() const { return width * (real_zeros ? 8 : 5); }
  int64_t block_bytes() const { return header_bytes() + width * block * bits / 8; }
  int64_t panel_bytes() const { return blocks() * header_bytes() + width * depth * bits / 8; }

  int64_t field(const uint8_t* bytes, int64_t index) const {
    return bytes[index * given_bits / 8] >> (index * given_bits % 8) & ((1 << given_bits) - 1);
  }

  // The `index`-th word of a column, with codes made signed by taking half their range off.
  uint32_t word(const uint8_t* codes, int64_t index) const {
    uint32_t word = 0;
    if (bits == given_bits) {
      std::memcpy(&word, codes + index * sizeof word, sizeof word);
    } else {
      for (int64_t i = 0; i < 8; ++i) word |= (field(codes, 8 * index + i) + 6) << (4 * i);
    }
    return word ^ (bits == 4 ? 0x88888888 : 0x80808080);
  }
};

void pack_block(const Geometry& g, const Tensor& weights, const Tensor& scales, const Tensor& zeros,
                int64_t panel, int64_t block, char* to) {
  const int64_t middle = 1 << (g.given_bits - 1);
  const int64_t words = std::min(g.block, g.depth - block * g.block) * g.bits / 32;
  auto* const reals = reinterpret_cast<float*>(to);
  auto* const rows = reinterpret_cast<uint32_t*>(to + g.header_bytes());
  std::memset(to, 0, g.header_bytes() + words * g.width * sizeof *rows);
  for (int64_t c = 0; c < std::min(g.width, g.columns - panel * g.width); ++c) {
    const int64_t column = panel * g.width + c;
    const int64_t index = column * g.blocks() + block;
    reals[c] = scales.as<float>()[index];
    if (g.real_zeros) {
      reals[g.width + c] = zeros.as<float>()[index] - static_cast<float>(middle);
    } else {
      const int64_t start = column * ceil_div(g.blocks() * g.given_bits, 8);
      const int64_t zero = zeros ? g.field(zeros.as<uint8_t>() + start, block) : middle;
      to[g.width * sizeof(float) + c] = static_cast<char>(zero - middle + kSignBit);
    }
    const uint8_t* codes = weights.as<uint8_t>() + index * g.block * g.given_bits / 8;
    for (int64_t w = 0; w < words; ++w) rows[w * g.width + c] = g.word(codes, w);
  }
}

Value* lower(Builder& b, const Match& m) {
  const Tensor& weights = m["w"]->constant();
  Tensor zeros = m["zeros"] != nullptr ? m["zeros"]->constant() : Tensor{};
  // With a known rank, the shape rule has checked the sizes of all these.
  if (!is_float(m["a"]) || !m["a"]->fact.shape || (m["zeros"] != nullptr && !zeros) ||
      weights.dtype != DType::UInt8 || weights.count() == 0) {
    return nullptr;
  }
  const Geometry g(b.attributes, zeros && zeros.dtype != DType::UInt8);
  if (g.depth * g.bits % 32 != 0) return nullptr;
  if (g.real_zeros) zeros = converted(zeros, DType::Float32);
  const Tensor scales = converted(m["scales"]->constant(), DType::Float32);
  const Tensor packed = empty_weights(DType::UInt8, {g.panels(), g.panel_bytes()});
  parallel_for(g.panels(), weights.count(), [&](int64_t panel, int) {
    for (int64_t block = 0; block < g.blocks(); ++block) {
      pack_block(
          g, weights, scales, zeros, panel, block,
          static_cast<char*>(packed.data) + panel * g.panel_bytes() + block * g.block_bytes());
    }
  });
  release_pages(weights.owner, weights.data, weights.bytes());
  Value* panels = b.constant(packed);
  return head(
      b, "graphkiln.MatMulNBits", {m["a"], panels}, panels,
      {{"packed_from", Ints{g.depth, g.columns}}, {"real_zeros", int64_t{g.real_zeros ? 1 : 0}}});
}

// Rows of `a` times one panel, into `block.c`, which is at the panel's first column.
void multiply_widened(const Geometry& g, const CodePanel& panel, const float* a, Block block,
                      float* slice) {
  const Finish finish = block.finish;
  for (int64_t first = 0; first < g.depth; first += kSliceDepth) {
    const int64_t count = std::min(kSliceDepth, g.depth - first);
    routines<CodeRoutines>().widen[g.bits / 8](panel, first, count, slice);
    block.b = {.data = slice, .depth = count, .columns = block.last_column, .stride = g.width};
    if (first > 0) block.finish = {.addend = block.c, .addend_stride = block.c_stride};
    const Finish bounds = first + count == g.depth ? finish : Finish{};
    block.finish.low = bounds.low;
    block.finish.high = bounds.high;
    multiply(a + first, g.depth, block);
  }
}

bool bind(Binder& binder) {
  const Geometry g(binder.attributes(), binder.attributes().flag("real_zeros"));
  const View a = binder.dense_input(0);
  const int64_t rows = a.count() / g.depth;
  Shape shape = a.shape;
  shape.back() = g.columns;
  Launch launch{.kernel = "matmul-nbits",
                .reads = {a, binder.input(1)},
                .workspace = kSliceDepth * g.width * sizeof(float),
                .flops = work_of({2, rows, g.depth, g.columns})};
  const Epilogue epilogue(binder, launch, shape, {}, g.columns);
  launch.run = [=](const Frame& frame) {
    // The kernel for few rows takes zero points off its sums, which makes NaN of an infinity.
    const bool widens =
        rows > kFewRows || std::ranges::count_if(std::span(frame.at(0), rows * g.depth),
                                                 [](float x) { return std::isinf(x); }) > 0;
    const int64_t panels = g.panels();
    const int64_t wanted = ceil_div(ThreadLimit::current() * kTasksPerThread, panels);
    const int64_t most = std::clamp(rows / wanted, kMostTaskRows / 4, kMostTaskRows);
    const int64_t task_rows = round_up(ceil_div(rows, ceil_div(rows, most)), kTileRows);
    const int64_t work = (rows + 4) * g.depth * g.columns / 8;
    parallel_for(ceil_div(rows, task_rows) * panels, work, [&](int64_t task, int thread) {
      const int64_t top = task / panels * task_rows;
      const int64_t height = std::min(task_rows, rows - top);
      const int64_t left = task % panels * g.width;
      const int64_t columns = std::min(g.width, g.columns - left);
      const CodePanel panel{frame.at<char>(1) + task % panels * g.panel_bytes(), g.depth, g.block,
                            g.block_bytes(), g.real_zeros};
      float* const y = epilogue.result(frame) + top * g.columns + left;
      if (widens) {
        multiply_widened(g, panel, frame.at(0) + top * g.depth,
                         {.rows = height,
                          .last_column = columns,
                          .c = y,
                          .c_stride = g.columns,
                          .finish = epilogue.finish(frame, top, left)},
                         frame.scratch(thread));
      } else {
        for (int64_t row = 0; row < rows; ++row) {
          routines<CodeRoutines>().multiply[g.bits / 8](panel, frame.at(0) + row * g.depth,
                                                        epilogue.finish(frame, row, left),
                                                        y + row * g.columns, columns);
        }
      }
      epilogue.complete(frame, top, left, height, columns);
    });
  };
  epilogue.emit(binder, std::move(launch));
  return true;
}

void infer(Inference& rule) {
  const Geometry g(rule.attributes, rule.attributes.flag("real_zeros"));
  const auto in_range = [](int64_t size) { return size > 0 && size <= INT32_MAX; };
  require(in_range(g.depth) && in_range(g.columns) && in_range(g.block) && g.block >= 16 &&
              std::has_single_bit(static_cast<uint64_t>(g.block)) && (g.bits == 4 || g.bits == 8) &&
              g.depth * g.bits % 32 == 0 &&
              rule.attributes.get<Ints>("packed_from") == Ints{g.depth, g.columns},
          "its sizes do not describe packed weights");
  expect_constant(rule, 1, DType::UInt8, {g.panels(), g.panel_bytes()});
  infer_head(rule, "MatMul");
}

const Lowerings lowerings{
    Pass::Nodes, {{"matmul-nbits", {"com.microsoft.MatMulNBits(a, $w, $scales, zeros?)"}, lower}}};
const Operators operators{{.name = "graphkiln.MatMulNBits", .inputs = {2, kMany}, .infer = infer}};
const Restorable restorable{"graphkiln.MatMulNBits"};
const Kernels kernels{{"graphkiln.MatMulNBits", bind}};

}  // namespace
}  // namespace graphkiln::cpu
