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
  if (dtype != DType::Bool) return tensor;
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

Tensor tensor_from(nb::handle value, nb::list& keep, int depth) {
  constexpr int deepest_nesting = 16;
  require(depth < deepest_nesting, "its lists are nested too deeply");
  require(!value.is_none(), "a sequence cannot hold None");
  if (Tensor tensor = borrow(value, keep)) return tensor;
  const nb::object encoded = helper("encode", value);
  const auto dtype = static_cast<DType>(nb::cast<int>(encoded[0]));
  const nb::object payload = encoded[1];
  if (is(dtype, Containers)) {
    std::vector<Tensor> items;
    for (const nb::handle item : payload) items.push_back(tensor_from(item, keep, depth + 1));
    return Tensor::container(dtype, std::move(items));
  }
  if (dtype == DType::String) {
    std::vector<std::string> strings;
    for (const nb::handle item : payload) {
      const auto bytes = nb::cast<nb::bytes>(item);
      strings.emplace_back(bytes.c_str(), bytes.size());
    }
    const auto shape = nb::cast<Shape>(encoded[2]);
    require(shape.size() <= kMaxRank, "it has more than ", kMaxRank, " axes");
    return Tensor::of(strings).reshaped(shape);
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

nb::dict dict_of(const Tensor& map) {
  const nb::list keys = elements_of(map.items()[0]);
  const nb::list values = elements_of(map.items()[1]);
  nb::dict entries;
  for (size_t i = 0; i < keys.size(); ++i) entries[keys[i]] = values[i];
  return entries;
}

}  // namespace

Tensor from_python(nb::handle value, nb::list& keep) {
  return value.is_none() ? Tensor{} : tensor_from(value, keep, 0);
}

nb::str to_python(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::object to_python(const Tensor& tensor) {
  if (!tensor) return nb::none();
  if (tensor.dtype == DType::Map) return dict_of(tensor);
  if (tensor.dtype == DType::Sequence) {
    nb::list items;
    for (const Tensor& item : Sequence::in(tensor).items()) extend(items, to_python(item));
    return items;
  }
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
