// What each instruction set implements. Only plain data lives here: an inline function would be
// compiled for every set, and the linker could keep a copy that this CPU cannot run.
#pragma once

#include "common/heads.h"

namespace tt {

struct AttentionJob {
  const float* queries;
  size_t query_stride;
  float* out;
  size_t out_stride;
  const float* cache;  // this layer's first head in block 0
  size_t block_stride;
  HeadLayout head;
  int group;  // query heads for each key head
  float scale;
  bool causal;
  int window;  // 0 is off
  int radius;  // of a window on both sides; 0 is off
  bool joins_given;
  int given_reach;
  const float* relative_bias;  // [heads][2 * reach + 1], or null
  int reach;
  const float* sinks;  // [heads], or null
};

// Consecutive tokens of one sequence against one key head. Its queries are [token][group].
struct AttentionTask {
  int row, num_tokens, position, kv_head;
  const int32_t* blocks;
  int num_keys;
  int first_segment, end_segment;
  int joined_start, joined_end;  // of the given rows among which they all lie and see; 0 for none
};

// A query's running softmax is padded_size weighted values, then kStateTail floats that begin with
// the greatest score and the sum of the weights.
constexpr int kStateTail = 16;

// Consecutive tokens of one sequence, and some columns of a recurrent layer's state.
struct RecurrentTask {
  int row, num_tokens, column;
  const float* from;  // the layer's state before those tokens, or null for zeros
  float* to;          // where it goes after them, or null. It may be `from`.
};
constexpr int kConvolutionColumns = 256, kDeltaRuleColumns = 32;  // of one task

// The state is the last taps - 1 rows of `x`, oldest first.
struct ConvolutionJob {
  const float* x;
  size_t x_stride;
  float* out;
  size_t out_stride;
  int width, taps;
  const float* weight;  // [taps][width]
  const float* bias;    // or null
  Activation activation;
  size_t state_stride;
};

// A head's state is [key_size][value_size], stored as one task's columns after another's.
struct DeltaRuleJob {
  const float* qkv;
  size_t qkv_stride;
  const float *beta, *decay;  // [row][head]
  size_t gate_stride;
  float* out;
  size_t out_stride;
  int num_heads, num_key_heads, key_size, value_size;
  bool tiled_heads;
  size_t head_stride;
};

struct MatmulSet;
struct StripJob;

struct KernelSet {
  const char* name;
  const MatmulSet* matmul;
  void (*multiply_strips)(const StripJob& job);

  // Writes n values, rounded up to a pair, and returns their scale. `out` may be `x`.
  float (*to_int16)(const float* x, int n, float length, void* out);

  // `scratch` and `states` each have the room of one state for each query. The first keys of
  // `next_task` are fetched ahead.
  void (*attend)(const AttentionJob& job, const AttentionTask& task, const AttentionTask& next_task,
                 float* scratch, float* states);
  void (*merge_state)(float* state, const float* next, int padded_size);
  void (*write_attention)(const AttentionJob& job, const AttentionTask& task, const float* states);

  void (*norm)(float* out, const float* x, int n, const float* weight, const float* bias, float eps,
               bool center, bool accumulate);
  void (*rotate)(float* head, const float* cos_sin, int half);
  void (*softcap)(float* x, int n, float cap);
  void (*add)(float* out, const float* x, int n, float scale, bool accumulate);
  void (*multiply)(float* x, const float* by, int n);
  void (*activate_gate)(float* x, int n, Gate gate);

  void (*convolve)(const ConvolutionJob& job, const RecurrentTask& task);
  // In place: decay = exp(-rate * softplus(decay + bias)), and beta = sigmoid(beta).
  void (*delta_gates)(float* decay, float* beta, const float* rate, const float* bias, int n);
  // `scratch` has room for the task's columns of the state.
  void (*delta_rule)(const DeltaRuleJob& job, const RecurrentTask& task, int head, float* scratch);

  float (*maximum)(const float* x, int n);  // NaN if any is
  // The sum of exp((x - shift) * scale), whose terms go to `out` unless that is null.
  float (*exp_sum)(const float* x, int n, float shift, float scale, float* out);
  int (*count_at_least)(const float* x, int n, float bound);
  int (*find_at_least)(const float* x, int from, int n, float bound);  // n if there is none
};

extern const KernelSet portable, wide, plain8, avx2, avx512;

}  // namespace tt
