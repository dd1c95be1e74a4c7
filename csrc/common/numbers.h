// What the kernels agree on. As in isa/kernel_set.h, only plain data may live here.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has no standard headers
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <cstddef>
#include <cstdint>
#endif

namespace tt {

constexpr int kBlock = 16;    // positions in a cache block, and logical lanes of a reduction
constexpr int kGroup = 64;    // inputs that share one int8 multiplier
constexpr int kTileRows = 6;  // rows whose sums a CPU keeps in registers together

// A row of logits' weights are summed in float32 within a chunk, and in double across chunks.
constexpr int kLogitsChunk = 512;

// Vectors become int16 by scaling them to a Euclidean length. A dot product is at most the product
// of two lengths, so it fits 32 bits, with a factor of 2 to spare for rounding.
constexpr float kIntLength = 32000;

// Added to the sum of a row's chosen sigmoids, before its experts' weights are divided by it.
constexpr float kSigmoidSumGuard = 1e-6f;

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
// What a gate passes through before it multiplies.
enum class Gate { kNone, kSigmoid, kSilu, kGeluTanh };

}  // namespace tt
