#include "base/tensor/tensor.h"

#include <cstring>

#include "base/system/memory.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
#include "base/tensor/sequence.h"

#include "base/system/cancellation.h"

namespace graphkiln {

Tensor Tensor::empty(DType dtype, Shape shape) {
  if (is(dtype, Containers)) return container(dtype, {});
  const int64_t count = count_of(shape);
  const size_t bytes = checked_multiply(count, static_cast<int64_t>(size_of(dtype)));
  std::shared_ptr<void> owner = allocate(bytes);
  if (dtype == DType::String) {
    auto* strings = static_cast<std::string*>(owner.get());
    // If this is stopped, empty strings have nothing to free.
    cancellable_for(count, [&](int64_t i) { std::construct_at(strings + i); });
    owner = {strings, [memory = owner, count](std::string* s) { std::destroy_n(s, count); }};
  }
  return {dtype, std::move(shape), owner.get(), owner};
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor tensor = empty(dtype, std::move(shape));
  zero_elements(dtype, tensor.data, tensor.count());
  return tensor;
}

Tensor Tensor::container(DType dtype, std::vector<Tensor> items) {
  for (Tensor& item : items) {
    if (!item.owner) item = item.clone();
  }
  if (dtype == DType::Sequence) {
    auto owner = std::make_shared<Sequence>(std::move(items));
    return {dtype, {}, owner.get(), owner};
  }
  auto owner = std::make_shared<std::vector<Tensor>>(std::move(items));
  return {dtype, {}, owner.get(), owner};
}

void Tensor::expect(DType expected) const {
  require(dtype == expected, "an operand has type ", dtype, " where ", expected, " is needed");
}

const std::vector<Tensor>& Tensor::items() const {
  expect(DType::Map);
  return *static_cast<const std::vector<Tensor>*>(data);
}

Ints Tensor::to_ints() const {
  Ints values = cancellable_vector<int64_t>(count());
  convert(*this, {DType::Int64, shape, values.data(), nullptr});
  return values;
}

std::vector<double> Tensor::to_doubles() const {
  std::vector<double> values = cancellable_vector<double>(count());
  convert(*this, {DType::Float64, shape, values.data(), nullptr});
  return values;
}

int64_t Tensor::to_int() const {
  require(count() == 1, "an operand has shape ", shape, " where one number is needed");
  return to_ints()[0];
}

double Tensor::to_double() const {
  require(count() == 1, "an operand has shape ", shape, " where one number is needed");
  return to_doubles()[0];
}

Tensor Tensor::reshaped(Shape target) const {
  require(count_of(target) == count(), "cannot reshape ", shape, " to ", target);
  return {dtype, std::move(target), data, owner};
}

Tensor Tensor::clone() const { return *this ? gathered(layout()) : Tensor{}; }

Tensor Tensor::gathered(const Layout& layout) const {
  Tensor result = empty(dtype, layout.shape);
  StridedCopy(dtype, layout, result.layout())(data, result.data);
  return result;
}

bool identical(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  if (a.data == b.data || a.count() == 0) return true;
  if (a.dtype == DType::Map) return std::ranges::equal(a.items(), b.items(), identical);
  if (a.dtype == DType::Sequence)
    return std::ranges::equal(Sequence::in(a).items(), Sequence::in(b).items(), identical);
  if (is(a.dtype, Strings)) return std::ranges::equal(a.span<std::string>(), b.span<std::string>());
  return std::memcmp(a.data, b.data, a.bytes()) == 0;
}

}  // namespace graphkiln
