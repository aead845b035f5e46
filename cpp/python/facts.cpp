#include "python/facts.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/handles.h"

namespace graphkiln {
namespace {

nb::object size_to_python(const Dim& dim) {
  return dim.is_constant() ? nb::cast(dim.value()) : nb::cast(dim);
}

bool is_number(nb::handle value, const char* kind) {
  return nb::isinstance(value, nb::module_::import_("numbers").attr(kind));
}

bool is_text(nb::handle value) {
  return nb::isinstance<nb::str>(value) || nb::isinstance<nb::bytes>(value);
}

int64_t integer_from_python(nb::handle value) {
  int64_t integer = 0;
  if (!is_number(value, "Integral") || !nb::try_cast(nb::int_(value), integer))
    misuse(nb::repr(value).c_str(), " is not a 64-bit integer");
  return integer;
}

float real_from_python(nb::handle value) {
  if (!is_number(value, "Real")) misuse(nb::repr(value).c_str(), " is not a number");
  return nb::cast<float>(nb::float_(value));
}

Dim size_from_python(nb::handle size) {
  if (size.is_none()) return Dim::unknown();
  return nb::isinstance<Dim>(size) ? nb::cast<Dim>(size) : integer_from_python(size);
}

template <class T>
std::vector<T> list_of(nb::handle items, T (*convert)(nb::handle)) {
  std::vector<T> values;
  for (const nb::handle item : items) values.push_back(convert(item));
  return values;
}

}  // namespace

nb::object to_python(DType dtype) {
  if (!is(dtype, Tensors)) return nb::none();
  return nb::module_::import_("graphkiln._base.convert")
      .attr("numpy_type")(static_cast<int>(dtype));
}

DType dtype_from_python(nb::handle dtype) {
  return constant_from_python(nb::module_::import_("numpy").attr("empty")(0, dtype)).dtype;
}

nb::object to_python(const std::optional<Dims>& shape) {
  if (!shape) return nb::none();
  nb::list sizes;
  for (const Dim& dim : *shape) sizes.append(size_to_python(dim));
  return nb::tuple(sizes);
}

std::optional<Dims> shape_from_python(nb::handle shape) {
  if (shape.is_none()) return std::nullopt;
  return list_of(shape, size_from_python);
}

nb::object read_only(const Tensor& tensor) {
  nb::object array = to_python(tensor);
  if (is(tensor.dtype, Tensors)) array.attr("setflags")(false);
  return array;
}

Tensor constant_from_python(nb::handle value) {
  nb::list keep;
  return from_python(nb::module_::import_("numpy").attr("asarray")(value), keep).clone();
}

std::string text_from_python(nb::handle text) {
  if (!is_text(text)) misuse(nb::repr(text).c_str(), " is not a string");
  const auto bytes = nb::cast<nb::bytes>(
      nb::isinstance<nb::str>(text) ? text.attr("encode")("utf-8", "surrogateescape") : text);
  return {bytes.c_str(), bytes.size()};
}

nb::object attribute_to_python(const Attribute& attribute) {
  const auto convert = []<class T>(const T& value) -> nb::object {
    if constexpr (std::is_same_v<T, std::string>) {
      return to_python(value);
    } else if constexpr (std::is_same_v<T, Tensor>) {
      return read_only(value);
    } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
      nb::list texts;
      for (const std::string& text : value) texts.append(to_python(text));
      return texts;
    } else if constexpr (std::is_same_v<T, Body>) {
      return nb::none();
    } else {
      return nb::cast(value);
    }
  };
  return std::visit(convert, attribute);
}

Attribute attribute_from_python(nb::handle value) {
  if (is_text(value)) return text_from_python(value);
  if (is_number(value, "Integral")) return integer_from_python(value);
  if (is_number(value, "Real")) return real_from_python(value);
  if (!nb::isinstance<nb::list>(value) && !nb::isinstance<nb::tuple>(value))
    return constant_from_python(value);
  bool integers = true;
  for (const nb::handle item : value) {
    if (is_text(item)) return list_of(value, text_from_python);
    integers = integers && is_number(item, "Integral");
  }
  if (integers) return list_of(value, integer_from_python);
  return list_of(value, real_from_python);
}

void bind_dims(nb::module_& module) {
  nb::class_<Dim> type(module, "Dim", "A size that only a run knows. == means provably equal.");
  type.def("__init__", [](Dim* self) { new (self) Dim(Dim::unknown()); });
  const auto arithmetic = [&](const char* name, const char* reflected,
                              Dim (*apply)(const Dim&, const Dim&)) {
    type.def(name, [apply](const Dim& a, nb::handle b) {
      return size_to_python(apply(a, size_from_python(b)));
    });
    type.def(reflected, [apply](const Dim& a, nb::handle b) {
      return size_to_python(apply(size_from_python(b), a));
    });
  };
  arithmetic("__add__", "__radd__", [](const Dim& a, const Dim& b) { return a + b; });
  arithmetic("__sub__", "__rsub__", [](const Dim& a, const Dim& b) { return a - b; });
  arithmetic("__mul__", "__rmul__", [](const Dim& a, const Dim& b) { return a * b; });
  arithmetic("__floordiv__", "__rfloordiv__", [](const Dim& a, const Dim& b) { return a / b; });
  arithmetic("__mod__", "__rmod__", [](const Dim& a, const Dim& b) { return a - a / b * b; });
  type.def(
          "__eq__", [](const Dim& a, const Dim& b) { return a == b; }, nb::is_operator())
      .def("equals_unless_zero",
           [](const Dim& a, nb::handle b) { return a.equals_unless_zero(size_from_python(b)); })
      .def("__hash__", [](const Dim&) { return 0; })
      .def("__repr__", [](const Dim&) { return "?"; });
}

}  // namespace graphkiln
