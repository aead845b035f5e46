#include "base/tensor/number_text.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"

namespace graphkiln {
namespace {

template <class T>
std::string format(T number) {
  if constexpr (std::is_integral_v<T>) {
    return std::to_string(number);
  } else {
    if (std::isnan(number)) return "NaN";
    if (std::isinf(number)) return number < 0 ? "-INF" : "INF";
    std::array<char, 400> text{};  // the least float64 takes 327 characters
    return {text.begin(),
            std::to_chars(text.begin(), text.end(), number, std::chars_format::fixed).ptr};
  }
}

// Without the blanks and the plus sign that `from_chars` refuses.
std::string_view bare(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text = text.substr(0, text.find_last_not_of(blanks) + 1);
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(text.starts_with('+') && !text.starts_with("+-") ? 1 : 0);
}

double parse_real(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  require(end == text.end() && error != std::errc::invalid_argument, quote(text),
          " is not a number");
  // Out of range, only strtod tells infinity from zero.
  return error == std::errc{} ? number : std::strtod(std::string(text).c_str(), nullptr);
}

// In two's complement. Whole numbers keep all their 64 bits, and others are truncated.
uint64_t parse_integer(std::string_view text) {
  const bool negative = text.starts_with('-');
  uint64_t size = 0;
  const auto [end, error] = std::from_chars(text.begin() + (negative ? 1 : 0), text.end(), size);
  if (end != text.end() || error != std::errc{}) {
    const double real = std::abs(parse_real(text));
    require(real < 0x1p64, quote(text), " does not fit an integer");
    size = static_cast<uint64_t>(real);
  }
  return negative ? -size : size;
}

}  // namespace

void format_numbers(const Tensor& numbers, const Tensor& strings) {
  const DType wide = numbers.dtype == DType::Bool ? DType::Int64 : widened(numbers.dtype);
  const Tensor source = converted(numbers, wide);
  dispatch_numbers(wide, [&]<class T>() {
    constexpr int64_t kWorkPerNumber = 128;
    parallel_ranges(source.count(), kWorkPerNumber, [&](int64_t begin, int64_t end) {
      std::transform(source.as<T>() + begin, source.as<T>() + end,
                     strings.as<std::string>() + begin, format<T>);
    });
  });
}

Tensor parse_numbers(const Tensor& strings, DType target) {
  const bool whole = is(target, Integers);
  Tensor numbers = Tensor::empty(whole ? DType::UInt64 : DType::Float64, strings.shape);
  // In order, so that an error always names the first bad string.
  cancellable_for(strings.count(), [&](int64_t i) {
    const std::string& text = strings.as<std::string>()[i];
    check_cancelled_before(std::ssize(text));
    if (whole) {
      numbers.as<uint64_t>()[i] = parse_integer(bare(text));
    } else {
      numbers.as<double>()[i] = parse_real(bare(text));
    }
  });
  return numbers;
}

}  // namespace graphkiln
