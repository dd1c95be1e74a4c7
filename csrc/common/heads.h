// How attention divides keys, and how the cache holds them. Only plain data may live here.
#pragma once

#include "common/numbers.h"

namespace tt {

constexpr int kSegment = 256;  // keys, by absolute position, that share one softmax pass

// Attention multiplies its weights by a column of a segment's values, of at most 16 value lengths.
constexpr float kValueLength = 8000, kWeightLength = 16000;
static_assert(kWeightLength * 16 * kValueLength < 0.96 * 0x1p31);
static_assert(kSegment == 16 * 16);
// With int16, a smaller weight is 0: its square would be subnormal.
constexpr float kLeastWeight = 1e-10f;

enum class Keys { kCausal, kAll, kSource };

// One head in a block of the cache, as lines of 16 words. A word is a float, or two int16: two
// dimensions of a key, or one dimension of two values.
//   keys     [key_lines][kBlock]
//   values   [padded_size / 16][kBlock, or half of it][16]
//   scales   [kBlock] of the keys and [kBlock] of the values, with int16 only
struct HeadLayout {
  Input input;
  int size, padded_size;
  int key_lines;
  size_t scales, stride;  // in words
};

}  // namespace tt
