#include "base/system/crc32.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <wmmintrin.h>
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#endif

namespace graphkiln {
namespace {

// Polynomials over GF(2), modulo the CRC's own. The highest bit is the constant term.
constexpr uint32_t kOne = 1U << 31;

constexpr uint32_t times_x(uint32_t a) { return a >> 1 ^ ((a & 1) != 0 ? 0xedb88320 : 0); }

constexpr uint32_t times(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= (a & kOne) != 0 ? b : 0;
  return product;
}

constexpr uint32_t x_to_the(uint64_t exponent) {
  uint32_t power = kOne;
  for (uint32_t square = times_x(kOne); exponent != 0; exponent /= 2) {
    if (exponent % 2 == 1) power = times(power, square);
    square = times(square, square);
  }
  return power;
}

constexpr auto kBytesShifted = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) table[byte] = times(byte, x_to_the(8));
  return table;
}();

uint32_t add_bytes(uint32_t state, std::string_view bytes) {
  for (const char byte : bytes) state = state >> 8 ^ kBytesShifted[(state ^ byte) & 0xff];
  return state;
}

// `add_blocks` takes as many bytes off the front as suits the processor.
#if defined(__x86_64__)

bool has_instructions() { return __builtin_cpu_supports("pclmul"); }

// Carry-less products move each 16 bytes onto those a block later, until one block is left.
[[gnu::target("pclmul")]] uint32_t add_blocks(uint32_t state, std::string_view& bytes) {
  __m128i lanes[8];
  constexpr size_t block = sizeof lanes;
  if (bytes.size() < block) return state;
  constexpr int64_t low = int64_t{x_to_the(8 * block + 32)} << 1;
  constexpr int64_t high = int64_t{x_to_the(8 * block - 32)} << 1;
  const __m128i shift = _mm_set_epi64x(high, low);
  std::memcpy(lanes, bytes.data(), block);
  lanes[0] ^= _mm_set_epi64x(0, state);
  for (bytes.remove_prefix(block); bytes.size() >= block; bytes.remove_prefix(block)) {
    const auto* next = reinterpret_cast<const __m128i*>(bytes.data());
#pragma GCC unroll 8
    for (__m128i& lane : lanes) {
      lane = _mm_clmulepi64_si128(lane, shift, 0x00) ^ _mm_clmulepi64_si128(lane, shift, 0x11) ^
             _mm_loadu_si128(next++);
    }
  }
  std::array<char, block> last;
  std::memcpy(last.data(), lanes, block);
  return add_bytes(0, {last.data(), block});
}

#elif defined(__aarch64__)

bool has_instructions() { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }

[[gnu::target("+crc")]] uint32_t add_blocks(uint32_t state, std::string_view& bytes) {
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    state = __crc32d(state, word);
  }
  return state;
}

#else

bool has_instructions() { return false; }
uint32_t add_blocks(uint32_t state, std::string_view&) { return state; }

#endif

}  // namespace

uint32_t crc32(std::string_view bytes) {
  const uint32_t state = has_instructions() ? add_blocks(UINT32_MAX, bytes) : UINT32_MAX;
  return ~add_bytes(state, bytes);
}

uint32_t join_crc32(uint32_t first, uint32_t second, size_t second_bytes) {
  return times(first, x_to_the(8 * second_bytes)) ^ second;
}

}  // namespace graphkiln
