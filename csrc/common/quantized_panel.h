// A panel of quantised weights of any type, in the form of quantized.h.
//
// A superblock is its scales, and then each group's codes. A word holds four inputs' codes, one in
// each byte, which is what the integer dot products take. Codes of under 8 bits share those bytes:
// a group has a line for each bit of a code, first those of the low bits and then of the high ones.
#pragma once

#include "common/functions.h"
#include "common/quantized.h"

namespace tt {
namespace {

constexpr int kQuads = kQuantGroup / 4;  // a quad is four inputs

struct CodeBits {
  int low, high;  // as stored
  int value;      // of the code, after any table
  int group;      // inputs that share a scale

  constexpr int group_bytes(int width) const { return (low + high) * 4 * width; }
};

constexpr CodeBits bits_of(Codes codes) {
  switch (codes) {
    case Codes::k2:
      return {2, 0, 2, 16};
    case Codes::k3:
      return {2, 1, 3, 16};
    case Codes::k4:
      return {4, 0, 4, 32};
    case Codes::k5:
      return {4, 1, 5, 32};
    case Codes::k6:
      return {4, 2, 6, 16};
    case Codes::kIq4Table:
      return {4, 0, 8, 32};
    case Codes::kFp4Table:
      return {4, 0, 5, 32};
    default:
      return {8, 0, 8, 32};
  }
}

// IQ4's values plus 128, and twice the E2M1 numbers plus 16.
constexpr uint8_t kIq4Codes[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                   129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Codes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// A superblock's scales are [output] super scales and super offsets, where the layout has them, and
// then for each group [output] scales and [output] offsets.
struct PanelSizes {
  int width;                     // outputs
  int supers, bytes, per_group;  // `per_group` numbers of `bytes` each
  CodeBits bits;

  constexpr PanelSizes(const QuantLayout& layout, int width)
      : width(width), bits(bits_of(layout.codes)) {
    const Scales kind = layout.scales;
    supers = kind == Scales::kByte || kind == Scales::kNibble ? 1 + layout.has_offsets : 0;
    bytes = kind == Scales::kF32 ? 4 : kind == Scales::kF16 || kind == Scales::kBf16 ? 2 : 1;
    per_group = 1 + (layout.has_offsets && kind != Scales::kNibble);
  }

  constexpr int start_of(int group) const {
    return (2 * supers + group * per_group * bytes) * width;
  }
  constexpr int superblock_bytes(int inputs) const {
    return start_of(inputs / bits.group) + inputs / kQuantGroup * bits.group_bytes(width);
  }
};

// A scale of Scales::kExponent. The first two are subnormal.
TT_INLINE Floats from_exponent(Words e) { return from_bits(e < 2 ? (e + 1) << 21 : (e - 1) << 23); }

// The E4M3 number in a word's top byte.
TT_INLINE Floats from_e4m3(Words top) {
  // Read as if it were normal, a subnormal number is halfway from its value to 2^-6.
  const Floats normal = from_bits((top >> 4 & 0x07f00000u) + (120u << 23));
  const Floats subnormal = fused(normal, splat(2), splat(-0x1p-6f));
  return from_bits(to_bits(subnormal < normal ? subnormal : normal) | (top & 0x80000000u));
}

}  // namespace
}  // namespace tt
