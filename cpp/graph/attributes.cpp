#include "graph/attributes.h"

#include <algorithm>

namespace graphkiln {

// Defined here because inlining a variant's copy into every operator slows the build.
Attributes::Attributes() = default;
Attributes::Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}
Attributes::Attributes(const Attributes& other) = default;
Attributes::Attributes(Attributes&& other) noexcept = default;
Attributes::~Attributes() = default;

Attributes& Attributes::operator=(Attributes other) noexcept {
  entries_.swap(other.entries_);
  return *this;
}

const Attribute* Attributes::find(std::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.name == name) return &entry.value;
  }
  return nullptr;
}

void Attributes::set(std::string_view name, Attribute value) {
  Entry entry{std::string(name), std::move(value)};
  erase(entry.name);
  entries_.push_back(std::move(entry));
}

void Attributes::erase(std::string_view name) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.name == name; });
}

int64_t Attributes::integer(std::string_view name, int64_t fallback) const {
  return has(name) ? get<int64_t>(name) : fallback;
}

bool Attributes::flag(std::string_view name, bool fallback) const {
  return has(name) ? get<int64_t>(name) != 0 : fallback;
}

float Attributes::real(std::string_view name, float fallback) const {
  return has(name) ? get<float>(name) : fallback;
}

std::string_view Attributes::text(std::string_view name, std::string_view fallback) const {
  return has(name) ? get<std::string>(name) : fallback;
}

Ints Attributes::ints(std::string_view name, Ints fallback) const {
  if (has(name)) return get<Ints>(name);
  return fallback;
}

void Attributes::refuse(std::string_view name) const {
  fail("attribute ", quote(name), has(name) ? " has the wrong type" : " is missing");
}

bool operator==(const Attributes& a, const Attributes& b) {
  const auto matches = [&](const Attributes::Entry& entry) {
    const auto equals = [&]<class T>(const T& value) {
      const T* other = std::get_if<T>(b.find(entry.name));
      if constexpr (std::is_same_v<T, Tensor>) {
        return other != nullptr && identical(value, *other);
      } else {
        return other != nullptr && value == *other;
      }
    };
    return std::visit(equals, entry.value);
  };
  return a.entries_.size() == b.entries_.size() && std::ranges::all_of(a.entries_, matches);
}

}  // namespace graphkiln
