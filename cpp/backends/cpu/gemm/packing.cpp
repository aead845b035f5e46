#include "backends/cpu/gemm/packing.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <utility>

#include "backends/cpu/gemm/rounding.h"
#include "backends/cpu/microkernels/conversions.h"
#include "backends/cpu/weight_cache.h"
#include "base/system/thread_pool.h"
#include "ops/quantized/matmul_nbits.h"

namespace graphkiln::cpu {
namespace {

// Fewer weights than this stay float32.
constexpr int64_t kPiece = 4096;
constexpr int64_t kMostElements = int64_t{1} << 44;

// Packing a row pays once it meets this many columns, and scaling a sum once it has so many terms.
constexpr int64_t kLeastPairedColumns = 96, kLeastPairedDepth = 96, kLeastPairedPiece = 16;

const NamedPass pairing{"paired-products"};

DType storage_of(Operands operands) {
  using enum Operands;
  return operands == F32xBF16 || operands == PairedBF16 ? DType::BFloat16
         : operands == F32xF16 || operands == PairedF16 ? DType::Float16
         : operands == F32xF32 || operands == PairedF32 ? DType::Float32
                                                        : DType::Int32;
}

Operands paired(Operands plain) {
  using enum Operands;
  return plain == F32xF32 ? PairedF32 : plain == F32xBF16 ? PairedBF16 : PairedF16;
}

bool is_mostly_plain(const Panels& p) {
  const int64_t count = ceil_div(p.columns, p.kernel->columns) * p.slices;
  int64_t plain = 0;
  for (int64_t i = 0; i < count; ++i) plain += std::isnan(*balance_of(p, 0, i)) ? 1 : 0;
  return 2 * plain > count;
}

bool pays_to_pair(const Panels& matrix) {
  const int64_t piece = matrix.depth / matrix.taps;
  return has_micro_kernel(Operands::PairedF32) && is_enabled(pairing.name) &&
         matrix.columns >= kLeastPairedColumns && matrix.depth >= kLeastPairedDepth &&
         piece >= kLeastPairedPiece && (matrix.taps == 1 || piece % 2 == 0);
}

// Calls `body(first step, steps, notes)` for each slice of a balanced panel.
void for_each_slice(const Panels& p, int64_t panel,
                    FunctionRef<void(int64_t, int64_t, const float*)> body) {
  const Slicing slicing(p, kPairedDepth);
  for (int64_t first = 0; first < p.steps;) {
    const Slicing::Slice slice = slicing.at(first);
    body(first, slice.steps(), balance_of(p, panel, slice.index));
    first += slice.steps();
  }
}

void balance(const Panels& p, int64_t panel) {
  const MicroKernel& kernel = *p.kernel;
  const int64_t columns = std::min(kernel.columns, p.columns - panel * kernel.columns);
  char* const start = const_cast<char*>(p.data) + panel * p.panel_bytes;
  for_each_slice(p, panel, [&](int64_t first, int64_t steps, const float* notes) {
    kernel.balance(start + first * padded(columns) * kernel.weight_bits / 8, steps, columns,
                   const_cast<float*>(notes));
  });
}

Shape packed_shape(const Panels& panels, int64_t matrices) {
  return {matrices,
          panels.bytes / static_cast<int64_t>(size_of(storage_of(panels.kernel->operands)))};
}

int64_t matrices_in(const Layout& layout) {
  return count_of(std::span(layout.shape).first(layout.rank() - 2));
}

bool has_codes(Operands operands) {
  return operands == Operands::F32xQ4 || operands == Operands::F32xQ8 ||
         operands == Operands::I8xQ4 || operands == Operands::I8xQ8 ||
         operands == Operands::F32xCodebook;
}

}  // namespace

Panels Panels::nth(const void* start, int64_t index) const {
  Panels result = *this;
  result.data = static_cast<const char*>(start) + index * bytes;
  return result;
}

Slicing::Slicing(const Panels& panels, int64_t most_depth)
    : taps_(panels.taps),
      tap_depth_(panels.steps / taps_),
      slice_taps_(even_part(taps_, std::max<int64_t>(most_depth / tap_depth_, 1))),
      part_depth_(round_up(even_part(tap_depth_, most_depth), panels.kernel->slice_step)),
      parts_(ceil_div(tap_depth_, part_depth_)) {}

Panels panels_for(Operands operands, Panels matrix) {
  const MicroKernel& kernel = *(matrix.kernel = &micro_kernel(operands));
  matrix.steps =
      is_rounded(operands)
          ? checked_multiply(matrix.taps, kernel.row_bytes(matrix.depth / matrix.taps) / 4)
          : matrix.depth;
  const int64_t rest = matrix.columns % kernel.columns;
  matrix.panel_bytes = kernel.panel_bytes(matrix, kernel.columns);
  matrix.bytes = checked_multiply(matrix.columns / kernel.columns, matrix.panel_bytes) +
                 (rest > 0 ? kernel.panel_bytes(matrix, rest) : 0);
  if (is_paired(operands)) {
    matrix.slices = Slicing(matrix, kPairedDepth).count();
    matrix.bytes += ceil_div(matrix.columns, kernel.columns) * matrix.slices * kBalanceFloats * 4;
  }
  if (matrix.stride != 0) matrix.panel_bytes = kernel.columns * sizeof(float);
  return matrix;
}

void pack(const Panels& panels, PanelSource source, const Layout& layout, size_t size, void* to) {
  const size_t axis = layout.rank() - 2;
  const int64_t width = panels.kernel->columns;
  const int64_t across = ceil_div(panels.columns, width);
  const int64_t blocks = panels.block > 0 ? ceil_div(panels.depth, panels.block) : 1;
  source.depth_stride = layout.strides[axis];
  source.column_stride = layout.strides.back();
  // Rows of floats can be packed apart, which lets a very deep panel be shared out and stopped.
  const bool is_plain =
      panels.kernel->accumulates && !is_rounded(panels.kernel->operands) && !panels.is_paired();
  const int64_t part_depth =
      is_plain && source.taps == 1 ? 1 << 16 : std::max<int64_t>(panels.depth, 1);
  const int64_t parts = ceil_div(panels.depth, part_depth);
  parallel_for(matrices_in(layout) * across * parts, layout.count(), [&](int64_t task, int) {
    const int64_t matrix = task / parts / across;
    const int64_t column = task / parts % across * width;
    const int64_t columns = std::min(width, panels.columns - column);
    const int64_t first = task % parts * part_depth;
    const int64_t start = offset_of(layout, matrix, axis) + column * source.column_stride +
                          first * source.depth_stride;
    PanelSource from = source;
    from.data = static_cast<const char*>(source.data) + start * static_cast<int64_t>(size);
    for (const float** numbers : {&from.scales, &from.zeros}) {
      if (*numbers != nullptr) *numbers += (matrix * panels.columns + column) * blocks;
    }
    Panels part = panels;
    part.depth = std::min(part_depth, panels.depth - first);
    panels.kernel->pack(part, from, columns,
                        static_cast<char*>(to) + matrix * panels.bytes +
                            column / width * panels.panel_bytes +
                            first * padded(columns) * panels.kernel->weight_bits / 8);
    if (panels.is_paired()) balance(panels.nth(to, matrix), column / width);
  });
}

void unpack_column(const Panels& panels, int64_t column, float* to) {
  panels.kernel->unpack_column(panels, column, to);
  if (!panels.is_paired()) return;
  const int64_t width = panels.kernel->columns;
  for_each_slice(panels, column / width, [&](int64_t first, int64_t steps, const float* notes) {
    if (std::isnan(notes[0])) return;
    for (float& weight : std::span(to + first, steps)) weight *= notes[column % width];
  });
}

Tensor packed(const Panels& panels, const PanelSource& source, const Layout& layout, size_t size) {
  Tensor result =
      empty_weights(storage_of(panels.kernel->operands), packed_shape(panels, matrices_in(layout)));
  pack(panels, source, layout, size, result.data);
  return result;
}

View pack_in_run(Binder& binder, const View& matrices, int64_t taps) {
  const Panels panels = float_panels(matrices.shape[matrices.rank() - 2], matrices.shape.back());
  View result = binder.temporary(DType::Float32, packed_shape(panels, matrices_in(matrices)));
  binder.emit(
      {.kernel = "pack", .reads = {matrices}, .writes = {result}, .run = [=](const Frame& frame) {
         pack(panels, {.data = frame.at(0), .taps = taps}, matrices, sizeof(float), frame.at(1));
       }});
  return result;
}

bool is_exact_in(DType narrow_type, const Tensor& weights) {
  const auto& all = routines<ConversionRoutines>();
  const ConversionRoutines::Pair& casts =
      narrow_type == DType::Float16 ? all.float16 : all.bfloat16;
  std::atomic<bool> survived = true;
  parallel_ranges(weights.count(), 1, [&](int64_t begin, int64_t end) {
    std::array<uint16_t, kPiece> narrow;
    std::array<float, kPiece> wide;
    for (; begin < end && survived.load(std::memory_order_relaxed); begin += kPiece) {
      const int64_t count = std::min(kPiece, end - begin);
      casts.narrow(weights.at(begin), narrow.data(), 0, count, {});
      casts.widen(narrow.data(), wide.data(), 0, count, {});
      if (std::memcmp(weights.at(begin), wide.data(), count * sizeof(float)) != 0) survived = false;
    }
  });
  return survived;
}

Tensor pack_floats(const Tensor& weights, const Layout& layout, Precision precision,
                   Operands& operands, int64_t taps, bool for_gemm) {
  using enum Operands;
  const Panels matrix{layout.shape[layout.rank() - 2], layout.shape.back(), taps};
  const std::optional<Operands> rounded = rounding_for(matrix, precision);
  // Without a faster kernel, narrow weights still save memory and the time to read it.
  const bool may_halve = precision >= Precision::Bits16 && !has_micro_kernel(Rounded16);
  const bool decodes = WeightCache::is_for_decoding();
  const bool pairs = for_gemm && !decodes && pays_to_pair(matrix);
  const std::string form = cat(
      "floats", layout.shape, layout.strides, layout.offset, " ", taps, " ",
      static_cast<int>(rounded.value_or(may_halve ? F32xF16 : F32xF32)), pairs ? " paired" : "");
  const auto choose = [&] {
    // One row is bound by memory, and rounding would save none of it.
    const bool is_narrow =
        decodes && rounded == Rounded16 &&
        (is_exact_in(DType::BFloat16, weights) || is_exact_in(DType::Float16, weights));
    if (rounded && !is_narrow && is_finite(weights)) return *rounded;
    if (weights.count() < kPiece) return F32xF32;
    if (is_exact_in(DType::BFloat16, weights)) return F32xBF16;
    const int64_t line = layout.strides.end()[-2] == 1 ? matrix.depth : matrix.columns;
    const bool halves =
        may_halve ? fits_float16(weights, line) : is_exact_in(DType::Float16, weights);
    return halves ? F32xF16 : F32xF32;
  };
  const auto pack_as = [&](Operands kind) {
    return packed(panels_for(kind, matrix), {.data = weights.as<float>(), .taps = taps}, layout,
                  sizeof(float));
  };
  Tensor result = WeightCache::once({weights}, form, [&] {
    const Operands kind = choose();
    if (pairs && !is_rounded(kind)) {
      Tensor balanced = pack_as(paired(kind));
      if (!is_mostly_plain(panels_for(paired(kind), matrix).nth(balanced.data))) return balanced;
    }
    return pack_as(kind);
  });
  for (const Operands kind : {rounded.value_or(F32xF32), F32xF32, F32xBF16, F32xF16})
    operands = storage_of(kind) == result.dtype ? kind : operands;
  if (result.shape != packed_shape(panels_for(operands, matrix), matrices_in(layout)))
    operands = paired(operands);
  return result;
}

void Packing::parameters(Parameters p) {
  p("weights_shape", shape);
  p("operands", operands);
  if (!has_codes(operands)) return;
  p("block_size", block);
  p("real_zeros", real_zeros);
  p("symmetric", symmetric);
  p("narrow_scales", narrow_scales);
  if (operands == Operands::F32xCodebook) p("quant_type", codebook);
}

Panels Packing::panels() const {
  return panels_for(
      operands,
      {.depth = shape[0],
       .columns = shape[1],
       .block = block,
       .has_zeros = real_zeros,
       .symmetric = symmetric,
       .narrow_scales = narrow_scales,
       .codebook = operands == Operands::F32xCodebook ? bnb4_codebook(codebook).data() : nullptr});
}

void Packing::check(std::initializer_list<Operands> allowed) const {
  const int64_t count = count_of(shape);
  require(count > 0 && count <= kMostElements && std::ranges::count(allowed, operands) > 0,
          "it cannot pack weights of shape ", shape);
  if (!has_codes(operands)) return;
  check_block_size(block);
  require(micro_kernel(operands).round_rows == nullptr || block >= kByteBlock,
          "its blocks are shorter than those of its rows");
  require(shape.size() == 2 && shape[0] * micro_kernel(operands).weight_bits % 32 == 0,
          "its sizes do not describe packed weights");
}

void expect_constant(Inference& rule, size_t input, DType dtype, const Shape& shape) {
  const Tensor& given = rule.in(input).constant;
  require(given.dtype == dtype && given.shape == shape && given.count() > 0,
          "its weights are not packed as its attributes say");
}

void expect_packed(Inference& rule, size_t input, const Panels& panels, int64_t matrices) {
  expect_constant(rule, input, storage_of(panels.kernel->operands), packed_shape(panels, matrices));
}

}  // namespace graphkiln::cpu
