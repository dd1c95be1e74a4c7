// Rows rounded to 8 bits, times one quantised panel. The sums are [row][kPanelWidth].
//
// A group's dot product is an exact integer, and groups are added in order, so one row and many get
// the same bits. For many, a group's codes stay in registers while the rows pass by.
#pragma once

#include "codecs.h"

namespace tt {
namespace {

// The scales have a loop of their own, so that the groups' long chains overlap in the pipeline.
void to_input_groups(const float* x, int n, InputGroup* out) {
  const int num_groups = n / kQuantGroup;
  for (int g = 0; g < num_groups; g++) out[g].scale = byte_scale<kQuantGroup>(x + g * kQuantGroup);
  for (int g = 0; g < num_groups; g++, out++) {
    const float scale = out->scale;
    float totals[2];
    to_bytes(x + g * kQuantGroup, scale, 0, out->bytes, totals);
    out->half_totals[0] = scale * totals[0], out->half_totals[1] = scale * totals[1];
    out->total = scale * (totals[0] + totals[1]);
  }
}

// A group's products. With `Fused`, the CPU has a dot product of bytes.
template <Codes C, bool Fused>
struct ByteTile {
  static constexpr CodeBits kBits = bits_of(C);
  // Codes too wide for the instruction are taken as two planes of nibbles.
  static constexpr int kPlanes = kBits.value > (Fused ? kFusedCodeBits : 7) ? 2 : 1;
  static constexpr int kScaleQuads = kBits.group / 4;
  // So many quads' products fit a sum of 16 bits.
  static constexpr int kShortQuads = kPlanes == 2 ? 8 : 128 >> kBits.value;
  static constexpr int kRunQuads = Fused || kShortQuads > kScaleQuads ? kScaleQuads : kShortQuads;
  // A pass over the group takes so many vectors of outputs, whose codes fit in registers.
  static constexpr int kHeld = kPlanes == 1 && kVectors == kPanelVectors ? 2 : 1;

  TT_INLINE static void fetch(QuantizedCodec<C>& codec, int first_vector, int quad) {
    codec.template fetch<kPanelVectors / kHeld, Fused>(first_vector / kHeld, quad);
  }

  TT_INLINE static Words plane(const QuantizedCodec<C>& codec, int quad, int v, int p) {
    return kPlanes == 1 ? codec.codes(quad, v) : codec.nibbles(quad, v, p);
  }

  // Adds the dot products of kRunQuads quads.
  template <int Rows, class Planes>
  TT_INLINE static void add_run(Planes planes, const InputGroup* x, int first_quad,
                                Words (&dots)[Rows][kHeld]) {
    Words wide[Rows][kHeld][kPlanes] = {};
    UnsignedPairs narrow[Rows][kHeld][kPlanes] = {};
    TT_UNROLL for (int quad = first_quad; quad < first_quad + kRunQuads; quad++) {
      TT_UNROLL for (int r = 0; r < Rows; r++) {
        const Words bytes = splat_word(x[r].bytes + quad);
        TT_UNROLL for (int v = 0; v < kHeld; v++) {
          TT_UNROLL for (int p = 0; p < kPlanes; p++) {
            if constexpr (Fused) {
              wide[r][v][p] = fused_bytes(planes(quad, v, p), bytes, wide[r][v][p]);
            } else {
              narrow[r][v][p] += multiply_bytes(planes(quad, v, p), bytes);
              keep_order(narrow[r][v][p]);
            }
          }
        }
      }
    }
    TT_UNROLL for (int r = 0; r < Rows; r++) {
      TT_UNROLL for (int v = 0; v < kHeld; v++) {
        TT_UNROLL for (int p = 0; p < kPlanes; p++) {
          dots[r][v] += Fused ? wide[r][v][p] << 4 * p : add_halves(narrow[r][v][p], 4 * p);
        }
      }
    }
  }

  // planes(quad, v, p) gives the codes of vector `first_vector + v`.
  template <int Rows, class Planes>
  TT_INLINE static void add_products(Planes planes, const InputGroup* x, const GroupScales* groups,
                                     int first_vector, float* out) {
    Floats sums[Rows][kHeld];
    TT_UNROLL for (int g = 0; g < kQuads / kScaleQuads; g++) {
      Words dots[Rows][kHeld] = {};
      TT_UNROLL for (int quad = 0; quad < kScaleQuads; quad += kRunQuads) {
        add_run(planes, x, g * kScaleQuads + quad, dots);
      }
      TT_UNROLL for (int r = 0; r < Rows; r++) {
        const Floats total = splat(kScaleQuads == kQuads ? x[r].total : x[r].half_totals[g]);
        TT_UNROLL for (int v = 0; v < kHeld; v++) {
          Floats& sum = sums[r][v];
          if (g == 0) sum = load(out + r * kPanelWidth + v * kLanes);
          sum = fused(groups[g].offsets[first_vector + v], total, sum);
          sum = fused(to_floats(dots[r][v]), groups[g].scales[first_vector + v] * x[r].scale, sum);
        }
      }
    }
    store_tile(out, kPanelWidth, sums);
  }
};

// One row's sums stay in registers. Its codes are used once, so they need not be held.
template <Codes C, bool Fused>
[[gnu::noinline]] void multiply_row(const Panel& panel, const InputGroup* x, float* out) {
  using Tile = ByteTile<C, Fused>;
  float sums[kPanelWidth] = {};
  Cursor<QuantizedCodec<C>> cursor(panel);
  QuantizedCodec<C> codec = cursor.codec;
  for (int first = 0; first < panel.inputs; first += kQuantGroup) {
    const GroupScales* groups = codec.next_group();
    TT_UNROLL for (int at = 0; at < kPanelVectors; at += Tile::kHeld) {
      auto planes = [&](int quad, int v, int p) TT_LAMBDA {
        if (v + p == 0) Tile::fetch(codec, at, quad);
        return Tile::plane(codec, quad, at + v, p);
      };
      Tile::template add_products<1>(planes, x, groups, at, sums + at * kLanes);
    }
    codec.w += Tile::kBits.group_bytes(kPanelWidth), x++;
  }
  __builtin_memcpy(out, sums, sizeof sums);
}

// `x` is [group][row].
template <Codes C, bool Fused>
[[gnu::noinline]] void multiply_groups(const Panel& panel, const InputGroup* x, int num_rows,
                                       float* sums, Destination& destination) {
  if (num_rows == 1) return multiply_row<C, Fused>(panel, x, sums);
  using Tile = ByteTile<C, Fused>;
  constexpr int kHeld = Tile::kHeld;
  // A dot product waits for the one before it, so one row's two chains leave the multipliers idle.
  constexpr int kRows = Fused && kHeld == 2 ? 2 : 1;
  __builtin_memset(sums, 0, num_rows * kLineBytes);
  Cursor<QuantizedCodec<C>> cursor(panel);
  QuantizedCodec<C> codec = cursor.codec;
  for (int first = 0; first < panel.inputs; first += kQuantGroup) {
    const GroupScales* groups = codec.next_group();
    destination.fetch_row(), destination.fetch_row();
    _Pragma("GCC unroll 1") for (int at = 0; at < kPanelVectors; at += kHeld) {
      Words held[kQuads][kHeld][Tile::kPlanes];
      TT_UNROLL for (int quad = 0; quad < kQuads; quad++) {
        Tile::fetch(codec, at, quad);
        TT_UNROLL for (int v = 0; v < kHeld; v++) {
          TT_UNROLL for (int p = 0; p < Tile::kPlanes; p++) {
            held[quad][v][p] = Tile::plane(codec, quad, at + v, p);
          }
        }
      }
      auto planes = [&](int quad, int v, int p) TT_LAMBDA { return held[quad][v][p]; };
      float* out = sums + at * kLanes;
      const InputGroup *row = x, *const end = x + num_rows / kRows * kRows;
      _Pragma("GCC unroll 1") do {
        TT_UNROLL for (int r = 0; r < kRows; r++) __builtin_prefetch(row + num_rows + r);
        Tile::template add_products<kRows>(planes, row, groups, at, out);
        row += kRows, out += kRows * kPanelWidth;
      }
      while (row != end);
      if (num_rows % kRows) Tile::template add_products<1>(planes, row, groups, at, out);
    }
    codec.w += Tile::kBits.group_bytes(kPanelWidth), x += num_rows;
  }
}

}  // namespace
}  // namespace tt
