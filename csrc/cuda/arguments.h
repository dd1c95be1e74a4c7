// What the host hands to the kernels. truetoken/kernels/cuda/structs.py reads these declarations,
// so they may hold only plain fields. truetoken/kernels/program.py says what each operation does.
#pragma once

#include "common/heads.h"

namespace tt {

// Rows of floats. In a whole buffer, zeros follow each row up to a multiple of kGroup.
struct View {
  float* data;
  int64_t stride;
};

// A step's tables. They lie end to end, so each struct's size is a multiple of 8.

struct StateSave {
  int64_t num_tokens;
  float* page;
};

struct SpanInfo {
  int first_row, num_tokens, start, source_len;
  // Pages by the number of the block. Only those that the span needs may be looked up.
  float* const* blocks;
  float* const* window_blocks;
  float* const* source_blocks;
  const float* state;  // null for zeros
  const StateSave* saves;
  int num_saves;
};

struct RowInfo {
  const SpanInfo* span;
  const float* given;          // its vector, or null
  int given_start, given_end;  // the positions of the given rows that it is one of
  int token, position;
  int rotary_0, rotary_1, rotary_2;  // its position on each axis
  // Its attention has one running softmax, or if it is split, one for each segment from 0.
  int first_state;
  bool is_split;
};

// Neighbouring rows of one span, whose queries attend together. It may be empty.
struct TokenTile {
  int first_row, num_tokens;
  int64_t segment;  // the one that it takes, if its rows are split
};

// rows.cu

struct PlaceGivenArgs {
  View out;
  const RowInfo* rows;
  int width, first_column;
  bool accumulate;
};

struct ClampArgs {
  View out, x;
  int width;
  float low, high;
};

struct RotaryAnglesArgs {
  View out;
  const RowInfo* rows;
  const float* inv_freq;
  const float* axes;  // or null
  int half;
  float scale;
};

struct RotateArgs {
  View heads, angles;
  int num_heads, head_size, half;
};

struct NormArgs {
  View out, x;
  const float* weight;
  const float* bias;
  int size;
  float eps;
  bool center, accumulate;
};

struct AddArgs {
  View out, x;
  int width;
  float scale;
  bool accumulate;
};

struct ScaleByPositionArgs {
  View x;
  const RowInfo* rows;
  int width, period;
  float beta;
};

struct MultiplyArgs {
  View x, by;
  int width, group;  // `by` has `width` numbers, each for `group` columns
  Gate gate;
};

struct ActivateArgs {
  View out, sums;  // if gated, the up's sums follow the gate's
  int width;
  Activation activation;
  float limit;
  bool gated, accumulate;
};

struct ClearArgs {
  View out;
  int width;
};

// operands.cu, embed.cu and the matmuls

// Rows in the form that a matmul's weights take. operands.h describes the forms.
struct Operand {
  char* data;
  int64_t row_stride, group_stride;  // in bytes
  float* scales;                     // of int16 rows
};

struct PrepareArgs {
  Operand out;
  View x;
  const int* sources;  // null, or for each row the row of `x` that it reads
  int width;           // with the zeros
};

// Neighbouring panels of one encoding.
struct Panels {
  const char* data;
  const float* bias;  // or null
};

struct PanelShape {
  int64_t bytes;
  int inputs;   // with zeros, up to a multiple of kQuantGroup
  int outputs;  // of all the panels
};

// The gathered rows that chose one expert.
struct ExpertRows {
  int expert, first_row, num_rows;
};

// out (+)= (x @ weights.T + bias + addends) * scale
struct MatmulArgs {
  View out, addends;
  Operand x;
  PanelShape shape;
  Panels panels;
  int num_rows;
  // With these, a block's y chooses an expert. Its panels are null if it has others in their place.
  const ExpertRows* expert_rows;
  const Panels* expert_panels;
  float scale;
  bool accumulate;
};

struct EmbedArgs {
  View out;
  const RowInfo* rows;
  const char* panels;
  PanelShape shape;
  int first_output, width;
  float scale;
  bool by_position;
};

// attention.cu

// One layer's keys and values.
struct CachedHeads {
  HeadLayout layout;
  int64_t offset;  // in a page
  int num_heads, window;
};

struct StoreKvArgs {
  View keys, values;
  const RowInfo* rows;
  CachedHeads cache;
};

struct AttendArgs {
  View out, queries;
  const RowInfo* rows;
  const TokenTile* tiles;
  CachedHeads cache;
  Keys keys;
  int radius;  // of a window on both sides, or 0 for none
  bool joins_given;
  int given_reach;
  int group;  // query heads for each key head
  float scale;
  const float* relative_bias;  // [heads][2 * reach + 1], or null
  int reach;
  const float* sinks;
  float* states;  // [state][head]: the weighted values, the peak and the sum of the weights
};

// recurrent.cu

// The state is the last taps - 1 rows of `x`, oldest first.
struct ConvolveArgs {
  View out, x;
  const RowInfo* rows;
  const SpanInfo* spans;
  const float* weight;  // [taps][width]
  const float* bias;
  int64_t offset;  // in a page
  int width, taps;
  Activation activation;
};

// The state is [head][strip of columns][key size][kDeltaThreads].
struct DeltaRuleArgs {
  View out, qkv, gates;
  const SpanInfo* spans;
  const float* rates;
  const float* bias;
  int64_t offset;  // in a page
  int num_heads, num_key_heads, value_size;
  bool tiled_heads;
};

// experts.cu. A choice is one of a row's experts: row * top_k + rank.

struct ExpertsArgs {
  View out, scores, results;
  const float* choice_bias;
  const float* scales;
  int* chosen;              // of each choice: its expert,
  float* weights;           // its weight,
  int* places;              // and its gathered row
  int* sources;             // of each gathered row: the batch's row
  int* counts;              // of each expert: its choices
  ExpertRows* expert_rows;  // as many as there are experts or choices, whichever are fewer
  int num_rows, num_experts, top_k, width;
  bool sigmoid, normalize, accumulate;
};

// logits.cu

struct StoreHiddenArgs {
  View x;
  const RowInfo* rows;
  int64_t offset;  // in a page, of [kBlock][width]
  int width;
  float scale;
};

struct ScoreQuery {
  const float* hidden;
  double temperature;
  // Its entries are those of the given tokens, whose ids the host fills in, and then the best.
  int first_entry, num_given, num_top;
  bool wants_entropy;
  // The results.
  bool is_finite;
  double entropy;
};

struct ScoreEntry {
  int id, rank;
  double logprob;
};

struct LogitsArgs {
  View hidden, logits;
  ScoreQuery* queries;
  ScoreEntry* entries;
  float* chunk_sums;  // [query][chunk]
  int hidden_size, vocab_size;
  float softcap;
};

}  // namespace tt
