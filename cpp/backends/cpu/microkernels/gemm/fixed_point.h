#pragma once

// Rounds floats to blocks of integers that share a scale. Both operands of a product take this
// form. A block is its scale, perhaps one more word, and its codes.
//
// A `Format` bounds the Euclidean norm of the codes that meet in one sum. By the Cauchy-Schwarz
// inequality that sum then fits its integer, whatever the other operand holds.

#include "backends/cpu/microkernels/functions.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

template <int Bits, int Size, int Header>
struct BlockShape {
  static constexpr int kBits = Bits, kSize = Size, kHeader = Header;
  static constexpr int kPerWord = 32 / Bits, kWords = Size / kPerWord, kAllWords = Header + kWords;
  // A group of `kPerWord` vectors becomes one vector of words, in the first `kSpan` lanes.
  static constexpr int kSpan = kWords < kLanes ? kWords : kLanes, kGroup = kPerWord * kSpan;

  // Short blocks are always whole, so that their loops have a constant length.
  GRAPHKILN_INLINE static int64_t words_in(int64_t count) {
    return Bits == 8 ? kWords : (count + kGroup - 1) / kGroup * kSpan;
  }
  static int64_t row_bytes(int64_t count) {
    const int64_t rest = count % Size;
    return 4 * (count / Size * kAllWords + (rest > 0 ? Header + words_in(rest) : 0));
  }
};

template <class Format, bool IsWeights>
class Rounder {
 public:
  // `rows` of `count` floats, `stride` apart, to dense rows of blocks.
  [[gnu::flatten]] static void round(const float* x, int64_t stride, int64_t rows, int64_t count,
                                     char* to) {
    Block blocks[kLanes];
    int waiting = 0;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t first = 0; first < count; first += Format::kSize) {
        blocks[waiting++] = {x + row * stride + first, least(Format::kSize, count - first), to};
        to += 4 * (Format::kHeader + Format::words_in(blocks[waiting - 1].count));
        if (waiting < kLanes && (row + 1 < rows || first + Format::kSize < count)) continue;
        round_together(blocks, waiting);
        waiting = 0;
      }
    }
  }

 private:
  static constexpr int kPerWord = Format::kPerWord, kSpan = Format::kSpan, kGroup = Format::kGroup;

  struct Block {
    const float* x;
    int64_t count;
    char* to;

    // Calls `body(word, vectors)`, with zeros beyond the end.
    GRAPHKILN_INLINE void for_each_group(auto body) const {
      const auto groups = [&](int64_t end, auto element) __attribute__((always_inline)) {
        for (int64_t first = 0; first < end; first += kGroup) {
          Vec group[kPerWord];
          GRAPHKILN_UNROLL
          for (int i = 0; i < kPerWord; ++i) group[i] = element(first + i * kSpan);
          body(first / kPerWord, group);
        }
      };
      if (count == Format::kSize)
        return groups(Format::kSize, [&](int64_t k) { return load(x + k, kSpan); });
      groups(Format::words_in(count) * kPerWord,
             [&](int64_t k) { return k < count ? load(x + k, least(kSpan, count - k)) : Vec{}; });
    }
  };

  // A block for each lane, so that no scale takes a reduction of its own.
  static void round_together(const Block* blocks, int count) {
    Vec peaks[kLanes] = {};
    Vec squares[2][kLanes] = {};  // of what goes into the low and the high half of each word
    for (int b = 0; b < count; ++b) {
      Vec peak{};
      Vec sums[2] = {};
      blocks[b].for_each_group([&](int64_t, const Vec* x) __attribute__((always_inline)) {
        Vec high{};
        GRAPHKILN_UNROLL
        for (int i = 0; i < kPerWord; ++i) {
          high = i == 0 ? abs(x[0]) : at_least(high, abs(x[i]));
          if (IsWeights && Format::kSumsHalves && i % 2 == 1)
            high = at_least(high, abs(x[i - 1] + x[i]));
          sums[2 * i / kPerWord] += x[i] * x[i];
        }
        peak = at_least(peak, high);
      });
      peaks[b] = peak;
      squares[0][b] = Format::kSumsHalves ? sums[0] : sums[0] + sums[1];
      squares[1][b] = sums[1];
    }
    const Vec peak = fold_each(peaks, at_least);
    Vec square = sum_each(squares[0]);
    if (Format::kSumsHalves) square = larger(square, sum_each(squares[1]));
    const Vec scale = at_least(peak * (1 / Format::kLargest), sqrt(square) * (1 / Format::kNorm));
    const Vec factor = peak > 0 ? 1 / scale : Vec{};
    const IntVec usual = (square < 1e36F) & ((peak > 1e-15F) | (peak == 0));
    for (int b = 0; b < count; ++b) {
      if (usual[b] != 0) {
        write(blocks[b], factor[b], scale[b]);
      } else {
        round_unusual(blocks[b]);
      }
    }
  }

  GRAPHKILN_INLINE static void write(const Block& block, float factor, float scale) {
    constexpr float kShift = kRounder + (IsWeights ? 0 : Format::kOffset);
    char* const to = block.to;
    store_as(to, scale);
    if (Format::kHeader > 1) store_as(to + 4, 0);
    block.for_each_group([&](int64_t word, const Vec* x) __attribute__((always_inline)) {
      WordVec words{};
      GRAPHKILN_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        const auto code = WordVec(x[i] * factor + kShift);
        words |= (code & ((1U << Format::kBits) - 1)) << i * Format::kBits;
      }
      __builtin_memcpy(to + 4 * (Format::kHeader + word), &words, 4 * size_t{kSpan});
    });
  }

  // Squares of these would leave the range of floats. An infinity keeps only its sign, and NaN
  // becomes the scale, so that both reach the results.
  [[gnu::noinline]] static void round_unusual(const Block& block) {
    float peak = 0;
    for (int64_t k = 0; k < block.count && peak == peak; ++k)
      peak = __builtin_fabsf(block.x[k]) <= peak ? peak : __builtin_fabsf(block.x[k]);
    const float unit = !(peak < INFINITY) ? peak : peak > 1 ? 0x1p80F : 0x1p-100F;
    float tame[Format::kSize];
    for (int64_t k = 0; k < block.count; ++k) {
      const float x = block.x[k];
      tame[k] = peak < INFINITY ? x / unit : x == INFINITY ? 1 : x == -INFINITY ? -1 : 0;
    }
    round(tame, 0, 1, block.count, block.to);
    store_as(block.to, load_as<float>(block.to) * unit);
  }
};

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
