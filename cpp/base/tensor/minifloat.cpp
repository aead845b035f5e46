#include "base/tensor/minifloat.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace graphkiln {
namespace {

// Which codes are not finite numbers.
enum class Specials : uint8_t { Ieee, TopIsNan, MinusZeroIsNan, None };

double power_of_two(int exponent) { return std::bit_cast<double>(uint64_t(exponent + 1023) << 52); }

struct Format {
  int exponent_bits, mantissa_bits, bias;
  Specials specials;

  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  uint32_t largest() const {
    if (specials == Specials::Ieee) return sign() - (1U << mantissa_bits) - 1;
    return sign() - (specials == Specials::TopIsNan ? 2 : 1);
  }

  double decode(uint32_t code) const {
    const uint32_t magnitude = code & (sign() - 1);
    if (specials == Specials::MinusZeroIsNan && code == sign()) return NAN;
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const uint32_t unit = 1U << mantissa_bits;
    double value = ((magnitude & (unit - 1)) + (exponent > 0 ? unit : 0)) *
                   power_of_two(std::max(exponent, 1) - bias - mantissa_bits);
    if (magnitude > largest()) {
      value = specials == Specials::Ieee && magnitude == largest() + 1 ? INFINITY : NAN;
    }
    // Signs are too random for a branch.
    const uint64_t negative = (code >> (exponent_bits + mantissa_bits)) & 1;
    return std::bit_cast<double>(std::bit_cast<uint64_t>(value) | negative << 63);
  }

  uint32_t encode(double value, bool saturate) const {
    const uint32_t negative = std::signbit(value) ? sign() : 0;
    if (std::isnan(value)) return nan(negative);
    const double size = std::min(std::abs(value), 0x1p200);
    const int exponent =
        std::max(static_cast<int>(std::bit_cast<uint64_t>(size) >> 52) - 1023, 1 - bias);
    // Adding 2^52 rounds to nearest even. A mantissa that carries steps the exponent by itself.
    const double steps = (size * power_of_two(mantissa_bits - exponent) + 0x1p52) - 0x1p52;
    const uint32_t magnitude =
        ((exponent + bias - 1) << mantissa_bits) + static_cast<uint32_t>(steps);
    if (magnitude == 0 && specials == Specials::MinusZeroIsNan) return 0;
    if (magnitude <= largest()) return negative | magnitude;
    if (saturate || specials == Specials::None) return negative | largest();
    return specials == Specials::Ieee ? negative | (largest() + 1) : nan(negative);
  }

  uint32_t nan(uint32_t negative) const {
    if (specials == Specials::Ieee) return negative | (largest() + 1) | (1U << (mantissa_bits - 1));
    if (specials == Specials::TopIsNan) return negative | (sign() - 1);
    return specials == Specials::None ? negative ^ sign() : sign();
  }
};

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::Float16: return {5, 10, 15, Specials::Ieee};
    case DType::BFloat16: return {8, 7, 127, Specials::Ieee};
    case DType::Float8E4M3FN: return {4, 3, 7, Specials::TopIsNan};
    case DType::Float8E4M3FNUZ: return {4, 3, 8, Specials::MinusZeroIsNan};
    case DType::Float8E5M2: return {5, 2, 15, Specials::Ieee};
    case DType::Float8E5M2FNUZ: return {5, 2, 16, Specials::MinusZeroIsNan};
    case DType::Float6E2M3: return {2, 3, 1, Specials::None};
    case DType::Float6E3M2: return {3, 2, 3, Specials::None};
    case DType::Float4E2M1: return {2, 1, 1, Specials::None};
    default: unsupported("cannot convert ", dtype, " elements");
  }
}

// float8_e8m0 is a bare exponent. It rounds up, as scales must.
uint8_t encode_exponent(double value, bool saturate) {
  const double size = std::clamp(std::abs(value), 0x1p-127, 0x1p127);
  if (std::isnan(value) || (!saturate && size != std::abs(value))) return 255;
  const int exponent = std::ilogb(size);
  return exponent + 127 + (size > power_of_two(exponent) ? 1 : 0);
}

}  // namespace

void decode_minifloats(DType dtype, const void* from, double* to, int64_t count) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  if (dtype == DType::Float8E8M0) {
    for (int64_t i = 0; i < count; ++i)
      to[i] = bytes[i] == 255 ? NAN : power_of_two(bytes[i] - 127);
    return;
  }
  const Format format = format_of(dtype);
  const bool wide = size_of(dtype) == 2;
  for (int64_t i = 0; i < count; ++i) {
    to[i] = format.decode(wide ? static_cast<const uint16_t*>(from)[i] : bytes[i]);
  }
}

void encode_minifloats(DType dtype, const double* from, void* to, int64_t count, bool saturate) {
  auto* bytes = static_cast<uint8_t*>(to);
  if (dtype == DType::Float8E8M0) {
    for (int64_t i = 0; i < count; ++i) bytes[i] = encode_exponent(from[i], saturate);
    return;
  }
  const Format format = format_of(dtype);
  if (size_of(dtype) == 2) {
    for (int64_t i = 0; i < count; ++i)
      static_cast<uint16_t*>(to)[i] = format.encode(from[i], false);
  } else {
    for (int64_t i = 0; i < count; ++i) bytes[i] = format.encode(from[i], saturate);
  }
}

}  // namespace graphkiln
