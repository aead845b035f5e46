// Custom operators in C++. A `Definition` gives a generated schema type its shape rule and kernels:
//
//   const graphkiln::Definition<demo::scale> scale{
//       [](auto& specs) { specs.out = specs.x; },
//       {{.name = "scale", .run = [](const auto& call) { ... }}}};
//
// To refuse operands or report a failure, throw a std::exception. Only plain C data crosses to the
// engine, so a library needs no particular compiler or C++ runtime.

#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

// Each library keeps its own list of operators.
#define GRAPHKILN_LOCAL [[gnu::visibility("hidden")]]

namespace graphkiln {

// Numbered as in ONNX, whose other numbers may occur too.
enum class DType : uint8_t {
  Undefined,
  Float32,
  UInt8,
  Int8,
  UInt16,
  Int16,
  Int32,
  Int64,
  Bool = 9,
  Float16,
  Float64,
  UInt32,
  UInt64,
  Complex64,
  Complex128,
  BFloat16,
};

template <class T>
inline constexpr DType dtype_of = DType::Undefined;
// clang-format off
template <> inline constexpr DType dtype_of<bool> = DType::Bool;
template <> inline constexpr DType dtype_of<uint8_t> = DType::UInt8;
template <> inline constexpr DType dtype_of<int8_t> = DType::Int8;
template <> inline constexpr DType dtype_of<uint16_t> = DType::UInt16;
template <> inline constexpr DType dtype_of<int16_t> = DType::Int16;
template <> inline constexpr DType dtype_of<uint32_t> = DType::UInt32;
template <> inline constexpr DType dtype_of<int32_t> = DType::Int32;
template <> inline constexpr DType dtype_of<uint64_t> = DType::UInt64;
template <> inline constexpr DType dtype_of<int64_t> = DType::Int64;
template <> inline constexpr DType dtype_of<float> = DType::Float32;
template <> inline constexpr DType dtype_of<double> = DType::Float64;
// clang-format on

// Thrown on asking about a size that only a run knows. The function is called again then.
struct Undecided {};

// The length of an axis, which at load may be free.
struct Size {
  int64_t number = 0;
  int64_t symbol = 0;  // zero if it is known, positive for an input's, and negative for any other

  Size(int64_t known = 0, int64_t free = 0) : number(known), symbol(free) {}
  bool is_known() const { return symbol == 0; }
  int64_t value() const { return is_known() ? number : throw Undecided{}; }

  friend Size operator+(Size a, Size b) { return both(a, b) ? a.number + b.number : Size(0, -1); }
  friend Size operator-(Size a, Size b) { return both(a, b) ? a.number - b.number : Size(0, -1); }
  friend Size operator*(Size a, Size b) { return both(a, b) ? a.number * b.number : Size(0, -1); }
  friend Size operator/(Size a, Size b) {
    if (b.is_known() && b.number == 0) throw std::invalid_argument("a size is divided by zero");
    return both(a, b) ? a.number / b.number : Size(0, -1);
  }
  friend Size operator%(Size a, Size b) { return a - a / b * b; }
  friend bool operator==(Size a, Size b) { return a.value() == b.value(); }
  friend std::strong_ordering operator<=>(Size a, Size b) { return a.value() <=> b.value(); }

 private:
  static bool both(Size a, Size b) { return a.is_known() && b.is_known(); }
};

// The size of two axes that must be equal. Unlike ==, it also works while they are free.
inline Size same(Size a, Size b, const std::string& what = "two sizes") {
  if (a.is_known() && b.is_known() && a != b) {
    throw std::invalid_argument(what + " must be equal, but are " + std::to_string(a.number) +
                                " and " + std::to_string(b.number));
  }
  return a.is_known() ? a : b;
}

struct Spec {
  DType dtype = DType::Undefined;
  std::vector<Size> shape;
};

// How a kernel needs a tensor to lie in memory.
struct Layout {
  std::vector<int64_t> strides;  // in elements; row-major if empty
  int64_t size = 0;              // the elements that the memory holds; if zero, up to the last
  int64_t alignment = 1;         // in bytes
};

// A tensor in the engine's memory. It is valid until the kernel returns.
template <class Void>
struct Tensor {
  DType dtype = DType::Undefined;
  std::span<const int64_t> shape, strides;
  Void* address = nullptr;

  template <class T>
  auto* data() const {
    if (dtype != dtype_of<T>) throw std::invalid_argument("a tensor is read as the wrong type");
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(address);
  }
  int64_t count() const {
    int64_t product = 1;
    for (const int64_t length : shape) product *= length;
    return product;
  }
};
using Input = Tensor<const void>;
using Output = Tensor<void>;

// Several threads may be in any of these functions at once.
template <class Op>
struct Kernel {
  const char* name = "custom";
  bool (*applies)(const typename Op::Specs&) = nullptr;  // always, if null
  void (*memory)(const typename Op::Specs&, typename Op::Memory&) = nullptr;
  void (*run)(const typename Op::Call&) = nullptr;
};

// What the engine and a library exchange. A change here needs a new name for the entry point.
namespace abi {

constexpr size_t kMaxRank = 32;
enum Question : uint8_t { Name, Shapes, Applies, Memory, Run };

// One for each field, and a last one for the answer, which is not `present` if it is undecided.
struct Value {
  int64_t present, dtype, operand, count, integer, stride_count, size, alignment;
  double real;
  const void* items;
  std::array<int64_t, kMaxRank> shape, symbols, strides;
};

struct Entry {
  const Entry* next;
  const char* schema;
  int64_t kernels;
  // Returns null, or what went wrong. `Run` only reads the values.
  const char* (*ask)(const Entry*, int64_t question, int64_t kernel, Value*, void* const* operands);
};

GRAPHKILN_LOCAL inline const Entry* last_entry = nullptr;

inline void read(const Value& from, void* const*, int64_t& to) { to = from.integer; }
inline void read(const Value& from, void* const*, bool& to) { to = from.integer != 0; }
inline void read(const Value& from, void* const*, double& to) { to = from.real; }
inline void read(const Value& from, void* const*, std::string_view& to) {
  to = {static_cast<const char*>(from.items), static_cast<size_t>(from.count)};
}
template <class T>
void read(const Value& from, void* const*, std::span<const T>& to) {
  to = {static_cast<const T*>(from.items), static_cast<size_t>(from.count)};
}
inline void read(const Value& from, void* const*, Spec& to) {
  to.dtype = static_cast<DType>(from.dtype);
  for (int64_t axis = 0; axis < from.count; ++axis)
    to.shape.emplace_back(from.shape.at(axis), from.symbols.at(axis));
}
template <class Void>
void read(const Value& from, void* const* operands, Tensor<Void>& to) {
  to = {static_cast<DType>(from.dtype), std::span(from.shape).first(from.count),
        std::span(from.strides).first(from.count), operands[from.operand]};
}
template <class T>
void read(const Value& from, void* const* operands, std::optional<T>& to) {
  if (from.present != 0) read(from, operands, to.emplace());
}

inline int64_t rank_of(size_t axes) {
  if (axes > kMaxRank) throw std::invalid_argument("a tensor has more than 32 axes");
  return static_cast<int64_t>(axes);
}
inline void write(const auto&, Value&) {}
inline void write(const Spec& from, Value& to) {
  to.dtype = static_cast<int64_t>(from.dtype);
  to.count = rank_of(from.shape.size());
  std::ranges::transform(from.shape, to.shape.begin(), &Size::number);
  std::ranges::transform(from.shape, to.symbols.begin(), &Size::symbol);
}
inline void write(const Layout& from, Value& to) {
  to.stride_count = rank_of(from.strides.size());
  std::ranges::copy(from.strides, to.strides.begin());
  to.size = from.size;
  to.alignment = from.alignment;
}

}  // namespace abi

// A static `Definition` adds an operator to its library. The shape rule checks the arguments and
// sets each fresh result; it may be null if there is none, and is not used for built-in operators.
template <class Op>
class Definition : abi::Entry {
 public:
  Definition(void (*shape_rule)(typename Op::Specs&), std::vector<Kernel<Op>> choices)
      : Entry{abi::last_entry, Op::kSchema, std::ssize(choices), respond},
        shape_rule_(shape_rule),
        kernels_(std::move(choices)) {
    abi::last_entry = this;
  }
  Definition(const Definition&) = delete;
  Definition& operator=(const Definition&) = delete;

 private:
  static const char* respond(const Entry* entry, int64_t question, int64_t kernel,
                             abi::Value* values, void* const* operands) noexcept {
    thread_local std::string failure;
    try {
      const auto& self = *static_cast<const Definition*>(entry);
      if (question == abi::Run) {
        run(self.kernels_.at(kernel), values, operands);
      } else {
        self.answer(question, kernel, values);
      }
      return nullptr;
    } catch (const Undecided&) {
      return nullptr;
    } catch (const std::exception& error) {
      return (failure = error.what()).c_str();
    } catch (...) {
      return "it threw something that is no std::exception";
    }
  }

  static void run(const Kernel<Op>& kernel, const abi::Value* values, void* const* operands) {
    typename Op::Call call;
    for_each_field(call, [&](int i, auto& field) { abi::read(values[i], operands, field); });
    if (const abi::Value& last = values[Op::kFields]; last.size > 0)
      call.workspace = {static_cast<std::byte*>(operands[last.operand]),
                        static_cast<size_t>(last.size)};
    if (kernel.run == nullptr) throw std::invalid_argument("it has no run function");
    kernel.run(call);
  }

  void answer(int64_t question, int64_t index, abi::Value* values) const {
    const auto send = [&](int i, const auto& field) { abi::write(field, values[i]); };
    abi::Value& last = values[Op::kFields];
    typename Op::Specs specs;
    for_each_field(specs, [&](int i, auto& field) { abi::read(values[i], nullptr, field); });
    if (question == abi::Shapes) {
      if (shape_rule_ != nullptr) shape_rule_(specs);
      for_each_field(specs, send);
    } else if (const Kernel<Op>& kernel = kernels_.at(index); question == abi::Memory) {
      typename Op::Memory memory;
      if (kernel.memory != nullptr) kernel.memory(specs, memory);
      for_each_field(memory, send);
      last.size = memory.workspace;
    } else if (question == abi::Applies) {
      last.integer = kernel.applies == nullptr || kernel.applies(specs) ? 1 : 0;
    } else {
      last.items = kernel.name;
    }
    last.present = 1;
  }

  void (*shape_rule_)(typename Op::Specs&);
  std::vector<Kernel<Op>> kernels_;
};

}  // namespace graphkiln

extern "C" [[gnu::used, gnu::visibility("default")]] inline const void* graphkiln_operators_v1() {
  return graphkiln::abi::last_entry;
}
