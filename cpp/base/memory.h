#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace graphkiln {

constexpr size_t kAlignment = 64;

// Uninitialized memory aligned to `kAlignment`.
std::shared_ptr<void> allocate(size_t bytes);

// The same for memory that lives long: large blocks use huge pages and go straight back to the
// system when freed.
std::shared_ptr<void> allocate_pages(size_t bytes);

// The same for weights. They lie side by side, so that small ones too are in huge pages.
std::shared_ptr<void> allocate_weights(size_t bytes);

// Read-only bytes and whatever keeps them alive.
struct Bytes {
  std::string_view view;
  std::shared_ptr<void> owner;
};

Bytes map_file(const std::string& path);

// Drops the pages of a range from this process's memory if `owner` is a mapped file. They are read
// again when touched.
void release_pages(const std::shared_ptr<void>& owner, const void* start, size_t bytes);

}  // namespace graphkiln
