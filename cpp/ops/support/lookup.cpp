#include "ops/support/lookup.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"

#include <bit>
#include <chrono>
#include <cmath>

namespace graphkiln {

Tensor list_among(const Attributes& attributes, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    const Attribute* attribute = attributes.find(name);
    if (attribute == nullptr) continue;
    Tensor list;
    if (const auto* ints = std::get_if<Ints>(attribute)) {
      list = Tensor::of(*ints);
    } else if (const auto* reals = std::get_if<std::vector<float>>(attribute)) {
      list = Tensor::of(*reals);
    } else if (const auto* strings = std::get_if<std::vector<std::string>>(attribute)) {
      list = Tensor::of(*strings);
    } else {
      const auto& tensor = attributes.get<Tensor>(name);
      return tensor.reshaped({tensor.count()});
    }
    if (list.count() > 0) return list;
  }
  return {};
}

Tensor required_list(const Attributes& attributes, std::initializer_list<std::string_view> names) {
  if (Tensor list = list_among(attributes, names)) return list;
  std::string listed;
  for (const std::string_view name : names)
    listed += cat(listed.empty() ? "" : " or ", quote(name));
  fail("attribute ", listed, " is missing");
}

SaltedHash::SaltedHash()
    : salt(static_cast<size_t>(std::chrono::steady_clock::now().time_since_epoch().count()) *
           0x9e3779b97f4a7c15U) {}

Lookup::Lookup(const Tensor& keys) : keys_(keys ? keys : Tensor::of(Ints{})) {
  int64_t position = 0;
  if (keys_.dtype == DType::String) {
    for (const std::string& key : keys_.span<std::string>()) strings_[key] = position++;
  } else {
    for (const int64_t key : bits_of(keys_)) numbers_[key] = position++;
  }
}

Ints Lookup::bits_of(const Tensor& numbers) const {
  if (!is(keys_.dtype, Floats)) return numbers.to_ints();
  const std::vector<double> reals = numbers.to_doubles();
  Ints bits;
  bits.reserve(reals.size());
  cancellable_for(std::ssize(reals), [&](int64_t i) {
    const double number = reals[i];
    bits.push_back(std::isnan(number) ? -1 : number == 0 ? 0 : std::bit_cast<int64_t>(number));
  });
  return bits;
}

Ints Lookup::find(const Tensor& elements) const {
  Ints positions = cancellable_vector(elements.count(), size());
  if (positions.empty() || size() == 0) return positions;
  require((elements.dtype == DType::String) == (keys_.dtype == DType::String), "it cannot look up ",
          elements.dtype, " among keys of type ", keys_.dtype);
  const auto search = [&](const auto& table, const auto& wanted) {
    parallel_ranges(std::ssize(positions), 16, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const auto found = table.find(wanted[i]);
        if (found != table.end()) positions[i] = found->second;
      }
    });
  };
  if (keys_.dtype == DType::String) {
    search(strings_, elements.span<std::string>());
  } else {
    search(numbers_, bits_of(elements));
  }
  return positions;
}

}  // namespace graphkiln
