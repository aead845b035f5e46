#include "onnx/wire.h"

#include <bit>
#include <cstring>

#include "base/error.h"

namespace graphkiln {
namespace {

static_assert(std::endian::native == std::endian::little, "the file format is read in place");

void expect_sound(bool condition) {
  require(condition, "it is not an ONNX file, or it is truncated or damaged");
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0;; shift += 7) {
    expect_sound(!bytes.empty() && shift < 64);
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
}

}  // namespace

std::string_view Fields::take(uint64_t size) {
  expect_sound(size <= rest_.size());
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

uint32_t Fields::next() {
  if (rest_.empty()) return 0;
  const uint64_t key = take_varint(rest_);
  expect_sound(key >= 8 && key <= UINT32_MAX);
  type_ = key & 7;
  switch (type_) {
    case Varint: varint_ = take_varint(rest_); break;
    case Fixed64: payload_ = take(8); break;
    case Delimited: payload_ = take(take_varint(rest_)); break;
    case Fixed32: payload_ = take(4); break;
    default: expect_sound(false);
  }
  return key >> 3;
}

int64_t Fields::integer() const {
  expect_sound(type_ == Varint);
  return static_cast<int64_t>(varint_);
}

float Fields::real() const {
  expect_sound(type_ == Fixed32);
  float value = 0;
  std::memcpy(&value, payload_.data(), sizeof value);
  return value;
}

std::string_view Fields::bytes() const {
  expect_sound(type_ == Delimited);
  return payload_;
}

void Fields::append_to(std::vector<int64_t>& values) const {
  if (type_ == Varint) return values.push_back(integer());
  for (std::string_view packed = bytes(); !packed.empty();) {
    values.push_back(static_cast<int64_t>(take_varint(packed)));
  }
}

template <class T>
void Fields::append_fixed(std::vector<T>& values) const {
  expect_sound(type_ != Varint && payload_.size() % sizeof(T) == 0);
  if (payload_.empty()) return;
  const size_t start = values.size();
  values.resize(start + payload_.size() / sizeof(T));
  std::memcpy(values.data() + start, payload_.data(), payload_.size());
}

void Fields::append_to(std::vector<float>& values) const { append_fixed(values); }
void Fields::append_to(std::vector<double>& values) const { append_fixed(values); }

}  // namespace graphkiln
