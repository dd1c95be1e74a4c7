// bfloat16 weights in 12 bits, with no value changed.
//
// A weight's high byte holds its sign and most of its exponent, and nearly all of a panel's are one
// of 16. So a weight is its low byte and a 4-bit code. The rare other high bytes are outliers,
// which are listed in order after the last step.
//
// A step covers four inputs, as [output / 4][input / 2][output % 4] pairs: the order in which
// `interleave` puts them together. It stores the codes, with those of its second half in the high
// nibbles, and then the low bytes.
#pragma once

#include "codec_floats.h"

namespace tt {
namespace {

struct PackedCodec {
  static constexpr int kDirectRows = 4;
  static constexpr int kStepWeights = 4 * kPanelWidth, kStepBytes = kStepWeights * 3 / 2;
  static constexpr int kWeightsPerOutlier = 512;  // with more outliers, a panel is not packed
  static constexpr int kSampleWeights = 4096;
  // An outlier is its weight's index in 24 bits, and then its high byte.
  static constexpr int kMostInputs = (1 << 23) / kPanelWidth;
  static constexpr uint32_t kNoMoreOutliers = ~0u;

  const char *w, *outliers;
  uint32_t step_end = 0;  // the index of the next step's first weight
  Words table;

  explicit PackedCodec(const Panel& panel, int head_bytes = 0)
      : w(panel.data + head_bytes),
        outliers(w + steps_bytes(panel)),
        table(repeated(panel.high_bytes)) {}

  static constexpr bool takes(Input input) { return Bf16Codec::takes(input); }
  static constexpr bool stores_words(Input) { return false; }

  static size_t steps_bytes(const Panel& panel) { return size_t(panel.inputs / 4) * kStepBytes; }

  // Chooses the high bytes from a sample, which is another part of the inputs for each output.
  static bool lay_out(Panel& panel, const PanelSource& source) {
    if (source.inputs > kMostInputs) return false;
    const int count = least(kSampleWeights / kPanelWidth, source.inputs);
    int counts[256] = {};
    for (int output = 0; output < kPanelWidth; output++) {
      float values[kSampleWeights / kPanelWidth];
      read_floats(source, output, (source.inputs - count) * output / (kPanelWidth - 1), count,
                  values);
      uint32_t seen = 0;
      for (int i = 0; i < count; i++) {
        const uint32_t bits = load<uint32_t>(values + i);
        counts[bits >> 24]++, seen |= bits;
      }
      if (seen & 0xffff && panel.input != Input::kBf16Pairs) return false;
    }
    // Among bytes that the sample missed, the likeliest are those of slightly smaller weights.
    int ranks[256];
    for (int byte = 255, rank = 0; byte >= 0; byte--) {
      rank = (counts[byte] << 10) + (byte == 127 ? 0 : rank / 16);
      ranks[byte] = rank << 8 | byte;
    }
    const int num_sampled = count * kPanelWidth;
    int num_left = num_sampled;
    for (uint8_t& chosen : panel.high_bytes) {
      int best = 0;
      for (int rank : ranks) best = most(best, rank);
      chosen = uint8_t(best), num_left -= counts[chosen], ranks[chosen] = -1;
    }
    panel.inputs = padded(source.inputs, kInputStep);
    const int room = panel.inputs * kPanelWidth / kWeightsPerOutlier +
                     (panel.inputs - source.inputs) * kPanelWidth + 1;
    panel.bytes = steps_bytes(panel) + room * sizeof(uint32_t);
    return num_left * kWeightsPerOutlier * 3 <= num_sampled * 2;
  }

  static bool pack(const Panel& panel, const PanelSource& source, float* scratch) {
    const bool exact = round_to_bf16_pairs(source, [=](int output, size_t word, FourWords pairs) {
      store(scratch + word / 2 * 2 * kPanelWidth + 2 * output + word % 2 * 4, pairs);
    });
    if (!exact && panel.input != Input::kBf16Pairs) return false;

    const Words table = repeated(panel.high_bytes);
    Bytes high_bytes[16];
    for (int i = 0; i < 16; i++) high_bytes[i] = panel.high_bytes[i] + Bytes{};
    char *to = panel.data, *outlier = to + steps_bytes(panel);
    const char* const last_outlier = panel.data + panel.bytes - sizeof(uint32_t);
    for (int index = 0; index < panel.inputs * kPanelWidth; to += kStepBytes) {
      Line codes = {};
      for (int v = 0; v < kPanelVectors; v++, index += kVectorBytes) {
        typedef uint16_t Weights __attribute__((vector_size(2 * kVectorBytes)));
        Weights weights;
        __builtin_memcpy(&weights, scratch + index / 2, sizeof weights);
        store(to + (2 + v) * kVectorBytes, __builtin_convertvector(weights, Bytes));
        const Bytes high = __builtin_convertvector(weights >> 8, Bytes);
        Bytes code = {};
        TT_UNROLL for (uint8_t i = 1; i < 16; i++) code = high == high_bytes[i] ? i : code;
        codes[v] = (Words)code;
        const Words missed = (Words)((Bytes)look_up(table, codes[v]) != high);
        if (!any_at_least(to_floats(missed >> 1), splat(1))) continue;
        for (int i = 0; i < kVectorBytes; i++) {
          if (!((Bytes)missed)[i]) continue;
          if (outlier == last_outlier) return false;
          store(outlier, uint32_t(index + i) << 8 | high[i]), outlier += sizeof(uint32_t);
        }
      }
      store(to, codes[0] | codes[2] << 4), store(to + kVectorBytes, codes[1] | codes[3] << 4);
    }
    store(outlier, kNoMoreOutliers);
    return true;
  }

  template <Input I, class Take>
  TT_INLINE void feed(int words, Take take) {
    for (; words > 0; words -= I == Input::kFloat ? 4 : 2, w += kStepBytes) {
      fetch_ahead<I == Input::kBf16Pairs>(w, kStepBytes);
      Line high;
      TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
        high[v] = look_up(table, load<Words>(w + v % 2 * kVectorBytes) >> v / 2 * 4 & 0x0f0f0f0f);
      }
      step_end += kStepWeights;
      if (__builtin_expect(load<uint32_t>(outliers) >> 8 < step_end, false)) add_outliers(high);
      TT_UNROLL for (int second = 0; second < 2; second++) {
        Line pairs;
        TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
          pairs[v] = interleave(load<Words>(w + (2 + v) * kVectorBytes), high[v], second);
        }
        give_bf16_pairs<I>(take, [&](int v) TT_LAMBDA { return pairs[v]; });
      }
    }
  }

  TT_INLINE void add_outliers(Line& high) {
    uint8_t bytes[kStepWeights];
    TT_UNROLL for (int v = 0; v < kPanelVectors; v++) store(bytes + v * kVectorBytes, high[v]);
    for (uint32_t next; (next = load<uint32_t>(outliers)) >> 8 < step_end;
         outliers += sizeof next) {
      bytes[(next >> 8) % kStepWeights] = uint8_t(next);
    }
    TT_UNROLL for (int v = 0; v < kPanelVectors; v++) {
      high[v] = load<Words>(bytes + v * kVectorBytes);
    }
  }
};

// The same packed weights for int16 rows. They are rounded as they are read, to the very numbers
// that Int16Codec stores, so they take no more memory and no more time than for floats.
//
// A panel is a line of its outputs' scales, a line of their inverses, and then a PackedCodec's.
struct PackedInt16Codec : PackedCodec {
  static constexpr int kDirectRows = 3, kHeadBytes = 2 * kLineBytes;
  const char* inverses;

  explicit PackedInt16Codec(const Panel& panel)
      : PackedCodec(panel, kHeadBytes), inverses(panel.data + kLineBytes) {}

  static constexpr bool takes(Input input) { return is_integer(input); }

  static bool lay_out(Panel& panel, const PanelSource& source) {
    const bool suits = PackedCodec::lay_out(panel, source);
    panel.bytes += kHeadBytes;
    return suits;
  }

  static bool pack(const Panel& panel, const PanelSource& source, float* scratch) {
    for (int output = 0; output < kPanelWidth; output++) {
      read_floats(source, output, 0, source.inputs, scratch);
      const Int16Scale by = int16_scale(sum_of_squares(scratch, panel.inputs), kIntLength);
      if (!(by.scale < kInfinity)) return false;
      store(panel.data + 4 * output, by.scale);
      store(panel.data + kLineBytes + 4 * output, by.inverse);
    }
    Panel rest = panel;
    rest.data += kHeadBytes, rest.bytes -= kHeadBytes;
    return PackedCodec::pack(rest, source, scratch);
  }

  template <Input I, class Take>
  TT_INLINE void feed(int words, Take take) {
    const char* line = inverses;
    PackedCodec::feed<I>(words, [&](const Line& pairs) TT_LAMBDA {
      if constexpr (kLanes == 8) launder(line);  // AVX2 has no registers to keep them in
      give(take, [&](int v) TT_LAMBDA {
        const Floats inverse = load(line + v * kVectorBytes), rounder = splat(kRounder);
        return join_low_halves(to_bits(fused(high_half(pairs[v]), inverse, rounder)),
                               to_bits(fused(low_half(pairs[v]), inverse, rounder)));
      });
    });
  }
};

}  // namespace
}  // namespace tt
