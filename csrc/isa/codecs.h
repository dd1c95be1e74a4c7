// The codec of each encoding.
#pragma once

#include "codec_floats.h"
#include "codec_integers.h"
#include "codec_packed.h"
#include "codec_quantized.h"

namespace tt {
namespace {

// Calls `body` with the kind of code as a template argument.
template <Codes Last = Codes::kFp8, class Body>
TT_INLINE auto with_codes(Codes codes, Body body) {
  if constexpr (int(Last) > 0) {
    if (codes != Last) return with_codes<static_cast<Codes>(int(Last) - 1)>(codes, body);
  }
  return body.template operator()<Last>();
}

// Calls `body` with the panel's codec as a template argument.
template <class Body>
auto with_codec(const Panel& panel, Body body) {
  switch (panel.encoding) {
    case Encoding::kF32:
      return body.template operator()<FloatCodec<uint32_t>>();
    case Encoding::kF16:
      return body.template operator()<FloatCodec<uint16_t>>();
    case Encoding::kBf16:
      return body.template operator()<Bf16Codec>();
    case Encoding::kPackedBf16:
      return body.template operator()<PackedCodec>();
    case Encoding::kInt16:
      return body.template operator()<Int16Codec>();
    case Encoding::kPackedInt16:
      return body.template operator()<PackedInt16Codec>();
    case Encoding::kInt8:
      return body.template operator()<Int8Codec>();
    default:
      return with_codes(panel.layout.codes,
                        [&]<Codes C>() { return body.template operator()<QuantizedCodec<C>>(); });
  }
}

// A codec's cursor at the start of a panel, with any memory that it needs beside its registers.
template <class Codec>
struct Cursor {
  Codec codec;
  TT_INLINE explicit Cursor(const Panel& panel) : codec(panel) {}
};

template <Codes C>
struct Cursor<QuantizedCodec<C>> {
  GroupScales scales[16];
  QuantizedCodec<C> codec;
  TT_INLINE explicit Cursor(const Panel& panel) : codec(panel, scales) {}
};

// Writes the weights for a row's next words as [word][kPanelWidth].
template <Input I, class Codec>
[[gnu::noinline]] void expand(Codec& cursor, int words, float* to) {
  Codec codec = cursor;  // a copy that no store can alias stays in registers
  codec.template feed<I>(words, [&](const Line& line) TT_LAMBDA {
    TT_UNROLL for (int v = 0; v < kPanelVectors; v++) store(to + v * kLanes, line[v]);
    to += kPanelWidth;
  });
  cursor = codec;
}

bool lay_out(Panel& panel, const PanelSource& source) {
  return with_codec(panel, [&]<class Codec>() { return Codec::lay_out(panel, source); });
}

bool pack(const Panel& panel, const PanelSource& source, float* scratch) {
  return with_codec(panel, [&]<class Codec>() { return Codec::pack(panel, source, scratch); });
}

void read_rows(const Panel& panel, int first_output, int outputs, int inputs, float* to) {
  constexpr int kWords = 32;
  with_codec(panel, [&]<class Codec>() {
    constexpr bool kFloats = Codec::takes(Input::kFloat);
    constexpr int kPerWord = kFloats ? 1 : 2;
    Cursor<Codec> cursor(panel);
    for (int first = 0; first < inputs; first += kWords * kPerWord) {
      alignas(64) float expanded[kWords * kPanelWidth];
      const int words = least(kWords, (panel.inputs - first) / kPerWord);
      expand<kFloats ? Input::kFloat : Input::kInt16>(cursor.codec, words, expanded);
      for (int output = first_output; output < first_output + outputs; output++) {
        const float* from = expanded + output;
        float* row = to + size_t(output - first_output) * inputs + first;
        const int count = least(words * kPerWord, inputs - first);
        _Pragma("GCC unroll 1") for (int i = 0; i < count; i++) {
          const char* word = reinterpret_cast<const char*>(from + i / kPerWord * kPanelWidth);
          row[i] = kFloats ? load<float>(word)
                           : load<float>(panel.data + 4 * output) * load<int16_t>(word + i % 2 * 2);
        }
      }
    }
  });
}

}  // namespace
}  // namespace tt
