// What each instruction set implements. Only plain data lives here: an inline function would be
// compiled for every set, and the linker could keep a copy that this CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tt {

constexpr int kBlock = 16;     // positions in a cache block, and logical lanes of a reduction
constexpr int kSegment = 256;  // keys, by absolute position, that share one softmax pass
constexpr int kGroup = 64;     // inputs that share one int8 scale
constexpr int kTileRows = 6;   // rows whose sums are kept in registers together

// A matrix is cut into panels of `KernelSet::panel` outputs. Inside a panel, inputs run slowest:
//   kF32, kF16   [input][output]
//   kBf16        [input / 2][output] words, with the even input in the high half
//   kInt8        for each group: [output] float scales, then [input / 2][output][2] bytes
enum class Format { kF32, kF16, kBf16, kInt8 };

// How rows are prepared for a matmul, which also decides the instruction that multiplies them.
enum class Input {
  kFloat,
  kRounded,    // floats rounded to bfloat16, for a CPU without its dot product
  kBf16Pairs,  // laid out like kBf16
  kInt16,      // with one scale for each row
  kInt16Fused  // the same, for a CPU that multiplies and adds in one instruction
};

enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh };
enum class Keys { kCausal, kAll, kSource };

struct MatmulJob {
  Format format;
  Input input;
  const char* weights;
  size_t panel_bytes;
  int inputs;         // padded to whole pairs or groups
  int outputs;        // not padded
  const float* bias;  // [panels][panel], or null
  bool gated;         // a panel's first half is the gate of its second
  const float* x;     // rows of 32-bit words, as `input` says
  size_t x_stride;
  const float* row_scales;
  float* out;
  size_t out_stride;
  Activation activation;
  bool accumulate;
};

// In a block, one head is keys [head_size][kBlock], then values [padded_size / 16][kBlock][16].
struct AttentionJob {
  const float* queries;
  size_t query_stride;
  float* out;
  size_t out_stride;
  const float* cache;  // this layer's first head in block 0
  size_t block_stride, head_stride;
  int head_size, padded_size;
  int group;  // query heads for each key head
  float scale;
  bool causal;
  int window;                  // 0 is off
  const float* relative_bias;  // [heads][2 * reach + 1], or null
  int reach;
};

// Consecutive tokens of one sequence against one key head. Its queries are [token][group].
struct AttentionTask {
  int row, num_tokens, position, kv_head;
  const int32_t* blocks;
  int num_keys;
  int first_segment, end_segment;
};

// A query's running softmax is padded_size weighted values, then kStateTail floats that begin with
// the greatest score and the sum of the weights.
constexpr int kStateTail = 16;

struct KernelSet {
  const char* name;
  int panel;

  // Returns the row's scale.
  float (*prepare_row)(Input input, const float* x, int padded_inputs, float* out);
  void (*matmul_panel)(const MatmulJob& job, int panel, int first_row, int num_rows);

  // `scratch` holds [queries][head_size] floats, and `states` one state for each query.
  void (*attend)(const AttentionJob& job, const AttentionTask& task, float* scratch, float* states);
  void (*merge_state)(float* state, const float* next, int padded_size);
  void (*write_attention)(const AttentionJob& job, const AttentionTask& task, const float* states);

  void (*norm)(float* out, const float* x, int n, const float* weight, const float* bias, float eps,
               bool center, bool accumulate);
  void (*rotate)(float* head, const float* cos_sin, int half);
  void (*softcap)(float* x, int n, float cap);

  float (*maximum)(const float* x, int n);  // NaN if any is
  // The sum of exp((x - shift) * scale), whose terms go to `out` unless that is null.
  float (*exp_sum)(const float* x, int n, float shift, float scale, float* out);
  int (*count_at_least)(const float* x, int n, float bound);
  int (*find_at_least)(const float* x, int from, int n, float bound);  // n if there is none

  // Probes of the machine's limits. The first returns the multiply-adds that it did.
  double (*spin_arithmetic)(Input input, int steps);
  void (*read_memory)(const char* data, size_t bytes);
};

extern const KernelSet portable, wide, avx2, avx512;

}  // namespace tt
