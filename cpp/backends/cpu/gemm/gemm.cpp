#include "backends/cpu/gemm/gemm.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/system/cancellation.h"
#include "base/system/memory.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kMostBlockRows = 288, kSmallBlockRows = 48, kSmallBlockElements = 4096;
constexpr int64_t kLeastPairedRows = 56;
constexpr int64_t kMostBlockPanels = 2, kMostQuickPanels = 16;
constexpr int64_t kTasksPerThread = 6, kRowTaskBytes = 1 << 20;
// How far ahead, in bytes, weights that are used only once are fetched.
constexpr int64_t kStreamAhead = 2048;

// The depth of a slice, at which a cache line of each of its rows fills the first level.
int64_t slice_depth(const Panels& b) {
  return b.is_paired() ? kPairedDepth : std::clamp<int64_t>(caches().l1 / 512, 32, 96) * 8;
}

// For weights that come from memory. Zen 4 fetches ahead best for a single stream, though codes
// need a second to hide their longer sums.
int64_t row_streams([[maybe_unused]] const MicroKernel& kernel) {
#ifdef __x86_64__
  if (kernel.isa == Isa::Avx512 && __builtin_cpu_is("amd")) return kernel.accumulates ? 1 : 2;
#endif
  return Streams::kMost;
}

// A tile may read one row beyond the last.
int64_t packed_floats(int64_t rows) { return (rows + 1) * kPackedRowFloats; }

// Has a block of whole rows of floats fetch the inputs and outputs that follow its own.
Prefetch next_rows_of(const Block& block) {
  const Panels& b = block.b;
  const int64_t tiles =
      ceil_div(b.columns, b.kernel->columns) * ceil_div(block.rows, b.kernel->rows);
  const auto after = [&](const void* start, int64_t bytes) -> Prefetch::Stream {
    return {static_cast<const char*>(start) + bytes,
            std::min<int64_t>(ceil_div(2 * bytes, tiles * b.steps), kAlignment)};
  };
  // The last tap reads the rows not seen before. Padding among them only misleads the fetch.
  const void* const* newest = block.a + (b.taps - 1) * block.rows;
  const auto address = [&](int64_t row) { return reinterpret_cast<intptr_t>(newest[row]); };
  const int64_t step =
      block.rows > 1 ? std::clamp<int64_t>(address(1) - address(0), 0, 4 * b.steps) : 0;
  const bool adds = block.post_ops.addend != nullptr && block.post_ops.addend_stride == b.columns;
  return {after(newest[0], block.rows * step),
          after(adds ? block.post_ops.addend : block.c, 4 * block.rows * b.columns)};
}

// The rows that a thread packed last.
struct KeptRows {
  int64_t stack = -1;
  Block::Slices slices;
};

// How products of `rows` each are cut into tasks.
struct Blocking {
  int64_t rows, columns, down, across;
  bool widens, fetches_rows;
  bool keeps_rows = false;  // packed, for the thread's next task

  Blocking(const Panels& b, int64_t products, int64_t all_rows, int64_t tuned_rows) {
    const MicroKernel& kernel = *b.kernel;
    const int64_t tile = all_rows > kernel.most_direct_rows && !b.is_paired()
                             ? micro_kernel(Operands::F32xF32).rows
                             : kernel.rows;
    // One row needs long tasks, since memory takes a while to get up to speed on each.
    const int64_t threads = run_context().threads;
    const int64_t wanted =
        all_rows > 1 ? threads * kTasksPerThread * (b.is_paired() ? 2 : 1)
                     : threads * std::clamp<int64_t>(products * b.bytes / threads / kRowTaskBytes,
                                                     1, kTasksPerThread);
    const int64_t panels = ceil_div(b.columns, kernel.columns);
    // Small weights stay in the second level from block to block. Otherwise a slice of the rows
    // does.
    const int64_t element =
        kernel.widen != nullptr || kernel.accumulates ? 4 : 1;  // bytes, in the rows
    const bool resident = b.steps * b.columns * element <= caches().l2 / 2;
    // Sums of rounded rows are so quick that a block must be wide, to store whole runs of lines.
    const bool is_quick = kernel.round_rows != nullptr;
    const int64_t most = is_quick ? kSmallBlockRows * (element == 1 ? 1 : 2)
                         : b.is_paired()
                             ? std::clamp(caches().l2 / (6 * b.slices * kPackedRowFloats),
                                          kLeastPairedRows, 2 * kSmallBlockRows)
                             : std::clamp(caches().l2 / (4 * slice_depth(b)), kSmallBlockRows,
                                          kMostBlockRows - tile);
    rows = resident
               ? std::min(std::max(kSmallBlockElements / b.columns, kSmallBlockRows) * 4 / element,
                          most)
               : most;
    // Too few panels to share out are made up for by more blocks of rows. Products of bytes prefer
    // that, since neighbouring panels' results share cache lines.
    const int64_t shared = element == 1 && resident ? 1 : panels;
    rows = std::clamp(round_up(products * shared * all_rows / wanted, tile),
                      b.is_paired() && !resident ? kLeastPairedRows : kSmallBlockRows / 2, rows);
    if (tuned_rows > 0) rows = std::clamp(tuned_rows, tile, kMostBlockRows - tile);
    rows = std::min(round_up(even_part(all_rows, rows), tile), all_rows);
    down = ceil_div(all_rows, rows);
    keeps_rows = b.is_paired() && b.slices <= Block::kMostKept &&
                 4 * packed_floats(rows) * b.slices <= caches().l2;
    const int64_t most_panels = resident || all_rows <= kSmallBlockRows / 8  ? panels
                                : is_quick || (b.is_paired() && !keeps_rows) ? kMostQuickPanels
                                                                             : kMostBlockPanels;
    const int64_t share =
        all_rows > 1 ? products * down * panels / wanted : ceil_div(products * panels, wanted);
    columns = kernel.columns * even_part(panels, std::clamp<int64_t>(share, 1, most_panels));
    across = ceil_div(b.columns, columns);
    widens = rows > kernel.most_direct_rows;
    fetches_rows = resident && kernel.accumulates && across == 1 &&
                   4 * all_rows * (b.steps / b.taps + b.columns) > caches().l3 / 4;
  }
};

}  // namespace

int64_t widened_floats(const Panels& b) { return slice_depth(b) * b.kernel->columns; }

void multiply(const Block& block) {
  const Panels& b = block.b;
  const MicroKernel& kernel = *b.kernel;
  const MicroKernel& tiler =
      block.widened == nullptr
          ? kernel
          : micro_kernel(b.is_paired() ? Operands::PairedF32 : Operands::F32xF32);
  const int64_t most_depth = tiler.accumulates ? slice_depth(b) : b.steps;
  const Slicing slicing(b, most_depth);
  const int64_t tile_count = ceil_div(block.rows, tiler.rows);

  std::array<int32_t, kMostBlockRows> row_sums;
  const bool sums_rows = b.has_zeros && kernel.sum_rows != nullptr;
  if (sums_rows) kernel.sum_rows(b, block.a, block.rows, row_sums.data());
  Prefetch next_rows = block.next_rows;
  Prefetch next_weights;
  Tiles tiles{.rows = block.rows,
              .panels = &b,
              .c = block.c,
              .c_stride = block.c_stride,
              .row_sums = sums_rows ? row_sums.data() : nullptr,
              .prefetch = next_rows.now.at != nullptr ? &next_rows : &next_weights};

  const auto width_of = [&](int64_t panel) {
    return std::min(kernel.columns,
                    (b.columns - panel * kernel.columns + kernel.lanes - 1) & -kernel.lanes);
  };
  const auto stride_of = [&](int64_t panel) { return b.stride != 0 ? b.stride : width_of(panel); };
  const auto slice_at = [&](int64_t panel, int64_t first) {
    return b.data + panel * b.panel_bytes + first * stride_of(panel) * kernel.weight_bits / 8;
  };
  int64_t first_panel = block.first_column / kernel.columns;
  const int64_t last_panel = ceil_div(block.last_column, kernel.columns);

  int64_t slice_index = 0;
  bool is_packed = false;
  // Gives a paired kernel what else it needs. A slice that is summed plainly needs no packed rows.
  const auto pair_with = [&](int64_t panel) {
    if (!b.is_paired()) return;
    tiles.balance = balance_of(b, panel, slice_index);
    if (is_packed || (block.rows > 1 && std::isnan(tiles.balance[0]))) return;
    float* to = block.packed;
    if (block.kept != nullptr) {
      to += slice_index * packed_floats(block.rows);
      is_packed = block.kept->test(slice_index);
      block.kept->set(slice_index);
    }
    if (!std::exchange(is_packed, true)) kernel.pack_rows(tiles, to);
    tiles.packed = to;
  };
  // Sets `tiles` to the slice from this depth on, and returns where that ends.
  const auto take_slice = [&](int64_t first) {
    check_cancelled_before(b.steps / 256);
    const Slicing::Slice slice = slicing.at(first);
    slice_index = slice.index;
    tiles.a = block.a + slice.tap * block.rows;
    tiles.a_offset = slice.offset;
    tiles.taps = slice.taps;
    tiles.depth = slice.depth;
    is_packed = false;
    const int64_t end = first + slice.steps();
    tiles.post_ops = first == 0 ? block.post_ops
                                : PostOps{.addend = static_cast<float*>(block.c),
                                          .addend_stride = block.c_stride};
    tiles.post_ops.low = end == b.steps ? block.post_ops.low : -INFINITY;
    tiles.post_ops.high = end == b.steps ? block.post_ops.high : INFINITY;
    return end;
  };
  const auto run_slice = [&](int64_t panel, int64_t first, int64_t end) {
    const int64_t left = panel * kernel.columns;
    const int64_t columns = std::min(kernel.columns, block.last_column - left);
    const char* weights = slice_at(panel, first);
    // Between them, several tiles fetch the slice that comes next. One alone runs ahead of itself.
    const int64_t step = width_of(panel) * kernel.weight_bits * kernel.depth_step / 8;
    const char* next = panel + 1 < last_panel ? slice_at(panel + 1, first)
                       : end < b.steps        ? slice_at(first_panel, end)
                                              : static_cast<const char*>(block.next);
    next_weights.now =
        tile_count == 1 ? Prefetch::Stream{weights + kStreamAhead, step}
        : next == nullptr
            ? Prefetch::Stream{weights, 0}
            : Prefetch::Stream{next, std::min<int64_t>(ceil_div(step, tile_count), kAlignment)};
    pair_with(panel);
    tiles.b_stride = block.widened != nullptr ? kernel.columns : stride_of(panel);
    if (block.widened != nullptr) {
      kernel.widen(b, slice_at(panel, 0), columns, first, end - first, block.widened);
      weights = reinterpret_cast<const char*>(block.widened);
    }
    for (int64_t done = 0; done < columns; done += tiler.columns) {
      tiles.b = weights + done * sizeof(float);
      tiles.column = left + done;
      tiles.columns = std::min(tiler.columns, columns - done);
      tiler.multiply(tiles);
    }
  };

  if (block.rows == 1 && &tiler == &kernel && kernel.multiply_row != nullptr && b.taps == 1 &&
      b.stride == 0) {
    // Each stream reads its own run of panels from end to end.
    const int64_t full = block.last_column / kernel.columns - first_panel;
    const int64_t apart = ceil_div(full, block.streams);
    tiles.columns = kernel.columns;
    for (int64_t i = 0; i < apart; ++i) {
      tiles.column = (first_panel + i) * kernel.columns;
      for (int64_t first = 0, end = 0; first < b.steps; first = end) {
        end = take_slice(first);
        tiles.b = slice_at(first_panel + i, first);
        pair_with(first_panel + i);
        kernel.multiply_row(tiles, {ceil_div(full - i, apart), apart});
      }
    }
    first_panel += full;
  }
  if (tile_count == 1 && most_depth < b.steps) {
    // Nothing is reused, so read the weights in the order in which they lie.
    for (int64_t panel = first_panel; panel < last_panel; ++panel) {
      for (int64_t first = 0, end = 0; first < b.steps; first = end)
        run_slice(panel, first, end = take_slice(first));
    }
    return;
  }
  for (int64_t first = 0, end = 0; first < b.steps; first = end) {
    end = take_slice(first);
    for (int64_t panel = first_panel; panel < last_panel; ++panel) run_slice(panel, first, end);
  }
}

void multiply(const float* a, int64_t a_stride, Block block) {
  std::array<const void*, 96> table;
  const int64_t rows = block.rows;
  const int64_t part = even_part(rows, table.size());
  block.a = table.data();
  for (int64_t first = 0; first < rows; first += part) {
    block.rows = std::min(part, rows - first);
    for (int64_t r = 0; r < block.rows; ++r) table[r] = a + (first + r) * a_stride;
    multiply(block);
    block.c = static_cast<float*>(block.c) + part * block.c_stride;
  }
}

GemmRows matrix_rows(const View& x, Layout rows) {
  coalesce({&rows, 1});
  return {x,
          {},
          [rows, size = static_cast<int64_t>(size_of(x.dtype))](const char* start, const void*,
                                                                int64_t, int64_t first,
                                                                int64_t count, const void** table) {
            for (int64_t r = 0; r < count; ++r)
              table[r] = start + offset_of(rows, first + r, rows.rank()) * size;
          }};
}

GemmRows matrix_rows(const View& x) {
  return matrix_rows(
      x, {{x.shape.begin(), x.shape.end() - 1}, {x.strides.begin(), x.strides.end() - 1}});
}

void Gemm::emit(Binder& binder) && {
  const int64_t products = batches.count() * groups;
  const int64_t rows = count_of(result.shape) / (products * panels.columns);
  Blocking blocks(panels, products, rows, binder.attributes().integer("block_rows", 0));
  blocks.fetches_rows &= groups == 1;
  const int64_t widened = blocks.widens ? widened_floats(panels) : 0;
  const int64_t packed = panels.is_paired() ? packed_floats(blocks.rows) : 0;
  const int64_t slice_bytes = 4 * (widened + packed * (blocks.keeps_rows ? panels.slices : 1));
  Launch launch{.kernel = name,
                .micro_kernel = panels.kernel->name,
                .reads = {a.x, a.padding, b},
                .workspace = slice_bytes + blocks.rows * panels.taps * sizeof(void*),
                .flops = work_of({2, products, rows, panels.depth, panels.columns})};
  for (const GemmRows& source : more) launch.reads.push_back(source.x);
  // Few rows are bound by reading the weights, which costs about as much as eight rows.
  const int64_t work =
      work_of({products, rows + 8, panels.steps, panels.columns}) / panels.kernel->speed;
  result.columns = groups * panels.columns;
  const Epilogue epilogue(binder, launch, result);
  launch.run = [=, locate = std::move(a.locate), more = std::move(more), panels = panels,
                batches = std::move(batches), groups = groups](const Frame& frame) {
    std::vector<KeptRows> kept(blocks.keeps_rows ? run_context().threads : 0);
    parallel_for(products * blocks.down * blocks.across, work, [&](int64_t task, int thread) {
      const int64_t stack = task / blocks.across;
      const int64_t batch = stack / (groups * blocks.down);
      const int64_t group = stack / blocks.down % groups;
      const int64_t first = stack % blocks.down * blocks.rows;
      const int64_t top = batch * rows + first;
      const int64_t left = group * panels.columns;
      const int64_t column = task % blocks.across * blocks.columns;
      auto* table = reinterpret_cast<const void**>(frame.scratch<char>(thread) + slice_bytes);
      Block block{.a = table,
                  .rows = std::min(blocks.rows, rows - first),
                  .b = panels.nth(frame.at(2), offset_of(batches, batch, batches.rank()) + group),
                  .first_column = column,
                  .last_column = std::min(panels.columns, column + blocks.columns),
                  .c = epilogue.result(frame, top, left),
                  .c_stride = epilogue.stride(),
                  .post_ops = epilogue.post_ops(frame, top, left),
                  .widened = blocks.widens ? frame.scratch(thread) : nullptr,
                  .packed = frame.scratch(thread) + widened};
      if (blocks.keeps_rows) {
        block.kept = &kept[thread].slices;
        if (std::exchange(kept[thread].stack, stack) != stack) block.kept->reset();
      }
      locate(frame.at<char>(0), frame.at(1), group, top, block.rows, table);
      for (size_t i = 0; i < more.size(); ++i)
        more[i].locate(frame.at<char>(3 + i), nullptr, 0, top, block.rows,
                       table + (i + 1) * block.rows);
      const int64_t next = block.last_column < panels.columns ? block.last_column : 0;
      block.next = block.b.data + next / panels.kernel->columns * panels.panel_bytes;
      block.streams = row_streams(*panels.kernel);
      if (blocks.fetches_rows) block.next_rows = next_rows_of(block);
      multiply(block);
      epilogue.complete(frame, top, left + column, block.rows, block.last_column - column);
    });
  };
  epilogue.emit(binder, std::move(launch));
}

}  // namespace graphkiln::cpu
