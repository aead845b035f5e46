#include "onnx/tensor_reader.h"

#include <unistd.h>

#include <array>
#include <charconv>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "base/tensor/copy.h"
#include "onnx/wire.h"

namespace graphkiln {
namespace {

// Empty if there is no such file, or if links make its path too long.
std::string real_path(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  return realpath(path.c_str(), resolved.data()) != nullptr ? resolved.data() : "";
}

// In the Hugging Face cache, the files under REPOSITORY/snapshots are links into REPOSITORY/blobs,
// and from there perhaps into the blobs that all repositories share.
bool links_out_of(const std::string& folder, const std::string& model, const std::string& path) {
  const std::string target = real_path(path);
  const std::string home = real_path(folder);
  if (target.empty() || home.empty()) return access(path.c_str(), F_OK) == 0;
  if (home == "/" || target.starts_with(home + "/")) return false;
  // Loading the model by its real path would reach all of that folder too.
  const std::string real_model = real_path(model);
  if (!real_model.empty() && target.starts_with(real_model.substr(0, real_model.rfind('/') + 1)))
    return false;
  for (size_t end = 0; (end = home.find("/snapshots/", end + 1)) != std::string::npos;) {
    for (const size_t parent : {end, home.rfind('/', end - 1)}) {
      if (target.starts_with(home.substr(0, parent) + "/blobs/")) return false;
    }
  }
  return true;
}

std::string_view field(std::string_view message, uint32_t wanted) {
  Fields fields(message);
  while (const uint32_t number = fields.next()) {
    if (number == wanted) return fields.bytes();
  }
  return {};
}

template <class T>
std::string_view bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

size_t stored_bytes(DType dtype, const Shape& shape) {
  return checked_add(checked_multiply(count_of(shape), bits_of(dtype)), 7) / 8;
}

void expect_bytes(size_t bytes, DType dtype, const Shape& shape) {
  require(is_plain(dtype) && bytes == stored_bytes(dtype, shape), "it holds ", bytes,
          " bytes, which does not fit ", dtype, " of shape ", shape);
}

Tensor from_raw(DType dtype, Shape shape, const Bytes& raw) {
  expect_bytes(raw.view.size(), dtype, shape);
  const auto* bytes = reinterpret_cast<const uint8_t*>(raw.view.data());
  const size_t bits = bits_of(dtype);
  const bool aligned = reinterpret_cast<uintptr_t>(bytes) % size_of(dtype) == 0;
  if (raw.owner && bits >= 8 && aligned && dtype != DType::Bool && !raw.view.empty()) {
    return {dtype, std::move(shape), const_cast<uint8_t*>(bytes), raw.owner};
  }
  if (bits >= 8 && dtype != DType::Bool) {
    const std::shared_ptr<void> copy = copy_weights(raw);
    return {dtype, std::move(shape), copy.get(), copy};
  }
  Tensor tensor = Tensor::empty(dtype, std::move(shape));
  auto* elements = static_cast<uint8_t*>(tensor.data);
  const size_t count = tensor.count();
  if (dtype == DType::Bool) {
    for (size_t i = 0; i < count; ++i) elements[i] = bytes[i] != 0 ? 1 : 0;
  } else {
    for (size_t i = 0; i < count; ++i) {
      const size_t byte = i * bits / 8;
      const unsigned pair = bytes[byte] | (byte + 1 < raw.view.size() ? bytes[byte + 1] << 8 : 0);
      elements[i] = (pair >> (i * bits % 8)) & ((1U << bits) - 1);
    }
  }
  release_pages(raw.owner, bytes, raw.view.size());
  return tensor;
}

// The integer fields hold one element each, or one byte of packed two- or four-bit elements.
Tensor from_integers(DType dtype, Shape shape, const Ints& integers) {
  const size_t size = size_of(dtype);
  std::string raw(integers.size() * size, 0);
  for (size_t i = 0; i < integers.size(); ++i) std::memcpy(&raw[i * size], &integers[i], size);
  Tensor tensor = from_raw(bits_of(dtype) == 6 ? DType::UInt8 : dtype, std::move(shape), {raw, {}});
  tensor.dtype = dtype;
  return tensor;
}

size_t parse_size(std::string_view text) {
  size_t value = 0;
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), value);
  require(problem == std::errc() && end == text.end(), quote(text), " is not a size");
  return value;
}

}  // namespace

std::string_view tensor_name(std::string_view message) { return field(message, 8); }
std::string_view sparse_tensor_name(std::string_view message) {
  return tensor_name(field(message, 1));
}

Bytes TensorReader::external_data(const std::map<std::string_view, std::string_view>& entries,
                                  DType dtype, const Shape& shape) {
  require(entries.contains("location"), "its external data has no location");
  const std::string location(entries.at("location"));
  require(folder_.has_value() || files_.contains(location), "its data is in the file ",
          quote(location), ", so the model must be loaded by its path");
  require(!location.starts_with('/') && cat("/", location, "/").find("/../") == std::string::npos,
          "its data file ", quote(location), " is outside the model's folder");
  if (!files_.contains(location)) {
    const std::string path = cat(*folder_, "/", location);
    require(!links_out_of(*folder_, model_path_, path), "its data file ", quote(location),
            " is a link that leads outside the model's folder");
    provide(location, std::make_shared<File>(path, access_));
  }
  File& file = *files_.at(location);
  const size_t offset = entries.contains("offset") ? parse_size(entries.at("offset")) : 0;
  const size_t length =
      entries.contains("length") ? parse_size(entries.at("length")) : stored_bytes(dtype, shape);
  require(offset <= file.size() && length <= file.size() - offset, "its data file ",
          quote(location), " is truncated");
  expect_bytes(length, dtype, shape);
  return file.weights(offset, length);
}

Tensor TensorReader::read(std::string_view message) {
  Shape shape;
  int64_t type = 0;
  bool external = false;
  std::optional<std::string_view> raw;
  Ints integers;
  std::vector<float> floats;
  std::vector<double> doubles;
  std::vector<std::string> strings;
  std::map<std::string_view, std::string_view> entries;
  Fields fields(message);
  while (const uint32_t number = fields.next()) {
    switch (number) {
      case 1: fields.append_to(shape); break;
      case 2: type = fields.integer(); break;
      case 4: fields.append_to(floats); break;
      case 5:
      case 7:
      case 11: fields.append_to(integers); break;
      case 6: strings.emplace_back(fields.bytes()); break;
      case 9: raw = fields.bytes(); break;
      case 10: fields.append_to(doubles); break;
      case 13: entries[field(fields.bytes(), 1)] = field(fields.bytes(), 2); break;
      case 14: external = fields.integer() == 1; break;
      default: break;
    }
  }
  try {
    const DType dtype = dtype_from_onnx(type);
    require(shape.size() <= kMaxRank, "it has more than ", kMaxRank, " axes");
    if (external) return from_raw(dtype, shape, external_data(entries, dtype, shape));
    if (dtype == DType::String) return Tensor::of(strings).reshaped(shape);
    const bool singles = dtype == DType::Float32 || dtype == DType::Complex64;
    const bool wide = dtype == DType::Float64 || dtype == DType::Complex128;
    require((floats.empty() || singles) && (doubles.empty() || wide) &&
                (integers.empty() || !(singles || wide)),
            "it does not hold ", dtype, " data");
    if (!floats.empty()) return from_raw(dtype, shape, {bytes_of(floats), {}});
    if (!doubles.empty()) return from_raw(dtype, shape, {bytes_of(doubles), {}});
    if (!integers.empty()) return from_integers(dtype, shape, integers);
    return from_raw(dtype, shape, outline_.data_of(raw.value_or("")));
  } catch (const Error& error) {
    raise(error.fault(), cat("tensor ", quote(tensor_name(message)), ": ", error.what()));
  }
}

Tensor TensorReader::read_sparse(std::string_view message, int64_t& spare) {
  Shape shape;
  Fields fields(message);
  while (const uint32_t number = fields.next()) {
    if (number == 3) fields.append_to(shape);
  }
  const Tensor values = read(field(message, 1));
  const int64_t count = values.count();
  const Ints indices = count > 0 ? read(field(message, 2)).to_ints() : Ints{};
  const auto check = [&](bool condition) {
    require(condition, "sparse tensor ", quote(sparse_tensor_name(message)), " has bad indices");
  };
  // Indices are either flat, or one coordinate per axis.
  const Shape extents = std::ssize(indices) == count ? Shape{count_of(shape)} : shape;
  check(shape.size() <= kMaxRank && indices.size() == count * extents.size());
  check(count <= count_of(shape));
  spare -= count_of(shape) - count;
  require(spare >= 0, "sparse tensor ", quote(sparse_tensor_name(message)), " has shape ", shape,
          ", which takes more zeros than a file of this size may ask for");
  Tensor dense = Tensor::zeros(values.dtype, shape);
  auto index = indices.begin();
  for (int64_t i = 0; i < count; ++i) {
    int64_t position = 0;
    for (const int64_t extent : extents) {
      check(*index >= 0 && *index < extent);
      position = position * extent + *index++;
    }
    copy_elements(values.dtype, values.at(i), dense.at(position), 1);
  }
  return dense;
}

}  // namespace graphkiln
