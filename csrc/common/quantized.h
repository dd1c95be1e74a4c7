// The one form that every quantised type is read into. Only plain data lives here.
//
// A weight is code * scale + offset, rounded once. Codes are unsigned, and a group of 16 or 32
// inputs shares a scale and an offset. That gives each type's own float32 values exactly.
#pragma once

#include "common/numbers.h"

namespace tt {

constexpr int kQuantGroup = 32;   // inputs whose codes are stored together
constexpr int kSuperblock = 256;  // inputs whose scales are stored together

// Codes of 2, 3 and 6 bits come in groups of 16. With a table, 3 or 4 bits choose one of its codes.
// An FP8 code stands for the E4M3 number with those bits.
enum class Codes {
  k2,
  k3,
  k4,
  k5,
  k6,
  k8,
  kIq1Table,
  kIq2Table,
  kIq3Table,
  kIq4Table,
  kFp4Table,
  kFp8
};

// How a group's scale is stored, and its offset if it has one of its own.
enum class Scales {
  kF32,
  kF16,
  kBf16,
  kExponent,   // a byte e, for 2^(e - 128)
  kByte,       // a signed byte, times the superblock's float16
  kNibble,     // the same with 4 unsigned bits; the offset is in the byte's high half
  kOddEighths  // 4 bits n, for (2n + 1) / 8 times that float16; the high half is the next scale
};

struct QuantLayout {
  Codes codes;
  Scales scales;
  bool has_offsets;
  // A multiple of 1/8. Without offsets of its own, a group's is -zero_point * scale.
  float zero_point;
  int scale_shift = 0;  // 2^scale_shift groups share a scale
};

// One output's weights for up to kSuperblock inputs. Scales and offsets are the bits to store.
struct Superblock {
  uint8_t codes[kSuperblock];
  uint32_t scales[16], offsets[16];
  uint16_t super_scale, super_offset;
};

struct Grid;

// A checkpoint's quantised type.
struct BlockType {
  const char* name;
  int size, bytes;  // of a block
  QuantLayout layout;
  // Reads a block as the one of that index within its superblock.
  void (*parse)(const uint8_t* block, int index, Superblock& to);
  Grid* grid = nullptr;  // that `parse` reads, if any
};

}  // namespace tt
