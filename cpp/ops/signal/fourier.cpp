#include "ops/signal/fourier.h"
#include "base/system/cancellation.h"
#include "ops/support/scratch.h"

#include <bit>
#include <numbers>

namespace graphkiln {
namespace {

using Complex = std::complex<double>;

constexpr int64_t kLargestFactor = 31;

// The standard's product calls a library to sort out infinities.
Complex times(Complex a, Complex b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// exp(-2 pi i k / n), exact at quarter turns.
Complex root_of_unity(int64_t k, int64_t n) {
  const double angle =
      std::numbers::pi / 2 * static_cast<double>(4 * k % n) / static_cast<double>(n);
  Complex root = std::polar(1.0, -angle);
  for (int64_t quarter = 0; quarter < 4 * k / n; ++quarter) root = {root.imag(), -root.real()};
  return root;
}

// Transforms `count` pairs, whose members lie `gap` apart.
void butterflies(const Complex* x, int64_t gap, int64_t count, Complex root, Complex* y) {
  for (int64_t i = 0; i < count; ++i) {
    const Complex a = x[i];
    const Complex b = x[i + gap];
    y[i] = a + b;
    y[i + count] = times(a - b, root);
  }
}

}  // namespace

Fourier::Fourier(int64_t length) : length_(length) {
  int64_t rest = length;
  for (int64_t factor = 2; factor <= kLargestFactor; ++factor) {
    for (; rest % factor == 0; rest /= factor) factors_.push_back(factor);
  }
  // Roots, a signal and its next pass. A convolution adds a filter, and is up to 4 times as long.
  expect_scratch({length, rest == 1 ? 3 : 16, sizeof(Complex)});
  if (rest == 1) {
    roots_.reserve(length);
    cancellable_for(length, [&](int64_t k) { roots_.push_back(root_of_unity(k, length)); });
    return;
  }
  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length - 1)));
  padded_ = std::make_unique<Fourier>(size);
  chirp_ = cancellable_vector<Complex>(length);
  filter_ = cancellable_vector<Complex>(size);
  int64_t square = 0;
  cancellable_for(length, [&](int64_t k) {
    chirp_[k] = root_of_unity(square, 2 * length);
    filter_[k] = filter_[(size - k) % size] = std::conj(chirp_[k]) / static_cast<double>(size);
    square = (square + 2 * k + 1) % (2 * length);
  });
  filter_ = (*padded_)(std::move(filter_));
}

Fourier::Signal Fourier::operator()(Signal signal) const {
  return padded_ ? by_convolution(std::move(signal)) : by_factors(std::move(signal));
}

// Stockham's ordering: each pass splits `stride` interleaved transforms into `factor` times as
// many.
Fourier::Signal Fourier::by_factors(Signal signal) const {
  Signal next = cancellable_vector<Complex>(length_);
  int64_t stride = 1;
  for (const int64_t factor : factors_) {
    check_cancelled();
    const int64_t part = length_ / factor;
    cancellable_for(part / stride, [&](int64_t group) {
      const int64_t start = group * stride;
      check_cancelled_before(stride);
      if (factor == 2)
        return butterflies(&signal[start], part, stride, roots_[start], &next[2 * start]);
      for (int64_t k = 0; k < factor; ++k) {
        Complex* sums = &next[start * factor + k * stride];
        for (int64_t term = 0, root = k * start; term < factor; ++term) {
          const Complex* values = &signal[start + term * part];
          for (int64_t i = 0; i < stride; ++i)
            sums[i] = (term > 0 ? sums[i] : 0) + times(values[i], roots_[root]);
          root += k * part;
          if (root >= length_) root -= length_;
        }
      }
    });
    signal.swap(next);
    stride *= factor;
  }
  return signal;
}

// Bluestein's algorithm. The way back from the spectrum is a forward transform of conjugates.
Fourier::Signal Fourier::by_convolution(Signal signal) const {
  Signal wide = cancellable_vector<Complex>(std::ssize(filter_));
  cancellable_for(length_, [&](int64_t k) { wide[k] = times(signal[k], chirp_[k]); });
  wide = padded_->by_factors(std::move(wide));
  cancellable_for(std::ssize(wide),
                  [&](int64_t k) { wide[k] = std::conj(times(wide[k], filter_[k])); });
  wide = padded_->by_factors(std::move(wide));
  cancellable_for(length_, [&](int64_t k) { signal[k] = times(std::conj(wide[k]), chirp_[k]); });
  return signal;
}

}  // namespace graphkiln
