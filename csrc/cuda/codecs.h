// Reads the panels that isa/codec_*.h pack, at a width of one warp. A codec has
//
//   kHeaderBytes                            the size of a panel's header, which chunks follow
//   kChunk                                  the inputs in a chunk; the last may have fewer
//   chunk_bytes(inputs)
//   load_quad(chunk, step, quad, output)    the stored bits of four inputs
//   load_scale(chunk, step, output)         those of the step's scale
//   scale_of(stored)
//   floats(stored, step, quad, scale)       the four weights' exact values
//
// and, where its weights meet integers, `codes` or `int16s` in place of `floats`. Loading is apart
// from decoding so that a kernel can load the next step while it works on this one.
#pragma once

#include "common/quantized_panel.h"
#include "cuda/operands.h"

namespace tt {
namespace {

constexpr int kPanelWidth = kWarp;
constexpr int kLineBytes = 4 * kPanelWidth;  // a line is one word for each output

using FourFloats = Vector<float, 4>;

struct Chunk {
  const char* data;
  int inputs;

  // The output's item in a line of T, where lines begin `offset` bytes into the chunk.
  template <class T>
  TT_INLINE T item(int line, int output, int offset = 0) const {
    return load<T>(data + output * int(sizeof(T)) + offset + line * kPanelWidth * int(sizeof(T)));
  }
};

template <class Codec>
TT_INLINE Chunk chunk_of(const char* panel, int inputs, int index) {
  return {panel + Codec::kHeaderBytes + index * size_t(Codec::chunk_bytes(Codec::kChunk)),
          least(Codec::kChunk, inputs - index * Codec::kChunk)};
}

// One output's stored bits for a step.
template <class Codec>
struct StoredStep {
  typename Codec::Quad quads[4];
  typename Codec::StoredScale scale;

  TT_INLINE void read(const Chunk& chunk, unsigned step, int output) {
    TT_UNROLL for (int q = 0; q < 4; q++) quads[q] = Codec::load_quad(chunk, step, q, output);
    scale = Codec::load_scale(chunk, step, output);
  }
};

// Lines of T, of which a quad takes `Lines`. A whole chunk is 8 KiB.
template <class T, int Lines>
struct WholeWeights {
  static constexpr int kWeightBytes = sizeof(T) * Lines / 4;
  static constexpr int kHeaderBytes = 0, kChunk = 256 / kWeightBytes;
  struct Quad {
    T at[Lines];
  };
  struct StoredScale {};
  using Scale = StoredScale;

  static constexpr int chunk_bytes(int inputs) { return inputs * kPanelWidth * kWeightBytes; }

  TT_INLINE static Quad load_quad(const Chunk& chunk, unsigned step, unsigned quad, int output) {
    Quad stored;
    TT_UNROLL for (int i = 0; i < Lines; i++) {
      stored.at[i] = chunk.item<T>((4 * step + quad) * Lines + i, output);
    }
    return stored;
  }
  TT_INLINE static StoredScale load_scale(const Chunk&, int, int) { return {}; }
  TT_INLINE static Scale scale_of(StoredScale) { return {}; }
};

struct F32Codec : WholeWeights<float, 4> {
  TT_INLINE static FourFloats floats(const Quad& w, int, int, Scale) {
    return {w.at[0], w.at[1], w.at[2], w.at[3]};
  }
};

struct F16Codec : WholeWeights<uint16_t, 4> {
  TT_INLINE static FourFloats floats(const Quad& w, int, int, Scale) {
    return {from_half(w.at[0]), from_half(w.at[1]), from_half(w.at[2]), from_half(w.at[3])};
  }
};

// Two inputs share a word, with the even one in the high half.
struct Bf16Codec : WholeWeights<uint32_t, 2> {
  TT_INLINE static FourFloats floats(const Quad& w, int, int, Scale) {
    return {from_bits(w.at[0] & 0xffff0000u), from_bits(w.at[0] << 16),
            from_bits(w.at[1] & 0xffff0000u), from_bits(w.at[1] << 16)};
  }
};

// The high and the low bytes of four int16.
struct Int16Bytes {
  uint32_t high, low;

  TT_INLINE static Int16Bytes of_pairs(uint32_t first, uint32_t second) {
    return {pick_bytes(first, second, 0x7531), pick_bytes(first, second, 0x6420)};
  }
  TT_INLINE int at(int i) const { return int8_t(high >> 8 * i) * 256 + uint8_t(low >> 8 * i); }
};

// The header of these two is a line of the outputs' scales.
struct Int16Codec : WholeWeights<uint32_t, 2> {
  static constexpr int kHeaderBytes = kLineBytes;

  TT_INLINE static Int16Bytes int16s(const Quad& w, Scale) {
    return Int16Bytes::of_pairs(w.at[0], w.at[1]);
  }
};

// For each kGroup inputs: a line of unsigned multipliers, then lines of pairs of signed bytes.
struct Int8Codec {
  static constexpr int kHeaderBytes = kLineBytes, kChunk = 256;
  static constexpr int kGroupBytes = (1 + kGroup) * kPanelWidth, kGroupSteps = kGroup / kStep;
  using Quad = Vector<uint16_t, 2>;
  using StoredScale = uint8_t;
  using Scale = int;

  static constexpr int chunk_bytes(int inputs) { return inputs / kGroup * kGroupBytes; }

  TT_INLINE static Quad load_quad(const Chunk& chunk, unsigned step, unsigned quad, int output) {
    const int line = (step % kGroupSteps * 4 + quad) * 2;
    const int offset = step / kGroupSteps * kGroupBytes + kPanelWidth;
    return {chunk.item<uint16_t>(line, output, offset),
            chunk.item<uint16_t>(line + 1, output, offset)};
  }
  TT_INLINE static StoredScale load_scale(const Chunk& chunk, unsigned step, int output) {
    return chunk.item<uint8_t>(0, output, step / kGroupSteps * kGroupBytes);
  }
  TT_INLINE static Scale scale_of(StoredScale stored) { return stored; }

  TT_INLINE static Int16Bytes int16s(const Quad& w, Scale multiplier) {
    const auto pair = [=](uint16_t bytes) {
      return pick_bytes(int8_t(bytes) * multiplier, int8_t(bytes >> 8) * multiplier, 0x5410);
    };
    return Int16Bytes::of_pairs(pair(w.at[0]), pair(w.at[1]));
  }
};

constexpr uint32_t table_word(Codes codes, int index) {
  uint32_t word = 0;
  for (int i = 0; i < 4; i++) {
    word |= uint32_t(table_of(codes)[4 * index + i]) << 8 * i;
  }
  return word;
}

// The template arguments are the fields of a QuantLayout, with the zero point in eighths.
template <int CodesKind, int ScalesKind, bool HasOffsets, int ZeroEighths, int ScaleShift>
struct QuantizedCodec {
  static constexpr Codes kCodes = Codes(CodesKind);
  static constexpr Scales kScales = Scales(ScalesKind);
  static constexpr int kHeaderBytes = 0, kChunk = kSuperblock;
  static constexpr int kLow = bits_of(kCodes).low, kHigh = bits_of(kCodes).high;
  static constexpr int kScaleSteps = bits_of(kCodes).group / kStep;  // that share a scale

  struct Quad {
    uint32_t low, high;  // the words that hold its codes' bits, among those of other quads
  };
  struct StoredScale {
    uint32_t numbers[2];  // the scale's and the offset's
    uint16_t supers[2];
  };
  struct Scale {
    float scale, offset;
  };

  static constexpr PanelSizes sizes() {
    return PanelSizes({kCodes, kScales, HasOffsets, ZeroEighths / 8.0f, ScaleShift}, kPanelWidth);
  }
  static constexpr int chunk_bytes(int inputs) { return sizes().superblock_bytes(inputs); }

  TT_INLINE static Quad load_quad(const Chunk& chunk, unsigned step, unsigned quad, int output) {
    const int offset = sizes().start_of(chunk.inputs / (kScaleSteps * kStep));
    const int first_line = step / 2 * (kLow + kHigh);
    const auto word = [&](int line, int bits) {
      return chunk.item<uint32_t>(line + step % 2 * bits / 2 + quad * bits / 8, output, offset);
    };
    return {word(first_line, kLow), kHigh ? word(first_line + kLow, kHigh) : 0};
  }

  TT_INLINE static StoredScale load_scale(const Chunk& chunk, unsigned step, int output) {
    constexpr PanelSizes kSizes = sizes();
    const int offset = sizes().start_of(step / kScaleSteps);
    StoredScale stored = {};
    TT_UNROLL for (int i = 0; i < kSizes.per_group; i++) {
      stored.numbers[i] = kSizes.bytes == 4   ? chunk.item<uint32_t>(i, output, offset)
                          : kSizes.bytes == 2 ? chunk.item<uint16_t>(i, output, offset)
                                              : chunk.item<uint8_t>(i, output, offset);
    }
    TT_UNROLL for (int i = 0; i < kSizes.supers; i++) {
      stored.supers[i] = chunk.item<uint16_t>(i, output);
    }
    if (kScales == Scales::kOddEighths) stored.numbers[0] >>= kSizes.nibble_of(step / kScaleSteps);
    return stored;
  }

  TT_INLINE static Scale scale_of(const StoredScale& stored) {
    const float scale = number(stored, 0);
    return {scale, HasOffsets ? number(stored, 1) : scale * (-ZeroEighths / 8.0f)};
  }

  // A code in each byte.
  TT_INLINE static uint32_t codes(const Quad& stored, unsigned step, unsigned quad) {
    const auto bits = [=](uint32_t word, int count) {
      return word >> (step % 2 * 4 + quad) * count % 8 & 0x01010101u * ((1 << count) - 1);
    };
    const uint32_t joined = bits(stored.low, kLow) | (kHigh ? bits(stored.high, kHigh) << kLow : 0);
    return has_table(kCodes) ? look_up(joined) : joined;
  }

  TT_INLINE static FourFloats floats(const Quad& stored, unsigned step, unsigned quad, Scale by) {
    const uint32_t four = codes(stored, step, quad);
    FourFloats weights;
    TT_UNROLL for (int i = 0; i < 4; i++) {
      // A byte is put under 2^23's exponent, which is faster than a conversion.
      const float code = kCodes == Codes::kFp8
                             ? from_e4m3(four << (24 - 8 * i))
                             : from_bits(pick_bytes(four, 0x4b000000, 0x7650 + i)) - 0x1p23f;
      weights.at[i] = fused(code, by.scale, by.offset);
    }
    return weights;
  }

 private:
  TT_INLINE static float number(const StoredScale& stored, int which) {
    const uint32_t bits = stored.numbers[kScales == Scales::kNibble ? 0 : which];
    switch (kScales) {
      case Scales::kF32:
        return from_bits(bits);
      case Scales::kF16:
        return from_half(bits);
      case Scales::kBf16:
        return from_bits(bits << 16);
      case Scales::kExponent:
        return from_exponent(bits);
      case Scales::kByte:
        return from_half(stored.supers[which]) * float(int8_t(bits));
      case Scales::kOddEighths:
        return from_half(stored.supers[0]) * from_odd_eighths(float(bits & 15));
      default:
        return from_half(stored.supers[which]) * float(bits >> 4 * which & 15);
    }
  }

  // Looks each byte up in both halves of the table, and keeps the half that its fourth bit names.
  TT_INLINE static uint32_t look_up(uint32_t indices) {
    constexpr uint32_t kFirst = table_word(kCodes, 0), kSecond = table_word(kCodes, 1);
    constexpr uint32_t kThird = table_word(kCodes, 2), kFourth = table_word(kCodes, 3);
    const uint32_t within = indices & 0x07070707,
                   selector = pick_bytes(within | within >> 4, 0, 0x4420);
    if (kLow + kHigh == 3) return pick_bytes(kFirst, kSecond, selector);
    const uint32_t is_upper = (indices >> 3 & 0x01010101) * 255;
    return (pick_bytes(kFirst, kSecond, selector) & ~is_upper) |
           (pick_bytes(kThird, kFourth, selector) & is_upper);
  }
};

}  // namespace
}  // namespace tt
