// Small codes stored densely in bytes or words.

#include <algorithm>
#include <bit>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

// Each `group` codes are the digits of a number in base `radix`, which takes `width` bits.
struct Coding {
  int64_t radix, group = 1, width;

  explicit Coding(const Attributes& attributes) {
    const bool binary = attributes.has("bits");
    require(binary != attributes.has("radix") && binary != attributes.has("group_size"),
            "it needs either bits, or both radix and group_size");
    if (binary) {
      width = attributes.get<int64_t>("bits");
      require(width >= 1 && width <= 8, "bits must be 1 to 8, but is ", width);
      radix = int64_t{1} << width;
      return;
    }
    radix = attributes.get<int64_t>("radix");
    group = attributes.get<int64_t>("group_size");
    require(radix >= 2 && radix <= 256, "radix must be 2 to 256, but is ", radix);
    require(group > 0, "group_size must be positive");
    int64_t numbers = 1;
    for (int64_t digit = 0; digit < group; ++digit) {
      require(numbers <= INT64_MAX / radix, "a group of ", group, " codes does not fit 63 bits");
      numbers *= radix;
    }
    width = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(numbers - 1)));
  }

  Dim words(const Dim& codes, DType storage) const {
    require(storage == DType::UInt8 || storage == DType::UInt32, "codes cannot be stored in ",
            storage);
    return ceil_div(ceil_div(codes, Dim(group)) * width, Dim(bits_of(storage)));
  }
};

// Calls `body(codes, words, stride)` with the start of each row in both tensors.
void for_each_row(const Tensor& codes, const Tensor& words, size_t axis, auto body) {
  const AxisSplit split(codes.shape, axis);
  dispatch<uint8_t, uint32_t>(words.dtype, [&]<class Word>() {
    parallel_ranges(split.outer * split.inner, 16 * split.length, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t outer = row / split.inner * split.inner;
        const int64_t inner = row % split.inner;
        body(codes.as<uint8_t>() + outer * split.length + inner,
             words.as<Word>() + outer * words.shape[axis] + inner, split.inner);
      }
    });
  });
}

void infer_pack(Inference& rule) {
  const DType storage =
      dtype_from_onnx(rule.attributes.integer("output_type", static_cast<int64_t>(DType::UInt8)));
  rule.set_type(0, storage);
  const Coding coding(rule.attributes);
  Dims shape = rule.shape(0);
  Dim& length = shape[rule.axis(-1)];
  length = coding.words(length, storage);
  rule.set_shape(std::move(shape));
}

void pack(Call& call) {
  const Coding coding(call.attributes);
  const size_t axis = call.axis(-1);
  const int64_t count = call.in(0).shape[axis];
  const auto pack_row = [&]<class Word>(const uint8_t* codes, Word* words, int64_t stride) {
    constexpr uint64_t word_bits = 8 * sizeof(Word);
    cancellable_for(call.out().shape[axis], [&](int64_t i) { words[i * stride] = 0; });
    uint64_t bit = 0;
    cancellable_for(ceil_div(count, coding.group), [&](int64_t group) {
      const int64_t first = group * coding.group;
      uint64_t number = 0;
      for (int64_t i = std::min(first + coding.group, count); i-- > first;) {
        const int code = codes[i * stride];
        require(code < coding.radix, "the code ", code, " is not below ", coding.radix);
        number = number * coding.radix + code;
      }
      for (int64_t k = 0; k < coding.width; ++k, ++bit)
        words[bit / word_bits * stride] |= (number >> k & 1) << bit % word_bits;
    });
  };
  for_each_row(call.in(0), call.out(), axis, pack_row);
}

void infer_unpack(Inference& rule) {
  rule.set_type(0, DType::UInt8);
  const Coding coding(rule.attributes);
  Dims shape = rule.shape(0);
  Dim& length = shape[rule.axis(-1)];
  const Dims count = rule.elements(1);
  require(count.size() == 1, "its count must be one number");
  require(!differ(coding.words(count[0], rule.dtype(0)), length), "an axis of ", length,
          " words does not hold ", count[0], " codes");
  length = count[0];
  rule.set_shape(std::move(shape));
}

void unpack(Call& call) {
  const Coding coding(call.attributes);
  const size_t axis = call.axis(-1);
  const int64_t count = call.out().shape[axis];
  const auto unpack_row = [&]<class Word>(uint8_t* codes, const Word* words, int64_t stride) {
    constexpr uint64_t word_bits = 8 * sizeof(Word);
    uint64_t bit = 0;
    cancellable_for(ceil_div(count, coding.group), [&](int64_t group) {
      const int64_t first = group * coding.group;
      uint64_t number = 0;
      for (int64_t k = 0; k < coding.width; ++k, ++bit)
        number |= (uint64_t{words[bit / word_bits * stride]} >> bit % word_bits & 1) << k;
      for (int64_t i = first; i < std::min(first + coding.group, count); ++i) {
        codes[i * stride] = number % coding.radix;
        number /= coding.radix;
      }
    });
  };
  for_each_row(call.out(), call.in(0), axis, unpack_row);
}

const Operators registered{
    {.name = "Pack", .types = Unsigned, .infer = infer_pack, .kernel = pack},
    {.name = "Unpack", .inputs = {2}, .types = Unsigned, .infer = infer_unpack, .kernel = unpack},
};

}  // namespace
}  // namespace graphkiln
