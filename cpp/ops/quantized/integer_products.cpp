// Matrix products and convolutions of 8-bit integers, with exact 32-bit sums.

#include <algorithm>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/math/matrices.h"
#include "ops/nn/sweep.h"
#include "ops/support/operands.h"

namespace graphkiln {
namespace {

// Rows are padded with zeros to a multiple of this, so that sums along them vectorize.
constexpr int64_t kLanes = 8;
constexpr int64_t kTile = 32;

// Writes the product of each of `rows` rows of `a` with each of `columns` rows of `b`. A sum that
// leaves 32 bits wraps.
void multiply_rows(const int16_t* a, int64_t rows, const int16_t* b, int64_t columns, int64_t depth,
                   int32_t* y, int64_t y_stride) {
  depth = depth / kLanes * kLanes;  // no change, but now the compiler knows
  for (int64_t m = 0; m < rows; ++m) {
    check_cancelled_before(columns * depth);
    for (int64_t n = 0; n < columns; ++n) {
      uint32_t sum = 0;
      for (int64_t k = 0; k < depth; ++k) sum += a[m * depth + k] * b[n * depth + k];
      y[m * y_stride + n] = static_cast<int32_t>(sum);
    }
  }
}

// The elements of `x` that `layout` picks, less those of `zero` that `zero_layout` picks, in padded
// rows.
Tensor centered(const Tensor& x, const Layout& layout, const Tensor& zero,
                const Layout& zero_layout) {
  const size_t last = layout.rank() - 1;
  const int64_t depth = layout.shape[last];
  Shape shape = layout.shape;
  shape[last] = round_up(depth, kLanes);
  Tensor result = Tensor::zeros(DType::Int16, shape);
  if (depth == 0) return result;
  dispatch<int8_t, uint8_t>(x.dtype, [&]<class T>() {
    parallel_ranges(layout.count() / depth, depth, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* from = x.as<T>() + offset_of(layout, row, last);
        const int shift = zero.as<T>()[offset_of(zero_layout, row, last)];
        int16_t* to = result.as<int16_t>() + row * shape[last];
        for (int64_t k = 0; k < depth; ++k)
          to[k] = static_cast<int16_t>(from[k * layout.strides[last]] - shift);
      }
    });
  });
  return result;
}

// The zero point of input 0 or 1.
Tensor zero_point(const Call& call, size_t operand) {
  return call.has(operand + 2) ? call.in(operand + 2) : Tensor::zeros(call.in(operand).dtype, {});
}

void check_types(Inference& rule) {
  rule.set_type(0, DType::Int32);
  for (size_t operand = 0; operand < 2; ++operand) {
    const DType dtype = rule.dtype(operand);
    require(dtype == DType::Int8 || dtype == DType::UInt8 || dtype == DType::Undefined,
            "its input ", operand, " cannot have type ", dtype);
    rule.expect_same_types(operand, operand + 2);
  }
}

// A vector stands for one row on the left, and for one column on the right.
template <class Sizes>
Sizes as_matrices(Sizes shape, size_t operand) {
  if (shape.size() == 1) shape.insert(operand == 0 ? shape.begin() : shape.end(), 1);
  return shape;
}

// The zero points of the left operand belong to its rows, even when they come as a vector.
template <class Sizes>
Sizes as_zero_points(Sizes shape, size_t operand) {
  if (shape.size() == 1) shape.insert(operand == 0 ? shape.end() : shape.begin(), 1);
  return shape;
}

void check_zero_points(Inference& rule, size_t operand) {
  if (!rule.has(operand + 2)) return;
  Dims lines = as_matrices(rule.shape(operand), operand);
  lines[lines.size() - 1 - operand] = 1;
  const Dims zeros = as_zero_points(rule.shape(operand + 2), operand);
  const auto fits = [](const Dim& zero, const Dim& line) {
    return !differ(zero, 1) || !differ(zero, line);
  };
  require(zeros.size() <= lines.size() &&
              std::equal(zeros.rbegin(), zeros.rend(), lines.rbegin(), fits),
          "a zero point of shape ", rule.shape(operand + 2), " does not fit an input of shape ",
          rule.shape(operand));
}

void infer_matmul_integer(Inference& rule) {
  check_types(rule);
  infer_product_shape(rule);
  check_zero_points(rule, 0);
  check_zero_points(rule, 1);
}

// An operand less its zero points, with the summed axis last.
Tensor centered_operand(const Call& call, size_t operand) {
  const Tensor zero = zero_point(call, operand);
  Layout layout = Layout::dense(as_matrices(call.in(operand).shape, operand));
  Layout zero_layout = Layout::dense(as_zero_points(zero.shape, operand)).broadcast(layout.shape);
  if (operand == 1) {
    for (Ints* axes : {&layout.shape, &layout.strides, &zero_layout.shape, &zero_layout.strides})
      std::iter_swap(axes->end() - 2, axes->end() - 1);
  }
  return centered(call.in(operand), layout, zero, zero_layout);
}

void matmul_integer(Call& call) {
  const Tensor a = centered_operand(call, 0);
  const Tensor b = centered_operand(call, 1);
  const int64_t rows = a.shape[a.rank() - 2];
  const int64_t columns = b.shape[b.rank() - 2];
  const int64_t depth = a.shape.back();
  const size_t batch_axes = std::max(a.rank(), b.rank()) - 2;
  const auto batched = [&](const Tensor& operand) {
    Shape shape = call.out().shape;
    shape.resize(batch_axes);
    shape.insert(shape.end(), operand.shape.end() - 2, operand.shape.end());
    return operand.layout().broadcast(shape);
  };
  const Layout a_layout = batched(a);
  const Layout b_layout = batched(b);
  const int64_t tiles = ceil_div(columns, kTile);
  const int64_t batches = call.out().count() / (rows * columns);
  parallel_for(batches * tiles, call.out().count() * depth, [&](int64_t task, int) {
    const int64_t batch = task / tiles;
    const int64_t first = task % tiles * kTile;
    multiply_rows(a.as<int16_t>() + offset_of(a_layout, batch, batch_axes), rows,
                  b.as<int16_t>() + offset_of(b_layout, batch, batch_axes) + first * depth,
                  std::min(kTile, columns - first), depth,
                  call.out().as<int32_t>() + batch * rows * columns + first, columns);
  });
}

void infer_conv_integer(Inference& rule) {
  require(!rule.attributes.flag("ceil_mode"), "it cannot have a ceil_mode");
  check_types(rule);
  const Dims& x = image_shape(rule);
  const Dims& w = rule.shape(1, x.size());
  const int64_t groups = rule.attributes.integer("group", 1);
  require(groups > 0 && !differ(x[1], w[1] * groups) && !differ(w[0] / groups * groups, w[0]),
          "weights of shape ", w, " in ", groups, " groups do not fit an input of shape ", x);
  rule.set_shape(windowed_shape(
      x[0], w[0], slide(rule.attributes, std::span(x).subspan(2), std::span(w).subspan(2))));
  require(!rule.has(2) || !differ(product(rule.shape(2)), 1),
          "its input needs a single zero point");
  const Dim zeros = rule.has(3) ? product(rule.shape(3)) : 1;
  require(!differ(zeros, 1) || !differ(zeros, w[0]), "it has ", zeros, " zero points for ", w[0],
          " filters");
}

void conv_integer(Call& call) {
  const Tensor x = converted(call.in(0), DType::Int16);
  const Tensor& w = call.in(1);
  const ConvGeometry conv = conv_geometry(call.attributes, x.shape, w.shape);
  const Sweep sweep(conv.axes);
  const int64_t x_zero = zero_point(call, 0).to_int();
  const Tensor w_zero = zero_point(call, 1);
  const Shape matrix{w.shape[0], conv.channels * sweep.taps};
  const Tensor weights = centered(w, Layout::dense(matrix), w_zero,
                                  Layout::dense({w_zero.count(), 1}).broadcast(matrix));
  const int64_t depth = weights.shape[1];
  const auto body = [&](int64_t image, const Sweep::Tile& tile) {
    const int64_t width = tile.end - tile.begin;
    std::vector<int16_t> patches(width * depth);
    const int16_t* plane = x.as<int16_t>() + image * conv.channels * sweep.inputs;
    for (int64_t c = 0; c < conv.channels; ++c, plane += sweep.inputs) {
      for (const auto& [tap, output, input, count] : tile.runs) {
        int16_t* to = &patches[(output - tile.begin) * depth + c * sweep.taps + tap];
        for (int64_t i = 0; i < count; ++i)
          to[i * depth] = static_cast<int16_t>(plane[input + i * sweep.step] - x_zero);
      }
    }
    multiply_rows(weights.as<int16_t>() + image % conv.groups * conv.filters * depth, conv.filters,
                  patches.data(), width, depth,
                  call.out().as<int32_t>() + image * conv.filters * sweep.outputs + tile.begin,
                  sweep.outputs);
  };
  sweep.for_each_tile(conv.batch * conv.groups, kTile, conv.channels, conv.filters, body);
}

const Operators registered{
    {.name = "MatMulInteger",
     .inputs = {2, 4},
     .types = Integers,
     .infer = infer_matmul_integer,
     .kernel = matmul_integer},
    {.name = "ConvInteger",
     .inputs = {2, 4},
     .types = Integers,
     .infer = infer_conv_integer,
     .kernel = conv_integer},
};

}  // namespace
}  // namespace graphkiln
