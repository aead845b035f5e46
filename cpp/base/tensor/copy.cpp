#include "base/tensor/copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/simd_for.h"
#include "base/system/thread_pool.h"
#include "base/tensor/sequence.h"
#include "base/tensor/tensor.h"

namespace graphkiln {
namespace {

struct Plane {
  int64_t rows, columns, from_row, from_column, to_row, to_column;
};

// Transposes a square of 16-byte rows in registers, which every target can do. Each round
// interleaves the rows of the upper half with those of the lower.
template <class T, size_t... I>
void transpose_square(const T* from, int64_t from_column, T* to, int64_t to_row,
                      std::index_sequence<I...>) {
  using Row [[gnu::vector_size(16), gnu::aligned(sizeof(T)), gnu::may_alias]] = T;
  constexpr size_t kSide = sizeof...(I), kHalf = kSide / 2;
  Row rows[] = {*reinterpret_cast<const Row*>(from + int64_t{I} * from_column)...};
  const auto interleave = [](Row a, Row b, bool upper) -> Row {
    return upper ? __builtin_shufflevector(a, b, (kHalf + I / 2 + I % 2 * kSide)...)
                 : __builtin_shufflevector(a, b, (I / 2 + I % 2 * kSide)...);
  };
#pragma GCC unroll 4
  for (size_t reach = 1; reach < kSide; reach *= 2) {
    const Row next[] = {interleave(rows[I / 2], rows[kHalf + I / 2], I % 2)...};
    ((rows[I] = next[I]), ...);
  }
  ((*reinterpret_cast<Row*>(to + int64_t{I} * to_row) = rows[I]), ...);
}

template <class T>
void copy_plane(const void* source, void* target, Plane p) {
  const auto* from = static_cast<const T*>(source);
  auto* to = static_cast<T*>(target);
  if constexpr (sizeof(T) <= 4) {
    constexpr int64_t kSide = 16 / sizeof(T);
    if (p.from_row == 1 && p.to_column == 1 && p.from_column != 1 && p.rows >= kSide &&
        p.columns >= kSide) {
      const int64_t rows = p.rows / kSide * kSide;
      const int64_t columns = p.columns / kSide * kSide;
      for (int64_t c = 0; c < columns; c += kSide) {
        for (int64_t r = 0; r < rows; r += kSide) {
          transpose_square(from + r + c * p.from_column, p.from_column, to + r * p.to_row + c,
                           p.to_row, std::make_index_sequence<kSide>());
        }
      }
      for (int64_t r = 0; r < p.rows; ++r) {
        for (int64_t c = r < rows ? columns : 0; c < p.columns; ++c) {
          to[r * p.to_row + c] = from[r + c * p.from_column];
        }
      }
      return;
    }
  }
  if (p.columns <= 4 && p.rows > p.columns) {
    p = {p.columns, p.rows, p.from_column, p.from_row, p.to_column, p.to_row};
  }
  for (int64_t r = 0; r < p.rows; ++r, from += p.from_row, to += p.to_row) {
    if (p.to_column == 1 && p.from_column == 1 && p.columns > 4) {
      std::copy_n(from, p.columns, to);
    } else if (p.to_column == 1 && p.from_column == 0) {
      simd_for(p.columns, [to, value = *from](int64_t c) { to[c] = value; });
    } else {
#pragma GCC unroll 4
      for (int64_t c = 0; c < p.columns; ++c) to[c * p.to_column] = from[c * p.from_column];
    }
  }
}

auto plane_copier(DType dtype) {
  if (is(dtype, Strings)) return copy_plane<std::string>;
  if (dtype == DType::Sequence) return copy_plane<Sequence>;
  if (dtype == DType::Map) return copy_plane<std::vector<Tensor>>;
  switch (size_of(dtype)) {
    case 1: return copy_plane<uint8_t>;
    case 2: return copy_plane<uint16_t>;
    case 4: return copy_plane<uint32_t>;
    case 8: return copy_plane<uint64_t>;
    default: return copy_plane<std::array<uint64_t, 2>>;
  }
}

// Calls `body(offset, count)` with the byte offset and the length of pieces that cover `count`
// elements. Only what takes long is split.
void in_pieces(DType dtype, int64_t count, auto body) {
  constexpr int64_t kWhole = 1 << 20;
  if (count <= 0) return;
  if (count * copy_work(dtype) <= kWhole) return body(0, count);
  parallel_ranges(count, copy_work(dtype),
                  [&](int64_t begin, int64_t end) { body(begin * size_of(dtype), end - begin); });
}

}  // namespace

void copy_elements(DType dtype, const void* from, void* to, int64_t count) {
  in_pieces(dtype, count, [&](size_t offset, int64_t length) {
    const std::byte* source = static_cast<const std::byte*>(from) + offset;
    std::byte* target = static_cast<std::byte*>(to) + offset;
    if (is_plain(dtype)) {
      std::memcpy(target, source, length * size_of(dtype));
    } else {
      plane_copier(dtype)(source, target, {1, length, 0, 1, 0, 1});
    }
  });
}

void zero_elements(DType dtype, void* to, int64_t count) {
  if (!is_plain(dtype)) return;
  in_pieces(dtype, count, [&](size_t offset, int64_t length) {
    std::memset(static_cast<std::byte*>(to) + offset, 0, length * size_of(dtype));
  });
}

StridedCopy::StridedCopy(DType dtype, const Layout& from, const Layout& to) : dtype_(dtype) {
  require(from.shape == to.shape, "cannot copy shape ", from.shape, " to shape ", to.shape);
  const Ints order = to.order();
  layouts_ = {from.transposed(order), to.transposed(order)};
  coalesce(layouts_, 2);
  // Bring the source's contiguous axis into the tile, so that both sides use whole cache lines.
  const size_t rows = layouts_[0].rank() - 2;
  if (layouts_[0].strides.back() == 1) return;
  for (size_t axis = 0; axis < rows; ++axis) {
    if (layouts_[0].strides[axis] != 1) continue;
    for (Layout& layout : layouts_) {
      std::swap(layout.shape[axis], layout.shape[rows]);
      std::swap(layout.strides[axis], layout.strides[rows]);
    }
    break;
  }
}

void StridedCopy::operator()(const void* from, void* to) const {
  const Layout& source = layouts_[0];
  const Layout& target = layouts_[1];
  const int64_t count = source.count();
  if (count == 0 || dtype_ == DType::Undefined) return;
  const size_t outer = source.rank() - 2;
  const Plane plane{source.shape[outer],   source.shape.back(),   source.strides[outer],
                    source.strides.back(), target.strides[outer], target.strides.back()};
  const bool transposes = plane.from_row == 1 && plane.from_column > 1;
  const int64_t tile_columns = std::min<int64_t>(plane.columns, transposes ? 64 : 16384);
  const int64_t tile_rows =
      std::min(plane.rows, transposes ? round_up(2048 / tile_columns, 16) : 16384 / tile_columns);
  const int64_t across = ceil_div(plane.columns, tile_columns);
  const int64_t tiles = across * ceil_div(plane.rows, tile_rows);
  const auto size = static_cast<int64_t>(size_of(dtype_));
  const auto copy = plane_copier(dtype_);
  const int64_t planes = count / (plane.rows * plane.columns);
  const int64_t work = tile_rows * tile_columns * copy_work(dtype_);
  parallel_ranges(planes * tiles, work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t r = i % tiles / across * tile_rows;
      const int64_t c = i % across * tile_columns;
      Plane tile = plane;
      tile.rows = std::min(tile_rows, plane.rows - r);
      tile.columns = std::min(tile_columns, plane.columns - c);
      const int64_t read =
          offset_of(source, i / tiles, outer) + r * tile.from_row + c * tile.from_column;
      const int64_t write =
          offset_of(target, i / tiles, outer) + r * tile.to_row + c * tile.to_column;
      copy(static_cast<const std::byte*>(from) + read * size,
           static_cast<std::byte*>(to) + write * size, tile);
    }
  });
}

}  // namespace graphkiln
