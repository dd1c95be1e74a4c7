// What matmul and attention agree on. As in kernel_set.h, only plain data may live here.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tt {

constexpr int kBlock = 16;    // positions in a cache block, and logical lanes of a reduction
constexpr int kGroup = 64;    // inputs that share one int8 multiplier
constexpr int kTileRows = 6;  // rows whose sums are kept in registers together

// Vectors become int16 by scaling them to a Euclidean length. A dot product is at most the product
// of two lengths, so it fits 32 bits, with a factor of 2 to spare for rounding.
constexpr float kIntLength = 32000;

// What a 32-bit word of a row holds, which also decides the instruction that multiplies it.
enum class Input {
  kFloat,
  kBf16Pairs,   // with the even input in the high half
  kInt16,       // with one scale for each row
  kInt16Fused,  // the same, for a CPU that multiplies and adds in one instruction
  kInt8,        // with a scale for each group of inputs; only quantised weights take it
  kInt8Fused
};
constexpr int kNumInputs = int(Input::kInt8Fused) + 1;

// kClampedSwiglu needs a gated matrix. With the gate g at most a limit, and `up` within it on both
// sides, it is g * sigmoid(1.702 g) * (up + 1).
enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh, kClampedSwiglu };

}  // namespace tt
