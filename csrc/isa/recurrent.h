// The kernels of recurrent layers. Vectors run across independent columns and every sum goes in
// index order, so the bits depend neither on the width of a vector nor on where a span is cut.
#pragma once

#include "common/functions.h"

namespace tt {
namespace {

void convolve(const ConvolutionJob& job, const RecurrentTask& task) {
  const int past = job.taps - 1, end = least(task.column + kConvolutionColumns, job.width);
  const size_t state_stride = job.state_stride;
  const int num_tokens = task.num_tokens, count = end - task.column;
  const size_t x_stride = job.x_stride, width = job.width;
  for (int t = 0; t < num_tokens; t++) {
    const float* x = job.x + (task.row + t) * x_stride + task.column;
    float* out = job.out + (task.row + t) * job.out_stride + task.column;
    Floats sums[kConvolutionColumns / kLanes];
    for (int c = 0; c < count; c += kLanes) {
      sums[c / kLanes] = job.bias ? load_some(job.bias + task.column + c, count - c) : Floats{};
    }
    for (int tap = 0; tap <= past; tap++) {
      static constexpr float kZeros[kConvolutionColumns] = {};
      const int at = t + tap - past;  // below 0, an input that the state holds
      const float* inputs = at >= 0     ? x - (past - tap) * x_stride
                            : task.from ? task.from + (past + at) * state_stride + task.column
                                        : kZeros;
      const float* weights = job.weight + tap * width + task.column;
      int c = 0;
      for (; c + kLanes <= count; c += kLanes) {
        sums[c / kLanes] = fused(load(weights + c), load(inputs + c), sums[c / kLanes]);
      }
      if (c < count) {
        sums[c / kLanes] = fused(load_some(weights + c, count - c),
                                 load_some(inputs + c, count - c), sums[c / kLanes]);
      }
    }
    for (int c = 0; c < count; c += kLanes) {
      __builtin_prefetch(x + 2 * x_stride + c), __builtin_prefetch(out + 2 * job.out_stride + c, 1);
      store_some(out + c, activate(job.activation, sums[c / kLanes]), count - c);
    }
  }
  // Oldest first, so that `to` may be `from`.
  for (int i = 0; task.to && i < past; i++) {
    const int at = task.num_tokens + i - past;
    for (int c = task.column; c < end; c += kLanes) {
      store(task.to + i * state_stride + c,
            at >= 0     ? load_some(job.x + (task.row + at) * job.x_stride + c, end - c)
            : task.from ? load(task.from + (past + at) * state_stride + c)
                        : Floats{});
    }
  }
}

void delta_gates(float* decay, float* beta, const float* rate, const float* bias, int n) {
  for (int i = 0; i < n; i += kLanes) {
    const Floats biased = load_some(decay + i, n - i) + load_some(bias + i, n - i);
    store_some(decay + i, decay_of(biased, load_some(rate + i, n - i)), n - i);
    store_some(beta + i, gated_by(splat(1), load_some(beta + i, n - i)), n - i);
  }
}

// A strip is some of a task's columns of the state, which are [key_size][kDeltaRuleColumns]. It
// stays in the first-level cache for the whole task.
constexpr int kStripVectors = 2, kStrip = kStripVectors * kLanes;

// One pass for each token updates the strip, and sums both this token's output and what the next
// token's key recalls.
void delta_rule_strip(const DeltaRuleJob& job, const RecurrentTask& task, int head, int column,
                      const float* from, float* to) {
  const int key_head =
      job.tiled_heads ? head % job.num_key_heads : head / (job.num_heads / job.num_key_heads);
  const size_t stride = job.qkv_stride, first_value = head * job.value_size + column;
  const float* query = job.qkv + task.row * stride + key_head * job.key_size;
  const float* key = query + job.num_key_heads * job.key_size;
  const float* value = job.qkv + task.row * stride + 2 * job.num_key_heads * job.key_size;
  const int key_size = job.key_size, count = job.value_size - column;

  Floats recalled[kStripVectors] = {};
  for (int i = 0; i < key_size; i++) {
    TT_UNROLL for (int v = 0; v < kStripVectors; v++) {
      const int at = i * kDeltaRuleColumns + v * kLanes;
      if (v * kLanes % 16 == 0)
        prefetch(from + at + key_size * kDeltaRuleColumns);  // the next task's
      recalled[v] = fused(splat(key[i]), load(from + at), recalled[v]);
    }
  }
  for (int t = 0; t < task.num_tokens; t++, from = to) {
    const size_t row = task.row + t;
    const Floats decay = splat(job.decay[row * job.gate_stride + head]);
    const float beta = job.beta[row * job.gate_stride + head];
    const float* next_key = t + 1 < task.num_tokens ? key + stride : key;
    Floats delta[kStripVectors], out[kStripVectors] = {};
    TT_UNROLL for (int v = 0; v < kStripVectors; v++) {
      const Floats values = load_some(value + first_value + v * kLanes, count - v * kLanes);
      delta[v] = (values - decay * recalled[v]) * beta;
      recalled[v] = Floats{};
    }
    for (int i = 0; i < key_size; i++) {
      const Floats k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
      TT_UNROLL for (int v = 0; v < kStripVectors; v++) {
        const int at = i * kDeltaRuleColumns + v * kLanes;
        const Floats state = fused(k, delta[v], decay * load(from + at));
        store(to + at, state);
        out[v] = fused(q, state, out[v]);
        recalled[v] = fused(next, state, recalled[v]);
      }
    }
    TT_UNROLL for (int v = 0; v < kStripVectors; v++) {
      store_some(job.out + row * job.out_stride + first_value + v * kLanes, out[v],
                 count - v * kLanes);
    }
    query += stride, key += stride, value += stride;
  }
}

void delta_rule(const DeltaRuleJob& job, const RecurrentTask& task, int head, float* scratch) {
  const int end = least(task.column + kDeltaRuleColumns, job.value_size);
  const size_t offset = head * job.head_stride + size_t(task.column) * job.key_size;
  float* to = task.to ? task.to + offset : scratch;
  if (!task.from) __builtin_memset(to, 0, sizeof(float) * kDeltaRuleColumns * job.key_size);
  const float* from = task.from ? task.from + offset : to;
  for (int column = task.column; column < end; column += kStrip) {
    delta_rule_strip(job, task, head, column, from + column - task.column,
                     to + column - task.column);
  }
}

}  // namespace
}  // namespace tt
