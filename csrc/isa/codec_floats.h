// Floating-point weights, stored whole.
#pragma once

#include "codec.h"

namespace tt {
namespace {

template <int WeightBytes>
struct WholeWeights {
  static constexpr int kDirectRows = kTileRows;
  const char* w;

  explicit WholeWeights(const Panel& panel) : w(panel.data) {}

  static constexpr bool takes(Input input) { return input == Input::kFloat; }

  static bool lay_out(Panel& panel, const PanelSource& source) {
    panel.inputs = padded(source.inputs, kInputStep);
    panel.bytes = size_t(panel.inputs) * kPanelWidth * WeightBytes;
    return true;
  }
};

// [input][output], in the checkpoint's own type: float32 or float16.
template <class Bits>
struct FloatCodec : WholeWeights<sizeof(Bits)> {
  using WholeWeights<sizeof(Bits)>::WholeWeights;

  static constexpr bool stores_words(Input) { return sizeof(Bits) == 4; }

  static bool pack(const Panel& panel, const PanelSource& source, float*) {
    for_each_piece(source.inputs, [&](int output, int first, int count) {
      const auto [from, step] = source.rows[output];
      char* to = panel.data + output * sizeof(Bits);
      for (ptrdiff_t i = first; i < first + count; i++) {
        store(to + i * kPanelWidth * sizeof(Bits), load<Bits>(from + i * step));
      }
    });
    return true;
  }

  template <Input, class Take>
  TT_INLINE void feed(int words, Take take) {
    constexpr int kBytes = kPanelWidth * sizeof(Bits);
    for (const char*& w = this->w; words > 0; words--, w += kBytes) {
      fetch_ahead(w, kBytes);
      give(take, [&](int v) TT_LAMBDA {
        const char* at = w + v * kLanes * sizeof(Bits);
        return sizeof(Bits) == 4 ? load(at) : load_halves(at);
      });
    }
  }
};

// Two inputs' bfloat16 weights share a word, with the even input in the high half. Gives `take`
// such words as they are, or each input's floats in turn.
template <Input I, class Take, class Vector>
TT_INLINE void give_bf16_pairs(Take& take, Vector pairs) {
  if constexpr (I != Input::kFloat) {
    give(take, pairs);
  } else {
    give(take, [&](int v) TT_LAMBDA { return high_half(pairs(v)); });
    give(take, [&](int v) TT_LAMBDA { return low_half(pairs(v)); });
  }
}

typedef uint32_t FourWords __attribute__((vector_size(16)));

TT_INLINE void transpose(FourWords (&rows)[4]) {
  for (int round = 0; round < 2; round++) {
    const FourWords a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = FourWords{a[0], c[0], a[1], c[1]}, rows[1] = FourWords{a[2], c[2], a[3], c[3]};
    rows[2] = FourWords{b[0], d[0], b[1], d[1]}, rows[3] = FourWords{b[2], d[2], b[3], d[3]};
  }
}

// Rounds the weights to such pairs, and calls place(output, word, pairs) with that word of four
// outputs. False if rounding changed a value.
template <class Place>
bool round_to_bf16_pairs(const PanelSource& source, Place place) {
  Words seen = {};
  float rows[4][kSuperblock];
  for_each_piece(source.inputs, [&](int output, int first, int count) {
    float* values = rows[output % 4];
    read_floats(source, output, first, count, values);
    for (int i = 0; i < count; i += kLanes) seen |= load<Words>(values + i);
    count = padded(count, kInputStep);
    to_bf16_pairs(values, count, values);
    for (int word = 0; output % 4 == 3 && word < count / 2; word += 4) {
      FourWords pairs[4];
      TT_UNROLL for (int i = 0; i < 4; i++) pairs[i] = load<FourWords>(rows[i] + word);
      transpose(pairs);
      TT_UNROLL for (int i = 0; i < 4; i++)
          place(output - 3, size_t(first / 2 + word) + i, pairs[i]);
    }
  });
  for (int i = 1; i < kLanes; i++) seen[0] |= seen[i];
  return (seen[0] & 0xffff) == 0;
}

// [input / 2][output] pairs.
struct Bf16Codec : WholeWeights<2> {
  using WholeWeights::WholeWeights;

  static constexpr bool takes(Input input) {
    return input == Input::kFloat || input == Input::kBf16Pairs;
  }
  static constexpr bool stores_words(Input input) { return input == Input::kBf16Pairs; }

  static bool pack(const Panel& panel, const PanelSource& source, float*) {
    round_to_bf16_pairs(source, [data = panel.data](int output, size_t word, FourWords pairs) {
      store(data + word * kLineBytes + 4 * output, pairs);
    });
    return true;
  }

  template <Input I, class Take>
  TT_INLINE void feed(int words, Take take) {
    for (; words > 0; words -= I == Input::kFloat ? 2 : 1, w += kLineBytes) {
      fetch_ahead(w, kLineBytes);
      give_bf16_pairs<I>(take, [&](int v) TT_LAMBDA {
        if (v == 0) launder(w);  // a full tile has no registers in which to keep the pairs
        return load<Words>(w + v * kVectorBytes);
      });
    }
  }
};

}  // namespace
}  // namespace tt
