#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <vector>

namespace graphkiln {

// The forward discrete Fourier transform of one length, in O(n log n) for every length.
class Fourier {
 public:
  using Signal = std::vector<std::complex<double>>;

  explicit Fourier(int64_t length);
  Signal operator()(Signal signal) const;

 private:
  Signal by_factors(Signal signal) const;
  Signal by_convolution(Signal signal) const;

  int64_t length_;
  std::vector<int64_t> factors_;
  Signal roots_;
  // For a length with a large prime factor.
  std::unique_ptr<const Fourier> padded_;
  Signal chirp_, filter_;
};

}  // namespace graphkiln
