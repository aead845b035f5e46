// Operators that repeat or regroup blocks of elements. Each is a strided copy over split axes.

#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/choice.h"

namespace graphkiln {
namespace {

void infer_tile(Inference& rule) {
  Dims shape = rule.shape(0);
  rule.set_shape(unknown_dims(shape.size()));
  const Dims repeats = rule.elements(1);
  require(repeats.size() == shape.size(), "cannot repeat shape ", shape, " by ", repeats);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    require(!repeats[axis].is_constant() || repeats[axis].value() >= 0, "cannot repeat by ",
            repeats);
    shape[axis] = shape[axis] * repeats[axis];
  }
  rule.set_shape(std::move(shape));
}

void tile(Call& call) {
  const Tensor& x = call.in(0);
  const Ints strides = dense_strides(x.shape);
  Layout source;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    source.shape.insert(source.shape.end(),
                        {call.out().shape[axis] / x.shape[axis], x.shape[axis]});
    source.strides.insert(source.strides.end(), {0, strides[axis]});
  }
  StridedCopy(x.dtype, source, Layout::dense(source.shape))(x.data, call.out().data);
}

bool is_channel_first(const Attributes& attributes) {
  return choice<bool>(attributes, "mode", {"DCR", "CRD"});
}

int64_t block_size(const Attributes& attributes) {
  const int64_t size = attributes.get<int64_t>("blocksize");
  require(size > 0 && size <= INT32_MAX, "its blocksize ", size, " is out of range");
  return size;
}

template <bool ToSpace>
void infer_regrouped(Inference& rule) {
  rule.set_shape(unknown_dims(4));
  is_channel_first(rule.attributes);
  const int64_t block = block_size(rule.attributes);
  const Dims& x = rule.shape(0, 4);
  const auto divided = [&](const Dim& size, int64_t parts) {
    require(!differ(size / parts * parts, size), "shape ", x, " does not divide into blocks of ",
            block);
    return size / parts;
  };
  if constexpr (ToSpace) {
    rule.set_shape({x[0], divided(x[1], block * block), x[2] * block, x[3] * block});
  } else {
    rule.set_shape({x[0], x[1] * (block * block), divided(x[2], block), divided(x[3], block)});
  }
}

template <bool ToSpace>
void regroup(Call& call) {
  const int64_t block = block_size(call.attributes);
  const Shape& deep = (ToSpace ? call.in(0) : call.out()).shape;
  // Both sides as batch, channel, row, row in the block, column, column in the block.
  Layout space =
      Layout::dense({deep[0], deep[1] / (block * block), deep[2], block, deep[3], block});
  Layout depth =
      Layout::dense(space.shape, is_channel_first(call.attributes) ? Ints{0, 1, 3, 5, 2, 4}
                                                                   : Ints{0, 3, 5, 1, 2, 4});
  // One copy per column of the block keeps the inner loop long.
  space.shape.back() = depth.shape.back() = 1;
  for (int64_t column = 0; column < block; ++column) {
    space.offset = column;
    depth.offset = column * depth.strides.back();
    StridedCopy(call.in(0).dtype, ToSpace ? depth : space, ToSpace ? space : depth)(
        call.in(0).data, call.out().data);
  }
}

const Operators registered{
    {.name = "Tile", .inputs = {2}, .since = 6, .infer = infer_tile, .kernel = tile},
    {.name = "DepthToSpace", .infer = infer_regrouped<true>, .kernel = regroup<true>},
    {.name = "SpaceToDepth", .infer = infer_regrouped<false>, .kernel = regroup<false>},
};

}  // namespace
}  // namespace graphkiln
