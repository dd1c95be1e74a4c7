// Layers that carry a state from each token to the next, in the order of isa/recurrent.h.
#include "cuda/views.h"

namespace tt {
namespace {

// A column of the span's token `at`. Below 0, that is an input which the state holds.
TT_INLINE float convolved_input(const ConvolveArgs& a, const SpanInfo& span, int at, int column) {
  if (at >= 0) return row_of(a.x, span.first_row + at)[column];
  return span.state ? span.state[a.offset + int64_t(a.taps - 1 + at) * a.width + column] : 0;
}

TT_INLINE void convolve(const ConvolveArgs& a) {
  const int row = block_index().x, column = own_column();
  if (column >= a.width) return;
  const SpanInfo& span = *a.rows[row].span;
  float sum = a.bias ? a.bias[column] : 0;
  for (int tap = 0; tap < a.taps; tap++) {
    const float x = convolved_input(a, span, row - span.first_row + tap + 1 - a.taps, column);
    sum = fused(a.weight[int64_t(tap) * a.width + column], x, sum);
  }
  own_row(a.out)[column] = activate(a.activation, sum);
}

// This follows `convolve`, since a span's last save may overwrite the state that its rows read.
// A block's x chooses a span.
TT_INLINE void save_convolved(const ConvolveArgs& a) {
  const SpanInfo& span = a.spans[block_index().x];
  const int column = own_column(), past = a.taps - 1;
  for (int index = 0; index < span.num_saves && column < a.width; index++) {
    const StateSave save = span.saves[index];
    for (int i = 0; i < past; i++) {  // oldest first, so that no input is overwritten too early
      save.page[a.offset + int64_t(i) * a.width + column] =
          convolved_input(a, span, save.num_tokens + i - past, column);
    }
  }
}

constexpr int kDeltaThreads = 64;

// Some tokens' inputs for one head. Keys and queries are padded with zeros to whole vectors.
template <int KeySize>
struct DeltaTokens {
  static constexpr int kVectors = divide_up(KeySize, 4);
  static constexpr int kCount = KeySize <= 128 ? 16 : KeySize <= 512 ? 4 : 1;
  // Each pass has its own copy of the keys, or the compiler would keep them beside the state.
  Vector<float, 4> queries[kCount][kVectors], keys[2][kCount][kVectors];
  float values[kCount][kDeltaThreads], decays[kCount], betas[kCount];
};

// A block's x chooses a span, its y a head and its z some columns. A thread keeps one column of
// the state in registers.
template <int KeySize>
TT_INLINE void delta_rule(const DeltaRuleArgs& a) {
  using Tokens = DeltaTokens<KeySize>;
  TT_SHARED(Tokens, tokens);
  const SpanInfo span = a.spans[block_index().x];
  const int thread = thread_index(), head = block_index().y;
  const int key_head =
      a.tiled_heads ? head % a.num_key_heads : head / (a.num_heads / a.num_key_heads);
  const int key_width = a.num_key_heads * KeySize,
            column = block_index().z * kDeltaThreads + thread;
  const bool is_real = column < a.value_size;
  const int64_t offset =
      a.offset + (int64_t(head) * grid_size().z + block_index().z) * KeySize * kDeltaThreads +
      thread;

  float state[KeySize];
  TT_UNROLL for (int i = 0; i < KeySize; i++) {
    state[i] = is_real && span.state ? span.state[offset + i * kDeltaThreads] : 0;
  }
  int num_saved = 0;
  for (int first = 0; first < span.num_tokens; first += Tokens::kCount) {
    const int count = least(Tokens::kCount, span.num_tokens - first);
    sync_block();
    for (int t = 0; t < count; t++) {
      const float* qkv = row_of(a.qkv, span.first_row + first + t);
      for (int i = thread; i < 4 * Tokens::kVectors; i += kDeltaThreads) {
        const int at = key_head * KeySize + i;
        tokens.queries[t][i / 4].at[i % 4] = i < KeySize ? qkv[at] : 0;
        for (auto& keys : tokens.keys)
          keys[t][i / 4].at[i % 4] = i < KeySize ? qkv[key_width + at] : 0;
      }
      if (is_real) tokens.values[t][thread] = qkv[2 * key_width + head * a.value_size + column];
    }
    if (thread < count) {
      const float* gates = row_of(a.gates, span.first_row + first + thread);
      tokens.betas[thread] = opened(Gate::kSigmoid, gates[head]);
      tokens.decays[thread] = decay_of(gates[a.num_heads + head] + a.bias[head], a.rates[head]);
    }
    sync_block();

    TT_UNROLL_BY(1) for (int t = 0; t < count && is_real; t++) {
      float recalled = 0, out = 0;
      TT_UNROLL for (int i = 0; i < KeySize; i++) {
        recalled = fused(tokens.keys[0][t][i / 4].at[i % 4], state[i], recalled);
      }
      const float decay = tokens.decays[t];
      const float delta = (tokens.values[t][thread] - decay * recalled) * tokens.betas[t];
      TT_UNROLL for (int i = 0; i < KeySize; i++) {
        state[i] = fused(tokens.keys[1][t][i / 4].at[i % 4], delta, decay * state[i]);
        out = fused(tokens.queries[t][i / 4].at[i % 4], state[i], out);
      }
      row_of(a.out, span.first_row + first + t)[head * a.value_size + column] = out;
      if (num_saved == span.num_saves || span.saves[num_saved].num_tokens != first + t + 1)
        continue;
      float* to = span.saves[num_saved++].page + offset;
      TT_UNROLL for (int i = 0; i < KeySize; i++) to[i * kDeltaThreads] = state[i];
    }
  }
}

}  // namespace
}  // namespace tt
