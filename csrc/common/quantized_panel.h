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
    case Codes::kIq1Table:
      return {2, 1, 5, 16};
    case Codes::kIq2Table:
      return {2, 1, 7, 16};
    case Codes::kIq3Table:
    case Codes::kIq4Table:
      return {4, 0, 8, 32};
    case Codes::kFp4Table:
      return {4, 0, 5, 32};
    default:
      return {8, 0, 8, 32};
  }
}

// IQ1's values in eighths plus 16, IQ2's plus 64, and twice IQ3_XXS's plus 128.
constexpr uint8_t kIq1Codes[16] = {9, 17, 25, 0, 7, 15, 23};
constexpr uint8_t kIq2Codes[16] = {0, 21, 39, 56, 72, 89, 107};
constexpr uint8_t kIq3Codes[16] = {4,   24,  40,  56,  72,  88,  104, 120,
                                   136, 152, 168, 184, 200, 216, 232, 252};
// IQ4's values plus 128, and twice the E2M1 numbers plus 16.
constexpr uint8_t kIq4Codes[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                   129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Codes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

constexpr bool has_table(Codes codes) {
  return Codes::kIq1Table <= codes && codes <= Codes::kFp4Table;
}

constexpr const uint8_t* table_of(Codes codes) {
  return codes == Codes::kIq1Table   ? kIq1Codes
         : codes == Codes::kIq2Table ? kIq2Codes
         : codes == Codes::kIq3Table ? kIq3Codes
         : codes == Codes::kIq4Table ? kIq4Codes
                                     : kFp4Codes;
}

// A superblock's scales are [output] super scales and super offsets, where the layout has them, and
// then for each group [output] scales and [output] offsets. A type whose groups share those numbers
// has only whole superblocks.
struct PanelSizes {
  int width;                     // outputs
  int supers, bytes, per_group;  // `per_group` numbers of `bytes` each
  int shift;                     // 2^shift groups share those numbers
  CodeBits bits;

  constexpr PanelSizes(const QuantLayout& layout, int width)
      : width(width), bits(bits_of(layout.codes)) {
    const Scales kind = layout.scales;
    shift = layout.scale_shift + (kind == Scales::kOddEighths);
    supers = kind >= Scales::kByte ? 1 + layout.has_offsets : 0;
    bytes = kind == Scales::kF32 ? 4 : kind == Scales::kF16 || kind == Scales::kBf16 ? 2 : 1;
    per_group = 1 + (layout.has_offsets && kind != Scales::kNibble);
  }

  constexpr int start_of(int group) const {
    return (2 * supers + (group >> shift) * per_group * bytes) * width;
  }
  // The lowest bit of a group's scale of Scales::kOddEighths.
  constexpr int nibble_of(int group) const { return 4 * (2 * group >> shift & 1); }
  constexpr int superblock_bytes(int inputs) const {
    return start_of(inputs / bits.group) + inputs / kQuantGroup * bits.group_bytes(width);
  }
};

// A scale of Scales::kExponent. The first two are subnormal.
TT_INLINE Floats from_exponent(Words e) { return from_bits(e < 2 ? (e + 1) << 21 : (e - 1) << 23); }

// A scale of Scales::kOddEighths.
TT_INLINE Floats from_odd_eighths(Floats nibble) {
  return fused(nibble, splat(0.25f), splat(0.125f));
}

// The E4M3 number in a word's top byte.
TT_INLINE Floats from_e4m3(Words top) {
  // Read as if it were normal, a subnormal number is halfway from its value to 2^-6.
  const Floats normal = from_bits((top >> 4 & 0x07f00000u) + (120u << 23));
  const Floats subnormal = fused(normal, splat(2), splat(-0x1p-6f));
  return from_bits(to_bits(subnormal < normal ? subnormal : normal) | (top & 0x80000000u));
}

}  // namespace
}  // namespace tt
