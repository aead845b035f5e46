#include "backends/cpu/product.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "backends/cpu/packed_once.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace graphkiln::cpu {
namespace {

// The depth of one pass over the rows, which keeps that slice of a panel in cache.
constexpr int64_t kPassDepth = 512;
// Widening bfloat16 in registers competes with the arithmetic, so this many tiles share the work.
constexpr int64_t kTilesWorthWidening = 8;
constexpr int64_t kWidestPanel = 64;
constexpr int64_t kMostBlockRows = 240;
constexpr int64_t kSmallBlockRows = 48;
constexpr int64_t kMostBlockPanels = 2;
// Weights of this size stay in a core's own cache between blocks.
constexpr int64_t kResidentWeights = 65536;
constexpr int64_t kSmallBlockElements = 4096;
// How far ahead, in bytes, weights that are used only once are fetched.
constexpr int64_t kStreamAhead = 2048;
// Inputs and outputs beyond this size come from memory rather than from a shared cache.
constexpr int64_t kStreamedElements = 2 << 20;
constexpr int64_t kTasksPerThread = 6;

const MatrixRoutines& matrix() { return routines<MatrixRoutines>(); }
int64_t element_size(bool half) { return half ? 2 : 4; }

// `total` in equal parts of at most `most`.
int64_t even_part(int64_t total, int64_t most) { return ceil_div(total, ceil_div(total, most)); }

bool fits_bfloat16(const Tensor& weights) {
  constexpr int64_t piece = 16384;
  const std::span<const float> all = weights.span<float>();
  std::atomic<bool> fits = true;
  parallel_for(ceil_div(weights.count(), piece), weights.count(), [&](int64_t task, int) {
    if (!fits.load(std::memory_order_relaxed)) return;
    const std::span<const float> rest = all.subspan(task * piece);
    uint32_t bits = 0;
    const auto gather = [&](auto part) {
      for (const float w : part) bits |= std::bit_cast<uint32_t>(w);
    };
    // A fixed length lets the loop be vectorized.
    std::ssize(rest) >= piece ? gather(rest.first<piece>()) : gather(rest);
    if ((bits & 0xffff) != 0) fits = false;
  });
  return fits;
}

// One panel's rows from `depth` on.
struct Slice {
  const char* data;
  int64_t stride, bytes_per_row;
};

Slice slice(const Panels& b, int64_t column, int64_t depth) {
  const MatrixRoutines& m = matrix();
  const int64_t width = std::min(m.panel_columns, (b.columns - column + m.lanes - 1) & -m.lanes);
  const int64_t offset =
      b.stride != 0 ? depth * b.stride + column : column * b.depth + depth * width;
  return {static_cast<const char*>(b.data) + offset * element_size(b.half),
          b.stride != 0 ? b.stride : width, width * element_size(b.half)};
}

// Room for one slice in float32. It would be too much for a small stack.
float* widening_space() {
  struct alignas(kAlignment) Space {
    std::array<float, kPassDepth * kWidestPanel> elements;
  };
  thread_local const auto space = std::make_unique<Space>();
  return space->elements.data();
}

// Has a block of whole rows fetch the inputs and outputs that follow its own.
void fetch_next_rows(Block& block) {
  const Panels& b = block.b;
  const int64_t tiles =
      ceil_div(b.columns, matrix().panel_columns) * ceil_div(block.rows, kTileRows);
  const auto after = [&](const float* start, int64_t count) -> Block::Stream {
    return {
        start + count,
        std::min<int64_t>(ceil_div(2 * count * element_size(false), tiles * b.depth), kAlignment)};
  };
  // The last tap reads the rows not seen before. Padding among them only misleads the fetch.
  const float* const* newest = block.a + (block.taps - 1) * block.rows;
  const int64_t step = block.rows > 1 ? std::clamp<int64_t>(newest[1] - newest[0], 0, b.depth) : 0;
  block.streams[0] = after(newest[0], block.rows * step);
  const bool adds = block.finish.addend != nullptr && block.finish.addend_stride == b.columns;
  block.streams[1] = after(adds ? block.finish.addend : block.c, block.rows * b.columns);
}

}  // namespace

Shape packed_shape(const Layout& layout) {
  Shape shape = layout.shape;
  shape.back() = round_up(shape.back(), matrix().lanes);
  return shape;
}

int64_t Panels::count(int64_t depth, int64_t columns) {
  return depth * round_up(columns, matrix().lanes);
}

Panels Panels::nth(int64_t index) const {
  Panels result = *this;
  result.data = static_cast<const char*>(data) + index * count(depth, columns) * element_size(half);
  return result;
}

void pack(const float* from, const Layout& layout, int64_t taps, bool half, void* to) {
  const size_t axis = layout.rank() - 2;
  const Panels packed{to, layout.shape[axis], layout.shape.back(), half};
  const int64_t width = matrix().panel_columns;
  const int64_t panels = ceil_div(packed.columns, width);
  const int64_t matrices = count_of(std::span(layout.shape).first(axis));
  parallel_for(matrices * panels, layout.count(), [&](int64_t task, int) {
    const int64_t column = task % panels * width;
    matrix().pack[half ? 1 : 0](
        {.from = from + offset_of(layout, task / panels, axis) + column * layout.strides.back(),
         .depth_stride = layout.strides[axis],
         .column_stride = layout.strides.back(),
         .depth = packed.depth,
         .columns = std::min(width, packed.columns - column),
         .taps = taps,
         .to = const_cast<char*>(slice(packed.nth(task / panels), column, 0).data)});
  });
}

Tensor pack_weights(const Tensor& weights, const Layout& layout, int64_t taps) {
  const std::string form = cat("panels", layout.shape, layout.strides, layout.offset, " ", taps);
  return PackingScope::once(weights, form, [&] {
    const bool half = weights.count() > kResidentWeights && fits_bfloat16(weights);
    Tensor packed = empty_weights(half ? DType::BFloat16 : DType::Float32, packed_shape(layout));
    pack(weights.as<float>(), layout, taps, half, packed.data);
    release_pages(weights.owner, weights.data, weights.bytes());
    return packed;
  });
}

void unpack_column(const Panels& panels, int64_t column, float* to) {
  const int64_t within = column % matrix().panel_columns;
  const Slice panel = slice(panels, column - within, 0);
  const auto* reals = reinterpret_cast<const float*>(panel.data) + within;
  const auto* halves = reinterpret_cast<const uint16_t*>(panel.data) + within;
  for (int64_t k = 0; k < panels.depth; ++k) {
    const int64_t at = k * panel.stride;
    to[k] = panels.half ? std::bit_cast<float>(uint32_t{halves[at]} << 16) : reals[at];
  }
}

View pack_in_run(Binder& binder, const View& matrices, int64_t taps) {
  View packed = binder.temporary(DType::Float32, packed_shape(matrices));
  binder.emit({.kernel = "pack",
               .reads = {matrices},
               .writes = {packed},
               .run = [matrices, taps](const Frame& frame) {
                 pack(frame.at(0), matrices, taps, false, frame.at(1));
               }});
  return packed;
}

void multiply(const Block& block) {
  const Panels& b = block.b;
  const int64_t width = matrix().panel_columns;
  const int64_t tap_depth = b.depth / block.taps;
  // A pass takes several whole taps, or part of one.
  const int64_t pass_taps = even_part(block.taps, std::max<int64_t>(kPassDepth / tap_depth, 1));
  const int64_t pass_depth = even_part(tap_depth, kPassDepth);
  const int64_t tiles = ceil_div(block.rows, kTileRows);
  const int64_t short_rows = block.rows / tiles;
  const int64_t tall_tiles = block.rows % tiles;

  const bool widens = b.half && tiles >= kTilesWorthWidening;
  const auto multiply_tile = matrix().multiply[b.half && !widens ? 1 : 0];
  float* const widened = widens ? widening_space() : nullptr;

  auto streams = std::to_array(block.streams);
  size_t turn = 0;

  const auto run_pass = [&](int64_t column, int64_t first) {
    const int64_t tap = first / tap_depth;
    Tile tile{.a_stride = block.rows,
              .a_offset = first % tap_depth,
              .taps = std::min(pass_taps, block.taps - tap),
              .c_stride = block.c_stride,
              .columns = std::min(width, block.last_column - column)};
    tile.depth = std::min(pass_depth, tap_depth - tile.a_offset);
    const int64_t end = first + tile.taps * tile.depth;
    const Slice weights = slice(b, column, first);
    tile.b = weights.data;
    tile.b_stride = weights.stride;
    if (widens) {
      matrix().widen(static_cast<const uint16_t*>(tile.b), widened, (end - first) * weights.stride);
      tile.b = widened;
    }
    // Between them, the tiles fetch the slice that comes next.
    const bool turns = column + width >= block.last_column;
    if (tiles > 1) {
      tile.prefetch = !turns          ? slice(b, column + width, first).data
                      : end < b.depth ? slice(b, block.first_column, end).data
                                      : static_cast<const char*>(block.next);
      tile.prefetch_step = std::min<int64_t>(ceil_div(weights.bytes_per_row, tiles), kAlignment);
    }
    if (tile.prefetch == nullptr) {
      tile.prefetch = weights.data + kStreamAhead;
      tile.prefetch_step = tiles == 1 ? weights.bytes_per_row : 0;
    }
    if (end == b.depth) tile.finish = {.low = block.finish.low, .high = block.finish.high};
    if (first == 0 && block.finish.bias != nullptr) tile.finish.bias = block.finish.bias + column;
    const float* addend = first == 0 ? block.finish.addend : block.c;
    tile.finish.addend_stride = first == 0 ? block.finish.addend_stride : block.c_stride;
    for (int64_t i = 0, row = 0; i < tiles; ++i, row += tile.rows) {
      tile.rows = short_rows + (i < tall_tiles ? 1 : 0);
      tile.a = block.a + tap * block.rows + row;
      tile.c = block.c + row * block.c_stride + column;
      if (addend != nullptr) tile.finish.addend = addend + row * tile.finish.addend_stride + column;
      Block::Stream& stream = streams[turn++ % 2];
      if (stream.start != nullptr) {
        tile.prefetch = static_cast<const char*>(stream.start);
        tile.prefetch_step = stream.step;
      }
      multiply_tile(tile);
      tile.prefetch += tile.prefetch_step * (end - first);
      if (stream.start != nullptr) stream.start = tile.prefetch;
    }
    return end;
  };

  if (tiles == 1) {
    // Nothing is reused, so read the weights in the order in which they lie.
    for (int64_t column = block.first_column; column < block.last_column; column += width) {
      for (int64_t first = 0; first < b.depth;) first = run_pass(column, first);
    }
    return;
  }
  for (int64_t first = 0, end = 0; first < b.depth; first = end) {
    for (int64_t column = block.first_column; column < block.last_column; column += width)
      end = run_pass(column, first);
  }
}

void multiply(const float* a, int64_t a_stride, Block block) {
  std::array<const float*, 96> table;
  const int64_t rows = block.rows;
  const int64_t part = even_part(rows, table.size());
  block.a = table.data();
  block.taps = 1;
  for (int64_t first = 0; first < rows; first += part) {
    block.rows = std::min(part, rows - first);
    for (int64_t r = 0; r < block.rows; ++r) table[r] = a + (first + r) * a_stride;
    multiply(block);
    block.c += part * block.c_stride;
    if (block.finish.addend != nullptr) block.finish.addend += part * block.finish.addend_stride;
  }
}

size_t Product::workspace() const { return std::min(rows, kMostBlockRows) * taps * sizeof(float*); }

void Product::run(const Frame& frame, const Epilogue& epilogue, Locate locate) const {
  const int64_t wanted = ThreadLimit::current() * kTasksPerThread;
  const int64_t width = matrix().panel_columns;
  const int64_t panels = ceil_div(columns, width);
  const bool resident = depth * columns <= kResidentWeights;
  int64_t block_rows =
      resident ? std::clamp(kSmallBlockElements / columns, kSmallBlockRows, kMostBlockRows)
               : kMostBlockRows;
  // Too few panels to share out are made up for by more blocks of rows.
  block_rows = std::clamp(round_up(batches * groups * panels * rows / wanted, kTileRows),
                          kSmallBlockRows / 2, block_rows);
  if (tuned_block_rows > 0) block_rows = std::min(tuned_block_rows, kMostBlockRows);
  block_rows = std::min(round_up(even_part(rows, block_rows), kTileRows), kMostBlockRows);
  const int64_t down = ceil_div(rows, block_rows);
  const int64_t stacks = batches * groups * down;
  const int64_t most_panels = resident || rows <= kTileRows ? panels : kMostBlockPanels;
  const int64_t block_columns =
      width * even_part(panels, std::clamp<int64_t>(stacks * panels / wanted, 1, most_panels));
  const int64_t across = ceil_div(columns, block_columns);

  const bool streams_rows =
      resident && across == 1 && groups == 1 && rows * (depth / taps + columns) > kStreamedElements;

  // Few rows are bound by reading the weights, which costs about as much as eight rows.
  const int64_t work = flops() / rows * (rows + 8) / 32;
  parallel_for(stacks * across, work, [&](int64_t task, int thread) {
    const int64_t stack = task / across;
    const int64_t batch = stack / (groups * down);
    const int64_t group = stack / down % groups;
    const int64_t first = stack % down * block_rows;
    const int64_t top = batch * rows + first;
    const int64_t left = group * columns;
    auto* table = frame.scratch<const float*>(thread);
    Block block{.a = table, .rows = std::min(block_rows, rows - first), .taps = taps};
    block.b = locate(batch, group, first, block.rows, table);
    block.first_column = task % across * block_columns;
    block.last_column = std::min(columns, block.first_column + block_columns);
    block.c = epilogue.result(frame) + top * epilogue.stride() + left;
    block.c_stride = epilogue.stride();
    block.finish = epilogue.finish(frame, top, left);
    block.next = slice(block.b, block.last_column < columns ? block.last_column : 0, 0).data;
    if (streams_rows) fetch_next_rows(block);
    multiply(block);
    epilogue.complete(frame, top, left + block.first_column, block.rows,
                      block.last_column - block.first_column);
  });
}

}  // namespace graphkiln::cpu
