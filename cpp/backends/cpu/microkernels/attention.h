#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

// The most keys that a block of queries takes at once.
constexpr int64_t kKeyTile = 96;
// Fewer rows than this leave a panel's lanes idle.
constexpr int64_t kLeastPanelRows = 8;
// The widest heads that go to fixed point.
constexpr int64_t kMostRoundedWidth = 128;

struct KeyRange {
  int64_t begin, end;
};

// Rows of contiguous elements.
struct FloatRows {
  const float* data;
  int64_t stride;
};

struct QueryRow {
  const float *query, *bias;  // the bias has an element per key, or is null in all rows
  KeyRange seen;
  // The results: the highest score, the sum of e^(score - top), and the values weighted by those.
  float top, total;
  float* sums;
};

// Queries that share their keys and values.
struct QueryBlock {
  QueryRow* rows;
  int64_t count, key_width, value_width;
  float scale, softcap;
  float fill;  // a bias this low replaces the score; NaN if none does
  // For whole panels: kKeyTile floats for each row of one, then `row_floats` for each row of all.
  // Those hold a query, its sums, top and total, and if it is rounded the query once more.
  int64_t row_floats;
  float* scratch;
};

// Memory to prefetch.
struct Ahead {
  const char* at;
  int64_t bytes;
};

struct KeyTile {
  KeyRange range;
  FloatRows keys, values;  // from the start of the range on
  Ahead next_keys, next_values;
};

struct AttentionRoutines {
  // An online softmax: it rescales its sums whenever a tile brings a higher score.
  struct Kernel {
    int64_t tile;  // the keys that it likes to take at once, a divisor of kKeyTile
    void (*start)(const QueryBlock&);
    void (*add)(const QueryBlock&, const KeyTile&);
    void (*finish)(const QueryBlock&);
  };
  // `panels` has a query in each lane, so it packs neither keys nor values. `rows` is for blocks
  // of fewer than kLeastPanelRows.
  Kernel panels, rows;
  Kernel rounded, rounded_vnni;  // `panels` in 16-bit fixed point, where that is faster
  int64_t panel;                 // in rows

  // Cuts from both ends of `range` the keys whose bias is at most `low`. Returns their highest.
  float (*trim)(const float* bias, float low, KeyRange& range);
  // The largest magnitude, or NaN if there is one.
  float (*largest)(FloatRows x, int64_t rows, int64_t width);
  // y += x * factor
  void (*accumulate)(const float* x, float factor, float* y, int64_t count);
};

}  // namespace graphkiln::cpu
