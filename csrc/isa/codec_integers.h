// Weights rounded at load to meet int16 rows. A panel begins with a line of its outputs' scales.
#pragma once

#include "codec.h"

namespace tt {
namespace {

struct IntegerWeights {
  static constexpr int kDirectRows = kTileRows;
  const char* w;

  explicit IntegerWeights(const Panel& panel) : w(panel.data + kLineBytes) {}

  static constexpr bool takes(Input input) { return is_integer(input); }

  // Stores each output's scale, and calls place(output) with its int16 weights in `values`.
  template <class Place>
  static void round_rows(const Panel& panel, const PanelSource& source, float* values,
                         Place place) {
    for (int output = 0; output < kPanelWidth; output++) {
      read_floats(source, output, 0, source.inputs, values);
      const float scale = to_int16(values, panel.inputs, kIntLength, values);
      store(panel.data + 4 * output, scale);
      if (scale < kInfinity) place(output);
    }
  }
};

// [input / 2][output] pairs.
struct Int16Codec : IntegerWeights {
  using IntegerWeights::IntegerWeights;

  static constexpr bool stores_words(Input) { return true; }

  static bool lay_out(Panel& panel, const PanelSource& source) {
    panel.inputs = padded(source.inputs, kInputStep);
    panel.bytes = size_t(1 + panel.inputs / 2) * kLineBytes;
    return true;
  }

  static bool pack(const Panel& panel, const PanelSource& source, float* scratch) {
    round_rows(panel, source, scratch, [&](int output) {
      for (size_t word = 0; word < size_t(panel.inputs / 2); word++) {
        store(panel.data + (1 + word) * kLineBytes + 4 * output, load<uint32_t>(scratch + word));
      }
    });
    return true;
  }

  template <Input, class Take>
  TT_INLINE void feed(int words, Take take) {
    for (; words > 0; words--, w += kLineBytes) {
      fetch_ahead(w, kLineBytes);
      give(take, [&](int v) TT_LAMBDA { return load<Words>(w + v * kVectorBytes); });
    }
  }
};

// For each kGroup inputs: [output] unsigned multipliers, then [input / 2][output][2] signed bytes.
// A byte times its multiplier is an int16 weight.
struct Int8Codec : IntegerWeights {
  using IntegerWeights::IntegerWeights;
  static constexpr size_t kGroupBytes = (1 + kGroup) * kPanelWidth;
  static_assert(kIntLength <= 127 * 255);

  static constexpr bool stores_words(Input) { return false; }

  static bool lay_out(Panel& panel, const PanelSource& source) {
    panel.inputs = padded(source.inputs, kGroup);
    panel.bytes = kLineBytes + panel.inputs / kGroup * kGroupBytes;
    return true;
  }

  static bool pack(const Panel& panel, const PanelSource& source, float* scratch) {
    round_rows(panel, source, scratch, [&](int output) {
      for (int g = 0; g < panel.inputs / kGroup; g++) {
        int16_t values[kGroup];
        __builtin_memcpy(values, scratch + g * kGroup / 2, sizeof values);
        int peak = 1;
        for (int value : values) peak = most(peak, most(value, -value));
        const int multiplier = (peak + 126) / 127;
        const float inverse = 1.0f / multiplier;
        char bytes[kGroup], *to = panel.data + kLineBytes + g * kGroupBytes;
        for (int i = 0; i < kGroup; i++) {
          bytes[i] = char(__builtin_bit_cast(uint32_t, values[i] * inverse + kRounder));
        }
        to[output] = char(multiplier);
        for (int i = 0; i < kGroup; i += 2) {
          store(to + (1 + i) * kPanelWidth + 2 * output, load<uint16_t>(bytes + i));
        }
      }
    });
    return true;
  }

  template <Input, class Take>
  TT_INLINE void feed(int words, Take take) {
    for (; words > 0; words -= kGroup / 2) {
      Pairs multipliers[kPanelVectors];
      TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
        const Words low = load_bytes(w + v * kLanes);
        multipliers[v] = (Pairs)(low | low << 16);
      }
      const Pairs* in_memory = multipliers;  // a full tile leaves no registers for them
      fetch_ahead(w, kPanelWidth), w += kPanelWidth;
      _Pragma("GCC unroll 1") for (int i = 0; i < kGroup; i += 2, w += 2 * kPanelWidth) {
        fetch_ahead(w, 2 * kPanelWidth), launder(in_memory);
        give(take, [&](int v) TT_LAMBDA {
          return (Pairs)load_byte_pairs(w + 2 * v * kLanes) * in_memory[v];
        });
      }
    }
  }
};

}  // namespace
}  // namespace tt
