#include "ops/support/builder_helpers.h"

namespace graphkiln::helpers {

void expect_rank(const Value* x, size_t rank, std::string_view name) {
  require(x != nullptr, "its ", name, " is missing");
  if (const auto& shape = x->fact.shape)
    require(shape->size() == rank, "its ", name, " has shape ", *shape, ", but needs ", rank,
            " axes");
}

int64_t count_attribute(const Builder& b, std::string_view name) {
  const int64_t count = b.attributes.get<int64_t>(name);
  require(count > 0 && count <= INT32_MAX, "attribute ", name, " is out of range: ", count);
  return count;
}

Value* length(Builder& b, Value* x, int64_t axis) {
  return b.op("Shape", {x}, {{"start", axis}, {"end", axis == -1 ? INT64_MAX : axis + 1}});
}

Value* compute(Builder& b, const char* type, Size left, Size right) {
  return b.op(type, {left.in(b), right.in(b)});
}

Value* reshape(Builder& b, Value* x, std::initializer_list<Size> shape) {
  Values sizes;
  for (const Size& size : shape) sizes.push_back(size.in(b));
  Value* target = sizes.empty() ? b.ints({}) : concat(b, std::move(sizes), 0);
  return b.op("Reshape", {x, target}, {{"allowzero", int64_t{1}}});
}

Value* unsqueeze(Builder& b, Value* x, const Ints& axes) {
  return axes.empty() ? x : b.op("Unsqueeze", {x, b.ints(axes)});
}

Value* transpose(Builder& b, Value* x, const Ints& permutation) {
  return b.op("Transpose", {x}, {{"perm", permutation}});
}

Value* slice(Builder& b, Value* x, int64_t axis, Size begin, Size end, int64_t step) {
  return b.op("Slice", {x, begin.in(b), end.in(b), b.ints({axis}), b.ints({step})});
}

Value* concat(Builder& b, Values parts, int64_t axis) {
  return b.op("Concat", std::move(parts), {{"axis", axis}});
}

Value* pad_to(Builder& b, Value* x, int64_t axis, Size size, double fill) {
  Value* lack = compute(b, "Max", compute(b, "Sub", size, length(b, x, axis)), 0);
  if (lack->constant() && lack->constant().to_int() == 0) return x;
  return b.op("Pad", {x, concat(b, {b.ints({0}), lack}, 0), b.scalar(fill, x), b.ints({axis})});
}

Value* count_up(Builder& b, Size count) {
  Value* limit = reshape(b, count.in(b), {});
  return b.op("Range", {b.scalar(0, limit), limit, b.scalar(1, limit)});
}

Value* plus(Builder& b, Value* x, Value* term) {
  return term != nullptr ? b.op("Add", {x, term}) : x;
}

Value* times(Builder& b, Value* x, double factor) {
  return factor != 1 ? b.op("Mul", {x, b.scalar(factor, x)}) : x;
}

void refuse_input(const Builder& b, size_t input, std::string_view name) {
  if (b.in(input) != nullptr) unsupported("its input ", name, " is not supported");
}

void refuse_flag(const Builder& b, std::string_view name) {
  if (b.attributes.flag(name)) unsupported("its attribute ", name, " is not supported");
}

}  // namespace graphkiln::helpers
