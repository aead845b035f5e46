#pragma once

#include <cstddef>
#include <memory>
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

// Zeroed pages that take memory only once they are written, and count against no budget.
std::shared_ptr<void> reserve_pages(size_t bytes);

// Read-only bytes and whatever keeps them alive.
struct Bytes {
  std::string_view view;
  std::shared_ptr<void> owner;
};

// Empty, with errno set, if it fails.
Bytes map_file(int descriptor, size_t bytes);
bool is_mapped_file(const std::shared_ptr<void>& owner);

// An aligned copy, which replaces the pages of a mapped file as it grows.
std::shared_ptr<void> copy_weights(const Bytes& bytes);

// Drops the pages of a range from this process's memory if `owner` is a mapped file. They are read
// again when touched.
void release_pages(const std::shared_ptr<void>& owner, const void* start, size_t bytes);

}  // namespace graphkiln
