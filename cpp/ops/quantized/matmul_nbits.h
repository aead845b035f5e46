#pragma once

#include <array>

#include "base/tensor/tensor.h"

namespace graphkiln {

// Fails unless the attribute "block_size" may have this value.
void check_block_size(int64_t size);

// Reads codes of 2, 4 or 8 bits, which fill each byte from its low end.
void unpack_codes(const uint8_t* bytes, int64_t bits, std::span<float> to);

// MatMulNBits's zero points in float32, by column and block. Absent ones stay absent.
Tensor unpack_zero_points(const Tensor& zeros, int64_t columns, int64_t blocks, int64_t bits);

// What MatMulBnb4's codes stand for, before they are scaled.
const std::array<float, 16>& bnb4_codebook(int64_t quant_type);

}  // namespace graphkiln
