#include "ops/support/broadcast.h"

#include <algorithm>

#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"

namespace graphkiln {

void for_each_tile(const Shape& shape, int64_t size, int64_t element_work,
                   FunctionRef<void(const Tile&)> body) {
  const int64_t count = count_of(shape);
  if (count == 0) return;
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const int64_t width = std::min(columns, size);
  const int64_t height = std::min(rows, size / width);
  const int64_t across = ceil_div(columns, width);
  const int64_t per_plane = across * ceil_div(rows, height);
  const int64_t tiles = count / (rows * columns) * per_plane;
  parallel_for(tiles, work_of({count, element_work}), [&](int64_t tile, int) {
    const int64_t row = tile % per_plane / across * height;
    const int64_t column = tile % across * width;
    body({tile / per_plane, row, column, std::min(height, rows - row),
          std::min(width, columns - column)});
  });
}

void for_each_run(const Widened& result, std::initializer_list<Widened> operands,
                  FunctionRef<void(const Run&)> body) {
  constexpr int64_t kPiece = 1024;
  const Tensor& y = result.tensor;
  std::vector<Layout> layouts;
  for (const Widened& x : operands) layouts.push_back(x.tensor.layout().broadcast(y.shape));
  layouts.push_back(y.layout());
  coalesce(layouts, 2);
  const int64_t work = 4 * copy_work(operands.begin()->dtype);
  const auto converts = [](const Widened& x) { return x.dtype != x.tensor.dtype; };
  const bool is_buffered = converts(result) || std::ranges::any_of(operands, converts);
  for_each_tile(layouts[0].shape, is_buffered ? kPiece : 8 * kPiece, work, [&](const Tile& tile) {
    // An operand's part of a tile is contiguous, since the operand is dense.
    alignas(double)
        std::array<std::array<std::byte, kPiece * sizeof(double)>, Run::kMostOperands + 1>
            pieces;
    std::array<int64_t, Run::kMostOperands> row_bytes{};
    Run run{.count = tile.columns};
    for (size_t i = 0; i < operands.size(); ++i) {
      const Widened& x = operands.begin()[i];
      const int64_t row_stride = layouts[i].strides.rbegin()[1];
      row_bytes[i] = row_stride * static_cast<int64_t>(size_of(x.dtype));
      run.steps[i] = layouts[i].strides.back();
      run.operands[i] = x.tensor.at(tile.offset_in(layouts[i]));
      if (!converts(x)) continue;
      convert(x.tensor.dtype, run.operands[i], x.dtype, pieces[i].data(),
              (tile.rows - 1) * row_stride + (tile.columns - 1) * run.steps[i] + 1);
      run.operands[i] = pieces[i].data();
    }
    std::byte* home = y.at(tile.offset_in(layouts.back()));
    std::byte* results = result.dtype == y.dtype ? home : pieces.back().data();
    const size_t result_bytes = tile.columns * size_of(result.dtype);
    for (int64_t row = 0; row < tile.rows; ++row) {
      run.result = results + row * result_bytes;
      body(run);
      for (size_t i = 0; i < operands.size(); ++i)
        run.operands[i] = static_cast<const std::byte*>(run.operands[i]) + row_bytes[i];
    }
    if (results != home)
      convert(result.dtype, results, y.dtype, home, tile.rows * tile.columns, result.saturate);
  });
}

void expect_broadcasts_to(const Dims& shape, const Dims& target, std::string_view what) {
  const auto fits = [](const Dim& size, const Dim& full) {
    return !differ(size, 1) || !differ(size, full);
  };
  require(shape.size() <= target.size() &&
              std::equal(shape.rbegin(), shape.rend(), target.rbegin(), fits),
          what, " has shape ", shape, ", which does not broadcast to ", target);
}

}  // namespace graphkiln
