#pragma once

#include "backends/cpu/processor.h"
#include "backends/cpu/registry.h"
#include "optimizer/engine/options.h"

namespace graphkiln::cpu {

// A number of floats, up to whole vectors.
inline int64_t padded(int64_t count) {
  return round_up(count, micro_kernel(Operands::F32xF32).lanes);
}

inline bool is_rounded(Operands operands) {
  return operands == Operands::Rounded16 || operands == Operands::Rounded8;
}

inline bool is_paired(Operands operands) {
  return operands >= Operands::PairedF32 && operands <= Operands::PairedF16;
}

// `total` in equal parts of at most `most`.
inline int64_t even_part(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

// How the depth is cut into slices. One takes several whole taps, or part of one.
struct Slicing {
  struct Slice {
    int64_t index, tap, offset, taps, depth;
    int64_t steps() const { return taps * depth; }
  };

  Slicing(const Panels& panels, int64_t most_depth);
  int64_t count() const { return ceil_div(taps_, slice_taps_) * parts_; }
  // The one that starts at this step.
  Slice at(int64_t first) const {
    const int64_t tap = first / tap_depth_;
    const int64_t offset = first % tap_depth_;
    return {tap / slice_taps_ * parts_ + offset / part_depth_, tap, offset,
            std::min(slice_taps_, taps_ - tap), std::min(part_depth_, tap_depth_ - offset)};
  }

 private:
  int64_t taps_, tap_depth_, slice_taps_, part_depth_, parts_;
};

// What `balance` has noted of a slice of a panel.
inline const float* balance_of(const Panels& p, int64_t panel, int64_t slice) {
  const int64_t later = ceil_div(p.columns, p.kernel->columns) - panel;
  return reinterpret_cast<const float*>(p.data + p.bytes) +
         (slice - later * p.slices) * kBalanceFloats;
}

// Completes a matrix's description with the micro-kernel for these operands, and its sizes.
Panels panels_for(Operands operands, Panels matrix);
inline Panels float_panels(int64_t depth, int64_t columns) {
  return panels_for(Operands::F32xF32, {depth, columns});
}

// Packs the matrices that lie in the last two axes of `layout`, whose elements have `size` bytes.
// `source` is at the first of them, and lacks the strides.
void pack(const Panels& panels, PanelSource source, const Layout& layout, size_t size, void* to);
// The same into a tensor of weights.
Tensor packed(const Panels& panels, const PanelSource& source, const Layout& layout, size_t size);
// The same for floats as a step, for operands that are not constant.
View pack_in_run(Binder& binder, const View& matrices, int64_t taps = 1);

// A column of the plain matrix.
void unpack_column(const Panels& panels, int64_t column, float* to);

// The parameters of a node with packed weights.
struct Packing {
  Shape shape;  // of the plain weights; empty if they are not packed
  Operands operands = Operands::F32xF32;
  // For codes, as in `Panels`.
  int64_t block = 0;
  bool real_zeros = false, symmetric = false, narrow_scales = false;
  int64_t codebook = 0;  // MatMulBnb4's `quant_type`

  void parameters(Parameters p);
  // Those of a shape that is depth by columns.
  Panels panels() const;
  // Checks the shape, which padding must not overflow, and that the operands are of these.
  void check(std::initializer_list<Operands> allowed = {Operands::F32xF32, Operands::F32xBF16,
                                                        Operands::F32xF16, Operands::Rounded16,
                                                        Operands::Rounded8}) const;
  // The same for a node that runs a `Gemm`, which can also pack rows.
  void check_for_gemm() const { is_paired(operands) ? check({operands}) : check(); }
};

// Packs float32 weights for the fastest kernel that `precision` allows, and says which in
// `operands`. They are stored in 16 bits anyway if that changes none of them. Only a `Gemm` can
// run paired ones.
Tensor pack_floats(const Tensor& weights, const Layout& layout, Precision precision,
                   Operands& operands, int64_t taps = 1, bool for_gemm = false);

// Whether storing these floats as float16 or bfloat16 changes none of them.
bool is_exact_in(DType narrow_type, const Tensor& weights);

// Checks that an input is a constant of this type and shape.
void expect_constant(Inference& rule, size_t input, DType dtype, const Shape& shape);
// The same for so many packed matrices.
void expect_packed(Inference& rule, size_t input, const Panels& panels, int64_t matrices = 1);

}  // namespace graphkiln::cpu
