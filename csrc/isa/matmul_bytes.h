// Rows rounded to 8 bits, times one quantised panel. The sums are [row][kPanelWidth].
//
// A group's dot product is an exact integer, and groups are added in order. A group's codes stay in
// registers while the rows pass by, so one row and many take the very same steps.
#pragma once

#include "codecs.h"

namespace tt {
namespace {

// The scales have a loop of their own, so that the groups' long chains overlap in the pipeline.
void to_input_groups(const float* x, int n, InputGroup* out, size_t stride) {
  const int num_groups = n / kQuantGroup;
  for (int g = 0; g < num_groups; g++) out[g * stride].scale = byte_scale(x + g * kQuantGroup);
  for (int g = 0; g < num_groups; g++, out += stride) {
    const float scale = out->scale;
    float totals[2];
    to_bytes(x + g * kQuantGroup, scale, 0, out->bytes, totals);
    out->half_totals[0] = scale * totals[0], out->half_totals[1] = scale * totals[1];
    out->total = scale * (totals[0] + totals[1]);
  }
}

// A group's codes for some vectors of outputs. With `Fused`, the CPU has a dot product of bytes.
template <Codes C, bool Fused>
struct HeldCodes {
  static constexpr CodeBits kBits = bits_of(C);
  // Codes too wide for the instruction are held as two nibbles.
  static constexpr int kPlanes = kBits.value > (Fused ? kFusedCodeBits : 7) ? 2 : 1;
  static constexpr int kHeld = kPlanes == 1 && kVectors == kPanelVectors ? 2 : 1;
  static constexpr int kScaleQuads = kBits.group / 4;
  // So many quads' products fit a sum of 16 bits.
  static constexpr int kShortQuads = kPlanes == 2 ? 8 : 128 >> kBits.value;
  static constexpr int kRunQuads = Fused || kShortQuads > kScaleQuads ? kScaleQuads : kShortQuads;

  Words planes[kQuads][kHeld][kPlanes];

  TT_INLINE HeldCodes(const QuantizedCodec<C>& codec, int first_vector) {
    constexpr int kShare = padded(kBits.group_bytes() * kHeld / kPanelVectors, 64);
    fetch_ahead(codec.w + first_vector / kHeld * kShare, kShare);
    TT_UNROLL for (int quad = 0; quad < kQuads; quad++) {
      TT_UNROLL for (int v = 0; v < kHeld; v++) {
        TT_UNROLL for (int p = 0; p < kPlanes; p++) {
          planes[quad][v][p] = kPlanes == 1 ? codec.codes(quad, first_vector + v)
                                            : codec.nibbles(quad, first_vector + v, p);
        }
      }
    }
  }

  // Adds the dot products of kRunQuads quads.
  TT_INLINE void add_run(const InputGroup& x, int first_quad, Words (&dots)[kHeld]) const {
    Words wide[kHeld][kPlanes] = {};
    UnsignedPairs narrow[kHeld][kPlanes] = {};
    TT_UNROLL for (int quad = first_quad; quad < first_quad + kRunQuads; quad++) {
      const Words bytes = splat_word(x.bytes + quad);
      TT_UNROLL for (int v = 0; v < kHeld; v++) {
        TT_UNROLL for (int p = 0; p < kPlanes; p++) {
          if constexpr (Fused) {
            wide[v][p] = fused_bytes(planes[quad][v][p], bytes, wide[v][p]);
          } else {
            narrow[v][p] += multiply_bytes(planes[quad][v][p], bytes), keep_order(narrow[v][p]);
          }
        }
      }
    }
    TT_UNROLL for (int v = 0; v < kHeld; v++) {
      TT_UNROLL for (int p = 0; p < kPlanes; p++) {
        dots[v] += Fused ? wide[v][p] << 4 * p : add_halves(narrow[v][p], 4 * p);
      }
    }
  }

  TT_INLINE void add_products(const InputGroup& x, const GroupScales* groups, int first_vector,
                              float* out) const {
    Floats sums[kHeld];
    TT_UNROLL for (int v = 0; v < kHeld; v++) sums[v] = load(out + v * kLanes);
    TT_UNROLL for (int g = 0; g < kQuads / kScaleQuads; g++) {
      Words dots[kHeld] = {};
      TT_UNROLL for (int quad = 0; quad < kScaleQuads; quad += kRunQuads) {
        add_run(x, g * kScaleQuads + quad, dots);
      }
      const Floats total = splat(kScaleQuads == kQuads ? x.total : x.half_totals[g]);
      TT_UNROLL for (int v = 0; v < kHeld; v++) {
        sums[v] = fused(groups[g].offsets[first_vector + v], total, sums[v]);
        sums[v] = fused(to_floats(dots[v]), groups[g].scales[first_vector + v] * x.scale, sums[v]);
      }
    }
    TT_UNROLL for (int v = 0; v < kHeld; v++) store(out + v * kLanes, sums[v]);
  }
};

// One row's sums stay in registers. Its codes are used once, so they need not be held.
template <Codes C, bool Fused>
[[gnu::noinline]] void multiply_row(const Panel& panel, const InputGroup* x, float* out) {
  using Held = HeldCodes<C, Fused>;
  float sums[kPanelWidth] = {};
  Cursor<QuantizedCodec<C>> cursor(panel);
  QuantizedCodec<C> codec = cursor.codec;
  for (int first = 0; first < panel.inputs; first += kQuantGroup) {
    const GroupScales* groups = codec.next_group();
    TT_UNROLL for (int v = 0; v < kPanelVectors; v += Held::kHeld) {
      launder(codec.w);  // or GCC gathers the prefetches, and a burst of them slows the stream
      Held(codec, v).add_products(*x, groups, v, sums + v * kLanes);
    }
    codec.w += Held::kBits.group_bytes(), x++;
  }
  __builtin_memcpy(out, sums, sizeof sums);
}

// `x` is [group][row].
template <Codes C, bool Fused>
[[gnu::noinline]] void multiply_groups(const Panel& panel, const InputGroup* x, int num_rows,
                                       float* sums, Destination& destination) {
  if (num_rows == 1) return multiply_row<C, Fused>(panel, x, sums);
  using Held = HeldCodes<C, Fused>;
  __builtin_memset(sums, 0, num_rows * kLineBytes);
  Cursor<QuantizedCodec<C>> cursor(panel);
  QuantizedCodec<C> codec = cursor.codec;
  for (int first = 0; first < panel.inputs; first += kQuantGroup) {
    const GroupScales* groups = codec.next_group();
    destination.fetch_row(), destination.fetch_row();
    _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; v += Held::kHeld) {
      const Held held(codec, v);
      float* out = sums + v * kLanes;
      const InputGroup* const end = x + num_rows;
      _Pragma("GCC unroll 1") for (const InputGroup* row = x; row != end;
                                   row++, out += kPanelWidth) {
        __builtin_prefetch(row + num_rows);
        held.add_products(*row, groups, v, out);
      }
    }
    codec.w += Held::kBits.group_bytes(), x += num_rows;
  }
}

}  // namespace
}  // namespace tt
