// The codec of quantised weights, whose panels common/quantized_panel.h describes.
#pragma once

#include "codec.h"
#include "common/quantized_panel.h"

namespace tt {
namespace {

size_t superblock_bytes(const QuantLayout& layout, int inputs) {
  return PanelSizes(layout, kPanelWidth).superblock_bytes(inputs);
}

struct GroupScales {
  Floats scales[kPanelVectors], offsets[kPanelVectors];
};

// Reads a superblock's scales as floats, and returns where its codes begin.
[[gnu::noinline]] const char* read_scales(const QuantLayout& layout, const char* w, int num_groups,
                                          GroupScales* to) {
  const PanelSizes sizes(layout, kPanelWidth);
  const Floats zero_point = splat(0 - layout.zero_point);  // never -0
  Floats supers[2][kPanelVectors];
  TT_UNROLL for (int i = 0; i < 2 * kPanelVectors; i++) {
    const int which = i / kPanelVectors;
    supers[which][i % kPanelVectors] =
        which < sizes.supers ? load_halves(w + 2 * i * kLanes) : Floats{};
  }
  int g = 0;  // the group that is being read
  // number(at, super, which) is a vector of scales or, with `which`, of offsets.
  auto read = [&, has_offsets = layout.has_offsets](auto number) TT_LAMBDA {
    for (GroupScales* group = to; g < num_groups; g++, group++) {
      const char* at = w + sizes.start_of(g);
      TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
        const char* own = at + v * kLanes * sizes.bytes;
        const Floats scales = group->scales[v] = number(own, supers[0][v], 0);
        group->offsets[v] = has_offsets ? number(own, supers[1][v], 1) : scales * zero_point;
      }
    }
  };
  switch (layout.scales) {
    case Scales::kF32:
      read([](const char* at, Floats, int which) { return load(at + which * 4 * kPanelWidth); });
      break;
    case Scales::kF16:
      read([](const char* at, Floats, int which) {
        return load_halves(at + which * 2 * kPanelWidth);
      });
      break;
    case Scales::kBf16:
      read([](const char* at, Floats, int which) {
        return (Floats)(load_shorts(at + which * 2 * kPanelWidth) << 16);
      });
      break;
    case Scales::kExponent:
      read([](const char* at, Floats, int which) {
        return from_exponent(load_bytes(at + which * kPanelWidth));
      });
      break;
    case Scales::kByte:
      read([](const char* at, Floats super, int which) {
        return super * to_floats(load_signed_bytes(at + which * kPanelWidth));
      });
      break;
    case Scales::kNibble:
      read([](const char* at, Floats super, int which) {
        return super * to_floats(load_bytes(at) >> 4 * which & 15);
      });
      break;
    case Scales::kOddEighths:
      read([&](const char* at, Floats super, int) {
        return super * from_odd_eighths(to_floats(load_bytes(at) >> sizes.nibble_of(g) & 15));
      });
  }
  return w + sizes.start_of(num_groups);
}

// What all kinds of code share: packing, which is not worth compiling once for each.
struct QuantizedWeights {
  // The layout of weights that are quantised at load.
  static constexpr QuantLayout kOwnLayout = {Codes::k8, Scales::kBf16, false, 128};

  static bool lay_out(Panel& panel, const PanelSource& source) {
    panel.layout = source.blocks ? source.blocks->layout : kOwnLayout;
    panel.inputs = padded(source.inputs, kQuantGroup);
    panel.bytes =
        panel.inputs / kSuperblock * superblock_bytes(panel.layout, kSuperblock) +
        (panel.inputs % kSuperblock ? superblock_bytes(panel.layout, panel.inputs % kSuperblock)
                                    : 0);
    return true;
  }

  static bool pack(const Panel& panel, const PanelSource& source, float*) {
    const CodeBits bits = bits_of(panel.layout.codes);
    const PanelSizes sizes(panel.layout, kPanelWidth);
    const size_t stride = superblock_bytes(panel.layout, kSuperblock);
    for_each_piece(source.inputs, [&](int output, int first, int count) {
      Superblock block;
      if (const BlockType* type = source.blocks) {
        auto* from = reinterpret_cast<const uint8_t*>(source.rows[output].data) +
                     size_t(first / type->size) * type->bytes;
        for (int i = 0; i * type->size < count; i++) type->parse(from + i * type->bytes, i, block);
      } else {
        quantize(source, output, first, count, block);
      }
      count = padded(count, kQuantGroup);
      char* to = panel.data + first / kSuperblock * stride;
      if (sizes.supers > 0) store(to + 2 * output, block.super_scale);
      if (sizes.supers > 1) store(to + 2 * (kPanelWidth + output), block.super_offset);
      to += sizes.start_of(0);
      for (int g = 0; (g << sizes.shift) * bits.group < count; g++) {
        for (int i = 0; i < sizes.per_group; i++, to += sizes.bytes * kPanelWidth) {
          const uint32_t number = i ? block.offsets[g] : block.scales[g];
          if (sizes.bytes == 1) store(to + output, uint8_t(number));
          if (sizes.bytes == 2) store(to + 2 * output, uint16_t(number));
          if (sizes.bytes == 4) store(to + 4 * output, number);
        }
      }
      to += 4 * output;
      for (const uint8_t* codes = block.codes; codes < block.codes + count; codes += kQuantGroup) {
        to = bits.low == 4   ? pack_bits<4>(codes, 0, to)
             : bits.low == 2 ? pack_bits<2>(codes, 0, to)
                             : pack_bits<8>(codes, 0, to);
        if (bits.high == 1) to = pack_bits<1>(codes, bits.low, to);
        if (bits.high == 2) to = pack_bits<2>(codes, bits.low, to);
      }
    });
    return true;
  }

 private:
  // Writes `Bits` bits of a group's codes, from bit `first` up, and returns the next line.
  template <int Bits>
  TT_INLINE static char* pack_bits(const uint8_t* codes, int first, char* to) {
    TT_UNROLL for (int line = 0; line < Bits; line++, to += kLineBytes) {
      uint32_t word = 0;
      TT_UNROLL for (int shift = 0; shift < 8; shift += Bits, codes += 4) {
        word |= (load<uint32_t>(codes) >> first & 0x01010101u * ((1 << Bits) - 1)) << shift;
      }
      store(to, word);
    }
    return to;
  }

  static void quantize(const PanelSource& source, int output, int first, int count,
                       Superblock& to) {
    float values[kSuperblock], unused[2];
    read_floats(source, output, first, count, values);
    for (int g = 0; g * kQuantGroup < count; g++) {
      // Rounded up to a bfloat16, so that no code overflows.
      const float* group = values + g * kQuantGroup;
      const uint32_t exact = __builtin_bit_cast(uint32_t, byte_scale<kQuantGroup>(group));
      to.scales[g] = least(0x7fc0, (exact + 0xffff) >> 16);
      to_bytes(group, __builtin_bit_cast(float, to.scales[g] << 16), 128,
               to.codes + g * kQuantGroup, unused);
    }
  }
};

template <Codes C>
struct QuantizedCodec : QuantizedWeights {
  static constexpr CodeBits kBits = bits_of(C);
  static constexpr int kDirectRows = kLanes == 16 ? 3 : 1;
  static constexpr bool kHasOneRow = kLanes == 8 && C != Codes::kFp8;  // see multiply_one_row
  static constexpr int kScalesPerGroup = kQuantGroup / kBits.group;
  static constexpr bool kHasTable = has_table(C);
  static constexpr const uint8_t* kTable = table_of(C);

  const char* w;  // the current group's codes

  QuantizedCodec(const Panel& panel, GroupScales (&buffer)[16])
      : w(panel.data),
        panel_(&panel),
        buffer_(buffer),
        share_bytes_(superblock_bytes(panel.layout, kSuperblock) * kQuantGroup / kSuperblock),
        share_(w) {}

  static constexpr bool takes(Input input) { return input == Input::kFloat; }
  static constexpr bool stores_words(Input) { return false; }

  // Moves on to the next group, and returns its kScalesPerGroup scales. `w` must be past the last.
  TT_INLINE const GroupScales* next_group() {
    const int index = num_read_ % kSuperblock / kBits.group;
    if (index == 0) {
      const int count = least(kSuperblock, panel_->inputs - num_read_) / kBits.group;
      w = read_scales(panel_->layout, w, count, buffer_);
    }
    num_read_ += kQuantGroup, share_ += share_bytes_;
    return buffer_ + index;
  }

  // Each group fetches an equal share of its superblock, scales included, and spreads that over the
  // quads of its passes. A burst of prefetches slows the stream.
  template <int Passes = 1, bool Nearest = false>
  TT_INLINE void fetch(int pass, int quad) {
    constexpr int kMostShare =
        kBits.group_bytes(kPanelWidth) + kLineBytes;  // scales take at most a line
    constexpr int kCount = padded(kMostShare / Passes, 64) / 64;
    const int first = quad * kCount / kQuads, end = (quad + 1) * kCount / kQuads;
    if (first == end) return;
    launder(share_);  // or GCC gathers them again
    fetch_ahead<Nearest>(share_ + 64 * (pass * kCount + first), 64 * (end - first));
  }

  // Four inputs' codes for a vector of outputs.
  TT_INLINE Words codes(int quad, int v) const {
    Words low = bits<kBits.low>(w, quad, v, 0);
    if constexpr (kBits.high > 0)
      low |= bits<kBits.high>(w + kBits.low * kLineBytes, quad, v, kBits.low);
    return kHasTable ? look_up(repeated(kTable), low) : low;
  }

  // The low or the high nibble of each of those codes. A table is split once, ahead of the loop.
  TT_INLINE Words nibbles(int quad, int v, bool high) const {
    auto half = [=](Words bytes) TT_LAMBDA { return bytes >> 4 * high & 0x0f0f0f0f; };
    return kHasTable ? look_up(half(repeated(kTable)), bits<4>(w, quad, v, 0))
                     : half(codes(quad, v));
  }

  template <Input, class Take>
  TT_INLINE void feed(int words, Take take) {
    for (; words > 0; words -= kQuantGroup, w += kBits.group_bytes(kPanelWidth)) {
      const GroupScales* groups = next_group();
      TT_UNROLL for (int quad = 0; quad < kQuads; quad++) {
        fetch(0, quad);
        // AVX2 has too few registers to keep more than one quad's codes, or any scales.
        if constexpr (kLanes == 8) launder(w);
        TT_UNROLL for (int i = 0; i < 4; i++) {
          if constexpr (kLanes == 8) launder(groups);
          const GroupScales& group = groups[quad * 4 / kBits.group];
          give(take, [&](int v) TT_LAMBDA {
            return fused(number(quad, i, v), group.scales[v], group.offsets[v]);
          });
        }
      }
    }
  }

  // Adds one row's products to `sums`, as a tile that `feed` feeds would, in fewer instructions.
  //
  // An unaligned load brings any byte of each word to the word's bottom or top, where one mask or
  // shift isolates a code. Vectors take the two ends in turn, so no load leaves its cache line.
  TT_INLINE void multiply_one_row(const float* x, int words, Floats (&sums)[kPanelVectors]) {
    constexpr bool kInPlace = C == Codes::k4 || C == Codes::k8;
    for (; words > 0; words -= kQuantGroup, w += kBits.group_bytes(kPanelWidth)) {
      const GroupScales* groups = next_group();
      alignas(64) char joined[kQuads * kLineBytes];  // a byte for each code
      TT_UNROLL for (int quad = 0; quad < kQuads && !kInPlace; quad++) {
        TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
          store(joined + quad * kLineBytes + v * kVectorBytes, codes(quad, v));
        }
      }
      TT_UNROLL for (int quad = 0; quad < kQuads; quad++) {
        fetch(0, quad);
        const char* line =
            kInPlace ? w + quad * kBits.low / 8 * kLineBytes : joined + quad * kLineBytes;
        const GroupScales* group = groups + quad * 4 / kBits.group;
        launder(line), launder(group);
        // A masked code stays at its bit, and its scale shrinks to match. Only 4-bit codes lie
        // above bit 0, and theirs come from float16, so that is exact.
        constexpr int kCodeBits = C == Codes::k4 ? 4 : 8;
        auto bit_of = [=](int v) TT_LAMBDA { return v % 2 * 24 + quad * kCodeBits % 8; };
        auto is_shifted = [=](int v) TT_LAMBDA { return bit_of(v) + kCodeBits == 32; };
        Floats scales[kPanelVectors], offsets[kPanelVectors];
        TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
          scales[v] = group->scales[v], offsets[v] = group->offsets[v];
          if (bit_of(v) && !is_shifted(v)) scales[v] *= 1.0f / (1 << bit_of(v));
        }
        TT_UNROLL for (int i = 0; i < 4; i++, x++) {
          const Floats input = (Floats)splat_word(x);
          TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
            const Words word = load<Words>(line + v * kVectorBytes + i - v % 2 * 3);
            const Words code =
                is_shifted(v) ? word >> bit_of(v) : word & ((1u << kCodeBits) - 1) << bit_of(v);
            sums[v] = add_product(fused(to_floats(code), scales[v], offsets[v]), input, sums[v]);
          }
        }
      }
    }
  }

 private:
  // One plane's bits of a quad, moved to bit `at` of each byte.
  template <int Bits>
  TT_INLINE static Words bits(const char* lines, int quad, int v, int at) {
    const Words word = load<Words>(lines + quad * Bits / 8 * kLineBytes + v * kVectorBytes);
    const int shift = quad * Bits % 8 - at;
    return (shift >= 0 ? word >> shift : word << -shift) & 0x01010101u * (((1 << Bits) - 1) << at);
  }

  // What the code of a quad's input `i` stands for.
  TT_INLINE Floats number(int quad, int i, int v) const {
#if defined(TT_AVX512)
    if constexpr (kBits.low == 4 && kBits.high == 0) {  // one permute masks, looks up and converts
      Floats table;
      TT_UNROLL for (int code = 0; code < 16; code++) table[code] = kHasTable ? kTable[code] : code;
      const Words word = load<Words>(w + quad / 2 * kLineBytes + v * kVectorBytes);
      return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)(word >> (8 * i + quad % 2 * 4)), table);
    }
#endif
    if constexpr (C == Codes::kFp8) return from_e4m3(codes(quad, v) << (24 - 8 * i));
    return to_floats(byte_of(codes(quad, v), i));
  }

  const Panel* panel_;
  GroupScales* buffer_;
  size_t share_bytes_;
  const char* share_;  // kStreamAhead before what the current group fetches
  int num_read_ = 0;
};

}  // namespace
}  // namespace tt
