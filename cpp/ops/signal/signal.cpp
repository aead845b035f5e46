// Fourier transforms, and the windows and filter banks that go with them.

#include <numbers>

#include "base/system/cancellation.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/signal/fourier.h"
#include "ops/support/rows.h"

namespace graphkiln {
namespace {

// An input that holds one integer of at least `least`.
Dim size_from(Inference& rule, size_t input, std::string_view name, int64_t least = 1) {
  const Dims elements = rule.elements(input);
  require(elements.size() == 1, name, " must be one number");
  const Dim& size = elements[0];
  require(!size.is_constant() || size.value() >= least, name, " cannot be ", size);
  return size;
}

// The last axis holds a real number, or the two parts of a complex one.
void check_parts(const Dim& parts, bool must_be_real) {
  require(!differ(parts, 1) || !differ(parts, 2), "the last axis has ", parts,
          " parts, not 1 or 2");
  require(!must_be_real || !differ(parts, 1), "a one-sided transform needs a real signal");
}

// Cut, or padded with zeros, to `length`.
template <class T>
Fourier::Signal read_signal(std::span<const T> values, int64_t parts, int64_t length) {
  Fourier::Signal signal = cancellable_vector<std::complex<double>>(length);
  cancellable_for(std::min(length, std::ssize(values) / parts), [&](int64_t i) {
    signal[i] = {values[i * parts], parts == 2 ? values[2 * i + 1] : 0};
  });
  return signal;
}

template <class T>
void write_signal(const Fourier::Signal& signal, int64_t parts, std::span<T> values) {
  for (int64_t i = 0; i < std::ssize(values) / parts; ++i) {
    values[i * parts] = static_cast<T>(signal[i].real());
    if (parts == 2) values[2 * i + 1] = static_cast<T>(signal[i].imag());
  }
}

size_t signal_axis(const Tensor* given, size_t rank) {
  const size_t axis = normalize_axis(given != nullptr ? given->to_int() : -2, rank);
  require(axis + 1 < rank, "the last axis holds the parts of numbers, and cannot be transformed");
  return axis;
}

void infer_dft(Inference& rule) {
  const bool inverse = rule.attributes.flag("inverse");
  const bool one_sided = rule.attributes.flag("onesided");
  const bool to_real = inverse && one_sided;
  Dims shape = rule.shape(0);
  rule.set_shape(unknown_dims(shape.size()));
  const size_t axis = signal_axis(rule.has(2) ? &rule.tensor(2) : nullptr, shape.size());
  check_parts(shape.back(), one_sided && !inverse);
  const Dim natural = to_real ? (shape[axis] - 1) * 2 : shape[axis];
  const Dim length = rule.has(1) ? size_from(rule, 1, "dft_length") : natural;
  require(!length.is_constant() || length.value() > 0, "the signal is too short to transform");
  shape[axis] = one_sided && !inverse ? length / 2 + 1 : length;
  shape.back() = to_real ? 1 : 2;
  rule.set_shape(std::move(shape));
}

// The inverse is the forward transform between conjugates.
Fourier::Signal inverted(const Fourier& fourier, Fourier::Signal spectrum, bool one_sided) {
  const size_t length = spectrum.size();
  for (size_t k = 0; k < length; ++k) {
    const bool mirrored = one_sided && k > length / 2;
    spectrum[k] = std::conj(spectrum[mirrored ? length - k : k]);
  }
  Fourier::Signal signal = fourier(std::move(spectrum));
  for (auto& value : signal) value = std::conj(value) / static_cast<double>(length);
  return signal;
}

void dft(Call& call) {
  const bool inverse = call.attributes.flag("inverse");
  const bool one_sided = call.attributes.flag("onesided");
  const Tensor& input = call.in(0);
  const Tensor& output = call.out();
  const size_t axis = signal_axis(call.has(2) ? &call.in(2) : nullptr, input.rank());
  const int64_t length = call.has(1) ? call.in(1).to_int() : (inverse ? output : input).shape[axis];
  const Fourier fourier(length);
  dispatch_floats(input.dtype, [&]<class T>() {
    map_rows<T>(input, output, only(axis) | only(input.rank() - 1), [&](auto x, auto y, int64_t) {
      Fourier::Signal signal = read_signal(x, input.shape.back(), length);
      signal =
          inverse ? inverted(fourier, std::move(signal), one_sided) : fourier(std::move(signal));
      write_signal(signal, output.shape.back(), y);
    });
  });
}

// PyTorch's older exporter leaves out the last axis of a real signal.
void infer_stft(Inference& rule) {
  const bool one_sided = rule.attributes.flag("onesided", true);
  rule.expect_same_types(0, 2);
  rule.set_shape(unknown_dims(4));
  const Dims& shape = rule.rank(0) == 2 ? rule.shape(0) : rule.shape(0, 3);
  if (shape.size() == 3) check_parts(shape[2], one_sided);
  Dim length = rule.has(2) ? rule.shape(2, 1)[0] : shape[1];
  if (rule.has(3)) {
    const Dim given = size_from(rule, 3, "frame_length");
    length = rule.has(2) ? unify(length, given, "the lengths of window and frame") : given;
  }
  const Dim slack = shape[1] - length;
  require(length != 0 && (!slack.is_constant() || slack.value() >= 0), "frames of ", length,
          " samples do not fit a signal of ", shape[1]);
  const Dim frames = slack / size_from(rule, 1, "frame_step") + 1;
  rule.set_shape({shape[0], frames, one_sided ? length / 2 + 1 : length, 2});
}

void stft(Call& call) {
  const Tensor& input = call.in(0);
  const int64_t samples = input.shape[1];
  const int64_t parts = input.rank() == 3 ? input.shape[2] : 1;
  const int64_t step = call.in(1).to_int();
  const int64_t frames = call.out().shape[1];
  const std::vector<double> window =
      call.has(2) ? call.in(2).to_doubles()
                  : std::vector<double>(call.has(3) ? call.in(3).to_int() : samples, 1);
  const int64_t length = std::ssize(window);
  const Fourier fourier(length);
  const Rows spectra = Rows::writing(call.out(), axes_from(2));
  dispatch_floats(input.dtype, [&]<class T>() {
    const std::span<const T> values = input.span<T>();
    spectra.for_each([&](int64_t i) {
      const int64_t start = i / frames * samples + i % frames * step;
      Fourier::Signal frame = read_signal(values.subspan(start * parts), parts, length);
      for (int64_t k = 0; k < length; ++k) frame[k] *= window[k];
      write_signal(fourier(std::move(frame)), 2, spectra.row<T>(i));
    });
  });
}

void set_named_type(Inference& rule) {
  const DType dtype = dtype_from_onnx(rule.attributes.integer("output_datatype", 1));
  require(is(dtype, Numbers), "output_datatype cannot be ", dtype);
  rule.set_type(0, dtype);
}

void infer_window(Inference& rule) {
  set_named_type(rule);
  rule.set_shape({size_from(rule, 0, "the size", 0)});
}

// a - b cos(t) + c cos(2t) over one turn of t.
void cosine_window(Call& call, double a, double b, double c = 0) {
  const Tensor window = Tensor::empty(DType::Float64, call.out().shape);
  const double period =
      static_cast<double>(window.count()) - (call.attributes.flag("periodic", true) ? 0 : 1);
  cancellable_for(window.count(), [&, values = window.as<double>()](int64_t i) {
    const double angle = 2 * std::numbers::pi * static_cast<double>(i) / period;
    const double cosine = std::cos(angle);
    values[i] = a - b * cosine + c * (2 * cosine * cosine - 1);
  });
  convert(window, call.out());
}

void hann(Call& call) { cosine_window(call, 0.5, 0.5); }
void blackman(Call& call) { cosine_window(call, 0.42, 0.5, 0.08); }
void hamming(Call& call) {
  cosine_window(call, call.attributes.real("alpha", 0.54F), call.attributes.real("beta", 0.46F));
}

void infer_mel_matrix(Inference& rule) {
  set_named_type(rule);
  rule.expect(2, Integers);
  rule.set_shape({size_from(rule, 1, "dft_length") / 2 + 1, size_from(rule, 0, "num_mel_bins", 0)});
}

// The spectrum's bins at which the triangles start, peak and end. They are evenly spaced in mels,
// and as in the standard's cases, the last lies one step short of the upper edge.
Ints mel_corners(Call& call) {
  const int64_t bins = call.out().shape[0];
  const double bins_per_hertz = (call.in(1).to_double() + 1) / call.in(2).to_double();
  const double lower = call.in(3).to_double();
  const double upper = call.in(4).to_double();
  require(bins_per_hertz > 0 && lower >= 0 && lower <= upper &&
              upper * bins_per_hertz < static_cast<double>(bins + 1),
          "the band from ", lower, " to ", upper, " Hz does not lie within half the sample rate");
  Ints corners = cancellable_vector<int64_t>(call.out().shape[1] + 2);
  const double first = std::log1p(lower / 700);
  const double step = (std::log1p(upper / 700) - first) / static_cast<double>(corners.size());
  cancellable_for(std::ssize(corners), [&](int64_t i) {
    const double hertz = i == 0 ? lower : 700 * std::expm1(first + static_cast<double>(i) * step);
    corners[i] = std::min(static_cast<int64_t>(hertz * bins_per_hertz), bins - 1);
  });
  return corners;
}

void mel_matrix(Call& call) {
  const Ints corners = mel_corners(call);
  const int64_t bands = call.out().shape[1];
  const Tensor& y = call.out();
  const Tensor matrix = y.dtype == DType::Float32 ? y : Tensor::empty(DType::Float64, y.shape);
  zero_elements(matrix.dtype, matrix.data, matrix.count());
  dispatch_floats(matrix.dtype, [&]<class T>() {
    cancellable_for(bands, [&, weights = matrix.as<T>()](int64_t band) {
      const int64_t peak = corners[band + 1];
      for (int64_t bin = corners[band]; bin <= corners[band + 2]; ++bin) {
        const int64_t foot = corners[bin < peak ? band : band + 2];
        weights[bin * bands + band] = bin == peak ? 1
                                                  : static_cast<T>(std::abs(bin - foot)) /
                                                        static_cast<T>(std::abs(peak - foot));
      }
    });
  });
  if (matrix.dtype != y.dtype) convert(matrix, y);
}

const Operators registered{
    {.name = "DFT",
     .inputs = {1, 3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_dft,
     .kernel = dft},
    {.name = "STFT",
     .inputs = {2, 4},
     .types = Floats,
     .flags = Widens,
     .infer = infer_stft,
     .kernel = stft},
    {.name = "HannWindow", .types = Integers, .infer = infer_window, .kernel = hann},
    {.name = "HammingWindow", .types = Integers, .infer = infer_window, .kernel = hamming},
    {.name = "BlackmanWindow", .types = Integers, .infer = infer_window, .kernel = blackman},
    {.name = "MelWeightMatrix",
     .inputs = {5},
     .types = Integers,
     .infer = infer_mel_matrix,
     .kernel = mel_matrix},
};

}  // namespace
}  // namespace graphkiln
