// Parsers of the quantised types whose blocks hold each weight's code.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/quantized.h"

namespace tt {
namespace {

using Bytes = const uint8_t*;

template <class T>
T read(Bytes from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

constexpr uint16_t kHalfSign = 0x8000;

// GGUF's way to store fields of a few bits: `Run` bytes hold the first `Run` fields in their lowest
// bits, the next `Run` above those, and so on. With `At`, the fields become the codes' upper bits.
template <int Bits, int Run, int At = 0>
void unpack(Bytes __restrict from, int count, uint8_t* __restrict codes) {
  for (const uint8_t* end = codes + count; codes < end; from += Run) {
    for (int shift = 0; shift < 8; shift += Bits, codes += Run) {
      for (int i = 0; i < Run; i++) {
        const uint8_t field = (from[i] >> shift & ((1 << Bits) - 1)) << At;
        codes[i] = At ? codes[i] | field : field;
      }
    }
  }
}

// A float16 scale, perhaps a float16 offset, perhaps a word of fifth bits, and 32 nibbles.
template <bool HasOffset, bool HasFifthBits>
void parse_nibbles(Bytes block, int index, Superblock& to) {
  uint8_t* codes = to.codes + index * kQuantGroup;
  to.scales[index] = read<uint16_t>(block), block += 2;
  if (HasOffset) to.offsets[index] = read<uint16_t>(block), block += 2;
  unpack<4, 16>(block + 4 * HasFifthBits, kQuantGroup, codes);
  for (int i = 0; HasFifthBits && i < kQuantGroup; i += 4) {
    // The product moves bit j of a nibble to the lowest bit of byte j.
    const uint32_t spread = (read<uint32_t>(block) >> i & 15) * 0x00204081 & 0x01010101;
    const uint32_t four = read<uint32_t>(codes + i) | spread << 4;
    std::memcpy(codes + i, &four, sizeof four);
  }
}

void parse_q8_0(Bytes block, int index, Superblock& to) {
  to.scales[index] = read<uint16_t>(block);
  std::transform(block + 2, block + 2 + kQuantGroup, to.codes + index * kQuantGroup,
                 [](uint8_t value) { return value ^ 0x80; });
}

void parse_mxfp4(Bytes block, int index, Superblock& to) {
  to.scales[index] = block[0];
  unpack<4, 16>(block + 1, kQuantGroup, to.codes + index * kQuantGroup);
}

// A float32 scale and 32 E4M3 numbers. The kernels know no NaN code, so the scale stands in for it.
void parse_fp8(Bytes block, int index, Superblock& to) {
  Bytes codes = block + 4;
  const bool has_nan =
      std::count_if(codes, codes + kQuantGroup, [](uint8_t code) { return (code & 0x7f) == 0x7f; });
  to.scales[index] = has_nan ? 0x7fc00000 : read<uint32_t>(block);
  std::copy_n(codes, kQuantGroup, to.codes + index * kQuantGroup);
}

// These types subtract a minimum, where we add an offset.
void read_scale_and_minimum(Bytes from, Superblock& to) {
  to.super_scale = read<uint16_t>(from), to.super_offset = read<uint16_t>(from + 2) ^ kHalfSign;
}

void parse_q2_k(Bytes block, int, Superblock& to) {
  std::copy_n(block, 16, to.scales);
  unpack<2, 32>(block + 16, kSuperblock, to.codes);
  read_scale_and_minimum(block + 80, to);
}

void parse_q3_k(Bytes block, int, Superblock& to) {
  unpack<2, 32>(block + 32, kSuperblock, to.codes);
  unpack<1, 32, 2>(block, kSuperblock, to.codes);
  uint8_t scales[16];
  unpack<4, 8>(block + 96, 16, scales);
  unpack<2, 4, 4>(block + 104, 16, scales);
  for (int g = 0; g < 16; g++) to.scales[g] = scales[g] - 32;
  to.super_scale = read<uint16_t>(block + 108);
}

// Twelve bytes hold eight scales and eight minimums of 6 bits. The first four of each are whole,
// and their bytes' spare bits complete the others' nibbles.
template <bool HasFifthBits>
void parse_q4_k(Bytes block, int, Superblock& to) {
  read_scale_and_minimum(block, to);
  for (int g = 0; g < 4; g++) {
    const uint8_t scale = block[4 + g], minimum = block[8 + g], nibbles = block[12 + g];
    to.scales[g] = scale & 63, to.scales[4 + g] = (nibbles & 15) | scale >> 6 << 4;
    to.offsets[g] = minimum & 63, to.offsets[4 + g] = nibbles >> 4 | minimum >> 6 << 4;
  }
  unpack<4, 32>(block + 16 + 32 * HasFifthBits, kSuperblock, to.codes);
  if (HasFifthBits) unpack<1, 32, 4>(block + 16, kSuperblock, to.codes);
}

void parse_q6_k(Bytes block, int, Superblock& to) {
  unpack<4, 64>(block, kSuperblock, to.codes);
  unpack<2, 32, 4>(block + 128, kSuperblock, to.codes);
  std::copy_n(block + 192, 16, to.scales);
  to.super_scale = read<uint16_t>(block + 208);
}

void parse_iq4_xs(Bytes block, int, Superblock& to) {
  to.super_scale = read<uint16_t>(block);
  uint8_t scales[8];
  unpack<4, 1>(block + 4, 8, scales);
  unpack<2, 1, 4>(block + 2, 8, scales);
  for (int g = 0; g < 8; g++) to.scales[g] = scales[g] - 32;
  unpack<4, 16>(block + 8, kSuperblock, to.codes);
}

// A byte is a fraction of 256, and its first digits in base 3 are codes. They lie as in `unpack`.
template <int Digits, int Run>
void unpack_ternary(Bytes __restrict from, uint8_t* __restrict codes) {
  for (int digit = 0, power = 1; digit < Digits; digit++, power *= 3) {
    for (int i = 0; i < Run; i++) *codes++ = uint8_t(from[i] * power) * 3 >> 8;
  }
}

void parse_tq1_0(Bytes block, int, Superblock& to) {
  unpack_ternary<5, 32>(block, to.codes);
  unpack_ternary<5, 16>(block + 32, to.codes + 160);
  unpack_ternary<4, 4>(block + 48, to.codes + 240);
  to.scales[0] = read<uint16_t>(block + 52);
}

void parse_tq2_0(Bytes block, int, Superblock& to) {
  unpack<2, 32>(block, kSuperblock, to.codes);
  to.scales[0] = read<uint16_t>(block + 64);
}

}  // namespace
}  // namespace tt
