#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace graphkiln {

// The CRC-32 of zlib and PNG, as fast as memory where the processor helps.
uint32_t crc32(std::string_view bytes);

// That of two pieces one after the other, from those of the pieces.
uint32_t join_crc32(uint32_t first, uint32_t second, size_t second_bytes);

}  // namespace graphkiln
