#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace graphkiln {

// A hash map for keys by the hundred thousand, where a look-up in the standard one misses the cache
// several times. Entries lie in the order of their insertion, which is mostly that of their use.
// An insertion may move them.
template <class Key, class Item>
class FlatMap {
 public:
  Item* find(const Key& key) {
    const uint32_t entry = places_[place_of(key, hash_of(key))].entry;
    return entry != kEmpty ? &entries_[entry].second : nullptr;
  }
  bool contains(const Key& key) { return find(key) != nullptr; }

  // The key's item, and whether that is the one just given.
  std::pair<Item&, bool> emplace(const Key& key, Item item) {
    if (2 * entries_.size() >= places_.size()) grow();
    const uint32_t hash = hash_of(key);
    Place& place = places_[place_of(key, hash)];
    const bool is_new = place.entry == kEmpty;
    if (is_new) {
      entries_.emplace_back(key, std::move(item));
      place = {hash, static_cast<uint32_t>(entries_.size() - 1)};
    }
    return {entries_[place.entry].second, is_new};
  }
  Item& operator[](const Key& key) { return emplace(key, {}).first; }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;
  struct Place {
    uint32_t hash = 0, entry = kEmpty;
  };

  // The standard hash of an integer is that integer, so mix it.
  static uint32_t hash_of(const Key& key) {
    return std::hash<Key>()(key) * 0x9e3779b97f4a7c15 >> 32;
  }

  size_t place_of(const Key& key, uint32_t hash) const {
    for (size_t i = hash;; ++i) {
      const Place& place = places_[i &= places_.size() - 1];
      if (place.entry == kEmpty || (place.hash == hash && entries_[place.entry].first == key))
        return i;
    }
  }

  void grow() {
    for (const Place& place : std::exchange(places_, std::vector<Place>(2 * places_.size()))) {
      if (place.entry == kEmpty) continue;
      size_t i = place.hash;
      while (places_[i &= places_.size() - 1].entry != kEmpty) ++i;
      places_[i] = place;
    }
  }

  std::vector<Place> places_ = std::vector<Place>(16);
  std::vector<std::pair<Key, Item>> entries_;
};

}  // namespace graphkiln
