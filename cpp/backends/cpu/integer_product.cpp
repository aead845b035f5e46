#include "backends/cpu/integer_product.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/packed_once.h"
#include "backends/cpu/simd/matrix.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace graphkiln::cpu {
namespace {

// Sums are stored this many rows at a time.
constexpr int64_t kBandRows = int64_t{4} * kTileRows;
constexpr int64_t kMostShareRows = 6 * kBandRows;
constexpr int64_t kTasksPerThread = 6;

const IntegerRoutines& integer() { return routines<IntegerRoutines>(); }

// Spreads one piece of a column over words that lie `stride` bytes apart. Returns its sum.
uint32_t pack_piece(const uint8_t* from, int64_t count, int flip, int8_t* to, int64_t stride,
                    uint8_t* reaches) {
  uint32_t sum = 0;
  std::array<int, 2> earlier_up{}, earlier_down{};
  for (int64_t k = 0; k < count; k += kWordBytes, to += stride) {
    std::array<int8_t, kWordBytes> word{};
    for (int64_t i = 0; i < std::min(kWordBytes, count - k); ++i) {
      word[i] = static_cast<int8_t>(from[k + i] ^ flip);
      sum += word[i];
    }
    uint8_t* const reach = reaches + k / kWordBytes;
    for (size_t pair = 0; pair < 2; ++pair) {
      const int up = std::max<int>(word[2 * pair], 0) + std::max<int>(word[2 * pair + 1], 0);
      const int down = up - word[2 * pair] - word[2 * pair + 1];
      if (std::max(up, down) > kLargestPair) *reach = kNotAtAll;
      if (k > 0 && std::max(up + earlier_up[pair], down + earlier_down[pair]) > kLargestPair)
        reach[-1] = std::max<uint8_t>(reach[-1], kInPairs);
      earlier_up[pair] = up;
      earlier_down[pair] = down;
    }
    std::memcpy(to, word.data(), kWordBytes);
  }
  return sum;
}

}  // namespace

IntegerWeights pack_integer_weights(const Tensor& weights, const Ints& zeros, bool depthwise) {
  const int64_t groups = weights.shape[0];
  const int64_t columns = weights.shape[1];
  const int64_t taps = weights.shape[2];
  const int64_t piece = weights.shape[3];
  const int64_t words = ceil_div(piece, kWordBytes);
  const int64_t padded = round_up(columns, integer().lanes);
  const int64_t panel = integer().panel_columns;
  const int flip = weights.dtype == DType::UInt8 ? kSignBit : 0;

  const Tensor panels = empty_weights(DType::Int8, {groups, taps, words, padded, kWordBytes});
  const int64_t table_stride = groups * columns + integer().lanes;
  const Tensor table = Tensor::zeros(DType::Int32, {IntegerWeights::kRows, table_stride});
  const int64_t across = ceil_div(columns, panel);
  const Tensor reaches = Tensor::zeros(DType::UInt8, {groups, across, taps, words});
  parallel_for(groups * across, weights.count(), [&](int64_t task, int) {
    const int64_t group = task / across;
    const int64_t first = task % across * panel;
    const int64_t stride = std::min(panel, padded - first) * kWordBytes;
    int8_t* const start =
        panels.as<int8_t>() + (group * padded + first) * taps * words * kWordBytes;
    std::memset(start, 0, taps * words * stride);
    for (int64_t c = 0; c < std::min(panel, columns - first); ++c) {
      const int64_t column = group * columns + first + c;
      const int64_t zero = zeros[column % zeros.size()] - flip;
      uint32_t sum = 0;
      for (int64_t tap = 0; tap < taps; ++tap) {
        int8_t* const to = start + tap * words * stride + c * kWordBytes;
        sum += pack_piece(static_cast<const uint8_t*>(weights.data) + (column * taps + tap) * piece,
                          piece, flip, to, stride,
                          reaches.as<uint8_t>() + (task * taps + tap) * words);
        if (!depthwise) continue;
        const auto centred = static_cast<int32_t>(*to - zero);
        std::memcpy(to, &centred, sizeof centred);
      }
      int32_t* const entries = table.as<int32_t>() + column;
      entries[IntegerWeights::kZeros * table_stride] = static_cast<int32_t>(zero);
      entries[IntegerWeights::kColumnSums * table_stride] =
          static_cast<int32_t>(sum - zero * taps * piece);
    }
  });
  return {panels, table, reaches, std::ranges::count(zeros, flip) == std::ssize(zeros), depthwise};
}

// What one task computes, within one group.
struct IntegerProduct::Share {
  int64_t group, first_row, rows, first_column, last_column;
};

IntegerProduct::IntegerProduct(IntegerWeights weights, int64_t rows, int64_t columns, int64_t piece)
    : weights_(std::move(weights)),
      groups_(weights_.panels.shape[0]),
      rows_(rows),
      columns_(columns / groups_),
      taps_(weights_.panels.shape[1]),
      words_(weights_.panels.shape[2]),
      piece_(piece) {
  if (weights_.centred || weights_.depthwise) return;
  const int64_t stride = integer().lanes * kWordBytes;
  ones_ = Tensor::zeros(DType::Int8, {taps_, words_, stride});
  reaches_of_ones_ = Tensor::zeros(DType::UInt8, {taps_, words_});
  for (int64_t tap = 0; tap < taps_; ++tap) {
    for (int64_t k = 0; k < piece; ++k)
      ones_.as<int8_t>()[(tap * words_ + k / kWordBytes) * stride + k % kWordBytes] = 1;
  }
}

size_t IntegerProduct::workspace() const {
  return std::min(rows_, kMostShareRows) * taps_ * sizeof(uint8_t*);
}

void IntegerProduct::run_share(const Share& share, const uint8_t* const* table, int32_t zero,
                               Store store) const {
  const IntegerRoutines& routine = integer();
  alignas(kAlignment) std::array<int32_t, kBandRows * kSumStride> sums;
  alignas(kAlignment) std::array<int32_t, kMostShareRows * kSumStride> row_sums;
  IntegerTile tile{.a = table, .a_stride = share.rows, .taps = taps_, .words = words_};
  if (ones_) {
    tile.b = ones_.as<int8_t>();
    tile.reaches = reaches_of_ones_.as<uint8_t>();
    tile.prefetch = static_cast<const char*>(ones_.data);
    tile.rows = share.rows;
    tile.vectors = 1;
    tile.sums = row_sums.data();
    routine.multiply(tile);
  }
  tile.sums = sums.data();
  const int64_t padded = weights_.panels.shape[3];
  const int64_t column_bytes = taps_ * words_ * kWordBytes;
  const int8_t* const panels = weights_.panels.as<int8_t>() + share.group * padded * column_bytes;
  const int64_t table_stride = weights_.table.shape[1];
  for (int64_t column = share.first_column; column < share.last_column;
       column += routine.panel_columns) {
    const int64_t width = std::min(routine.panel_columns, padded - column);
    const int64_t count = std::min(width, columns_ - column);
    tile.b = panels + column * column_bytes;
    tile.vectors = width / routine.lanes;
    // Between them, the tiles fetch the panel that comes next.
    const int64_t next = column + width < padded ? column + width : 0;
    const int64_t tiles = (share.rows + 1) / kTileRows;
    tile.prefetch = reinterpret_cast<const char*>(panels + next * column_bytes);
    tile.prefetch_step =
        tiles > 1 ? std::min<int64_t>(ceil_div(width * kWordBytes, tiles), kAlignment) : 0;
    const int64_t left = share.group * columns_ + column;
    const int32_t* const entries = weights_.table.as<int32_t>() + left;
    const int64_t panel = share.group * weights_.reaches.shape[1] + column / routine.panel_columns;
    tile.reaches = weights_.reaches.as<uint8_t>() + panel * taps_ * words_;
    for (int64_t row = 0; row < share.rows; row += kBandRows) {
      tile.a = table + row;
      tile.rows = std::min(kBandRows, share.rows - row);
      if (weights_.depthwise) {
        routine.multiply_channels(tile, column, count);
      } else {
        routine.multiply(tile);
      }
      tile.prefetch += tile.prefetch_step * taps_ * words_ * (kBandRows / kTileRows);
      store({.data = sums.data(),
             .rows = tile.rows,
             .columns = count,
             .offsets = entries + IntegerWeights::kOffsets * table_stride,
             .column_sums = entries + IntegerWeights::kColumnSums * table_stride,
             .weight_zeros = entries + IntegerWeights::kZeros * table_stride,
             .row_sums = ones_ ? row_sums.data() + row * kSumStride : nullptr,
             .zero = weights_.depthwise ? zero : zero - routine.shift},
            share.first_row + row, left);
    }
  }
}

void IntegerProduct::run(int32_t zero, FunctionRef<const uint8_t**(int)> scratch, Locate locate,
                         Store store) const {
  const int64_t wanted = ceil_div(ThreadLimit::current() * kTasksPerThread, groups_);
  const int64_t panel = integer().panel_columns;
  const int64_t panels = ceil_div(columns_, panel);
  // Threads divide the larger operand between them, and each reads all of the other.
  const bool by_rows = rows_ >= columns_;
  int64_t down = std::max(ceil_div(rows_, kMostShareRows),
                          std::min(by_rows ? wanted : ceil_div(wanted, panels), rows_ / kBandRows));
  const int64_t share_rows = round_up(ceil_div(rows_, down), kTileRows);
  down = ceil_div(rows_, share_rows);
  const int64_t share_columns = panel * std::max<int64_t>(panels / ceil_div(wanted, down), 1);
  const int64_t across = ceil_div(columns_, share_columns);

  // Few rows are bound by reading the weights, which costs about as much as eight rows.
  const int64_t work = operations() / rows_ * (rows_ + 8) / (weights_.depthwise ? 8 : 64);
  parallel_for(groups_ * down * across, work, [&](int64_t task, int thread) {
    const int64_t within = task % (down * across);
    const int64_t row = (by_rows ? within / across : within % down) * share_rows;
    const int64_t column = (by_rows ? within % across : within / down) * share_columns;
    const Share share{task / (down * across), row, std::min(share_rows, rows_ - row), column,
                      std::min(columns_, column + share_columns)};
    const uint8_t** table = scratch(thread);
    locate(share.group, row, share.rows, table);
    run_share(share, table, zero, store);
  });
}

}  // namespace graphkiln::cpu
