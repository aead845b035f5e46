#include "python/arrays.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/tensor/sequence.h"
#include "python/gil.h"

namespace graphkiln {
namespace {

// The rare cases are Python's: see graphkiln/_base/convert.py.
nb::object helper(const char* name, const auto&... arguments) {
  const Locked locked;
  return nb::module_::import_("graphkiln._base.convert").attr(name)(arguments...);
}

// The type that a buffer's struct format names, if it is one that NumPy has natively.
DType dtype_of_format(std::string_view format, Py_ssize_t size) {
  if (format.starts_with('<')) format.remove_prefix(1);  // the native order, spelled out
  if (format == "Zf" || format == "Zd") return size == 8 ? DType::Complex64 : DType::Complex128;
  if (format.size() != 1) return DType::Undefined;
  const auto among = [&](std::string_view codes) { return codes.find(format[0]) != codes.npos; };
  const int family = among("efd")     ? Floats
                     : among("bhilq") ? Signed
                     : among("BHILQ") ? Unsigned
                     : among("?")     ? Bools
                                      : 0;
  for (int code = 1; code <= static_cast<int>(DType::UInt64); ++code) {
    const auto dtype = static_cast<DType>(code);
    if (is(dtype, family) && std::cmp_equal(size_of(dtype), size)) return dtype;
  }
  return DType::Undefined;
}

// Whether each byte is 0 or 1.
bool holds_flags(const std::byte* data, size_t size) {
  using Words [[gnu::vector_size(16), gnu::aligned(1), gnu::may_alias]] = uint64_t;
  Words seen{};
  for (; size >= 4 * sizeof seen; data += 4 * sizeof seen, size -= 4 * sizeof seen) {
    const auto* words = reinterpret_cast<const Words*>(data);
    seen |= (words[0] | words[1]) | (words[2] | words[3]);
  }
  uint64_t bits = seen[0] | seen[1];
  while (size-- > 0) bits |= std::to_integer<uint64_t>(data[size]);
  return (bits & ~0x0101010101010101U) == 0;
}

Tensor borrow(nb::handle value, nb::list& keep) {
  // A memoryview holds the buffer, so that its owner cannot resize it during a run.
  const nb::object holder =
      nb::steal(PyBytes_Check(value.ptr()) ? nullptr : PyMemoryView_FromObject(value.ptr()));
  if (!holder.is_valid()) {
    PyErr_Clear();
    return {};
  }
  const Py_buffer* buffer = PyMemoryView_GET_BUFFER(holder.ptr());
  const DType dtype = dtype_of_format(buffer->format, buffer->itemsize);
  if (dtype == DType::Undefined || PyBuffer_IsContiguous(buffer, 'C') == 0) return {};
  const size_t alignment = size_of(dtype) / (is(dtype, Complexes) ? 2 : 1);
  if (reinterpret_cast<uintptr_t>(buffer->buf) % alignment != 0) return {};
  require(std::cmp_less_equal(buffer->ndim, kMaxRank), "it has more than ", kMaxRank, " axes");
  keep.append(holder);
  Shape shape(buffer->shape, buffer->shape + buffer->ndim);
  if (buffer->len == 0) return Tensor::empty(dtype, std::move(shape));
  Tensor tensor{dtype, std::move(shape), buffer->buf, nullptr};
  if (dtype != DType::Bool || holds_flags(tensor.at(0), tensor.bytes())) return tensor;
  // NumPy takes any nonzero byte as true; C++ does not.
  Tensor flags = Tensor::empty(dtype, tensor.shape);
  std::transform(tensor.at(0), tensor.at(buffer->len), flags.as<bool>(),
                 [](std::byte b) { return b != std::byte{}; });
  return flags;
}

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::UInt;
  if (dtype < DType::BFloat16 && !is(dtype, Unsigned)) {
    code = is(dtype, Floats)   ? Code::Float
           : is(dtype, Signed) ? Code::Int
           : is(dtype, Bools)  ? Code::Bool
                               : Code::Complex;
  }
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

std::string utf8_of(nb::handle item) {
  if (PyUnicode_Check(item.ptr())) {
    Py_ssize_t size = 0;
    if (const char* text = PyUnicode_AsUTF8AndSize(item.ptr(), &size)) return {text, text + size};
    PyErr_Clear();
  }
  const auto bytes =
      nb::cast<nb::bytes>(PyBytes_Check(item.ptr()) ? nb::borrow(item) : helper("utf8", item));
  return {bytes.c_str(), bytes.size()};
}

// A list of Python's own floats, or of its integers. Absent for any other, which is left to NumPy.
Tensor plain_numbers(const nb::list& items) {
  std::vector<double> reals;
  Ints wholes;
  for (const nb::handle item : items) {
    int overflow = 0;
    if (PyFloat_CheckExact(item.ptr())) reals.push_back(PyFloat_AsDouble(item.ptr()));
    if (PyLong_CheckExact(item.ptr()))
      wholes.push_back(PyLong_AsLongLongAndOverflow(item.ptr(), &overflow));
    if (overflow != 0) return {};
  }
  if (reals.size() == items.size()) return Tensor::of(reals);
  return wholes.size() == items.size() ? Tensor::of(wholes) : Tensor{};
}

Tensor tensor_from(nb::handle value, nb::list& keep, Items mode, int depth) {
  constexpr int deepest_nesting = 16;
  require(depth < deepest_nesting, "its lists are nested too deeply");
  require(!value.is_none(), "a sequence cannot hold None");
  if (Tensor tensor = borrow(value, keep)) return tensor;
  const nb::object encoded = helper("encode", value);
  const auto dtype = static_cast<DType>(nb::cast<int>(encoded[0]));
  const nb::object payload = encoded[1];
  if (is(dtype, Containers)) {
    std::vector<Tensor> items;
    for (const nb::handle item : payload) {
      if (dtype == DType::Sequence) {
        items.push_back(tensor_from(item, keep, mode, depth + 1));
      } else if (Tensor numbers = plain_numbers(nb::cast<nb::list>(item))) {
        items.push_back(std::move(numbers));
      } else {
        items.push_back(tensor_from(helper("column", item), keep, mode, depth + 1));
      }
    }
    if (dtype == DType::Map || mode == Items::Copied)
      return Tensor::container(dtype, std::move(items));
    Tensor sequence = Tensor::container(dtype, {});
    Sequence::in(sequence) = Sequence(std::move(items));
    return sequence;
  }
  if (dtype == DType::String) {
    const auto shape = nb::cast<Shape>(encoded[2]);
    require(shape.size() <= kMaxRank, "it has more than ", kMaxRank, " axes");
    const auto items = nb::cast<nb::list>(payload);
    const Tensor texts = Tensor::empty(dtype, {static_cast<int64_t>(items.size())});
    size_t index = 0;
    for (std::string& text : texts.span<std::string>()) text = utf8_of(items[index++]);
    return texts.reshaped(shape);
  }
  Tensor tensor = borrow(payload, keep);
  require(size_of(tensor.dtype) == size_of(dtype), "its elements cannot be read");
  tensor.dtype = dtype;
  return tensor;
}

// Making millions of objects takes seconds, in which Ctrl-C must be heard.
void extend(nb::list& list, nb::handle item) {
  list.append(item);
  if (list.size() % 4096 != 0) return;
  const Locked locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// The elements as Python's own strings or numbers.
nb::list elements_of(const Tensor& tensor) {
  nb::list elements;
  if (tensor.dtype == DType::String) {
    for (const std::string& text : tensor.span<std::string>()) extend(elements, to_python(text));
  } else if (is(tensor.dtype, Floats)) {
    for (const double number : tensor.to_doubles()) elements.append(number);
  } else {
    for (const int64_t number : tensor.to_ints()) elements.append(number);
  }
  return elements;
}

nb::dict dict_of(const nb::list& keys, const Tensor& given) {
  nb::dict entries;
  if (given.dtype == DType::Float32) {
    const float* value = given.as<float>();
    for (const nb::handle key : keys) entries[key] = nb::float_(*value++);
    return entries;
  }
  const nb::list values = elements_of(given);
  for (size_t i = 0; i < keys.size(); ++i) entries[keys[i]] = values[i];
  return entries;
}

nb::list list_of(const Sequence& sequence) {
  nb::list items;
  // The maps of a classifier's rows share their keys.
  const void* known = nullptr;
  nb::list keys;
  for (const Tensor& item : sequence.items()) {
    if (item.dtype != DType::Map) {
      extend(items, to_python(item));
      continue;
    }
    const Tensor& wanted = item.items()[0];
    if (std::exchange(known, wanted.data) != wanted.data ||
        std::cmp_not_equal(keys.size(), wanted.count()))
      keys = elements_of(wanted);
    extend(items, dict_of(keys, item.items()[1]));
  }
  return items;
}

}  // namespace

Tensor from_python(nb::handle value, nb::list& keep, Items mode) {
  return value.is_none() ? Tensor{} : tensor_from(value, keep, mode, 0);
}

nb::str to_python(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::object to_python(const Tensor& tensor) {
  if (!tensor) return nb::none();
  if (tensor.dtype == DType::Map) return dict_of(elements_of(tensor.items()[0]), tensor.items()[1]);
  if (tensor.dtype == DType::Sequence) return list_of(Sequence::in(tensor));
  // NumPy multiplies the other axes of an empty array all the same.
  auto capacity = static_cast<int64_t>(INT64_MAX / size_of(tensor.dtype));
  for (const int64_t size : tensor.shape) capacity /= std::max<int64_t>(size, 1);
  if (capacity == 0)
    raise(Fault::Resource, cat("NumPy cannot hold a result of shape ", tensor.shape));
  if (tensor.dtype == DType::String)
    return helper("string_array", elements_of(tensor), tensor.shape);
  const nb::capsule owner(new std::shared_ptr<void>(tensor.owner), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  nb::object array = nb::cast(nb::ndarray<nb::numpy>(tensor.data, shape.size(), shape.data(), owner,
                                                     nullptr, dlpack_type(tensor.dtype)));
  if (tensor.dtype < DType::BFloat16) return array;
  return array.attr("view")(helper("numpy_type", static_cast<int>(tensor.dtype)));
}

}  // namespace graphkiln
