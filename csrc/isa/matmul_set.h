// What each instruction set implements of matmul. As in kernel_set.h, only plain data lives here.
#pragma once

#include "common/numbers.h"
#include "common/quantized.h"

namespace tt {

constexpr int kMostOutputs = 64;  // of a panel, in any instruction set
constexpr int kMostRows = 288;    // of a task
constexpr int kSegmentInputs = 256;

enum class Scalar { kF32, kF16, kBf16 };

// A panel's weights as the checkpoint has them. Its last row repeats to fill the panel.
struct PanelSource {
  Scalar scalar;
  const BlockType* blocks;  // null unless the rows are quantised
  int inputs;
  struct Row {
    const char* data;
    ptrdiff_t step;  // bytes from one scalar to the next
  } rows[kMostOutputs];
};

// How a panel stores its weights. Each has a codec, in one of the codec_*.h files.
enum class Encoding { kF32, kF16, kBf16, kPackedBf16, kInt16, kPackedInt16, kInt8, kQuantized };

// The weights of `MatmulSet::panel_width` outputs.
struct Panel {
  Encoding encoding;
  Input input;  // what its weights are multiplied with
  int inputs;   // with the zeros that the codec adds
  size_t bytes;
  char* data;
  QuantLayout layout;      // of kQuantized
  uint8_t high_bytes[16];  // of the two packed encodings
};

// 32 inputs of a row, rounded to signed bytes. The totals are sums of the rounded values.
struct InputGroup {
  float bytes[kQuantGroup / 4];
  float scale, total, half_totals[2];
};

// A matmul's rows, in each form that one of its panels takes, and what becomes of the sums.
//
// A task's block of rows begins at first_row * stride. Its words are [chunk][row][chunk_words], the
// order in which the tiles take them, so that they stream from any level of cache.
struct MatmulJob {
  const float* x;
  size_t x_stride;
  const float* narrow_x;  // 16 bits for each input
  size_t narrow_stride;
  const float* row_scales;   // of int16 rows
  const InputGroup* groups;  // [source row][group]
  size_t groups_per_row;
  // Each kSegmentInputs floats then have a sum of their own, and those are added in order.
  bool in_segments;

  int outputs;
  bool gated;
  // Added to the sums with the bias. Null, or a pointer for each row, which may be null too.
  const float* const* addends;
  Activation activation;
  float limit;
  bool accumulate;
  float* out;
  size_t out_stride;
};

// Some rows against one panel or, if gated, against the gate's panel and then the up's.
struct MatmulTask {
  const Panel* panels;
  const float* bias;  // the whole matrix's, or null; the up's follows the gate's
  int column, width;  // of the output
  int first_row, num_rows;
  const InputGroup* groups;  // of those rows, as [group][row]
};

struct MatmulSet {
  int panel_width, chunk_words;
  size_t scratch_floats;  // that `multiply` needs

  // Completes a panel whose encoding and input are chosen, except for its data. False if the
  // encoding does not suit these weights.
  bool (*lay_out)(Panel& panel, const PanelSource& source);
  // Fills the panel's zeroed data; `scratch` has room for 16 bits a weight. False as above.
  bool (*pack)(const Panel& panel, const PanelSource& source, float* scratch);
  // The first `inputs` weights of some outputs, as rows of floats.
  void (*read_rows)(const Panel& panel, int first_output, int outputs, int inputs, float* to);

  // Both may read `x` up to a multiple of kGroup.
  void (*to_bf16_pairs)(const float* x, int n, float* out);
  void (*to_input_groups)(const float* x, int n, InputGroup* out);

  void (*multiply)(const MatmulJob& job, const MatmulTask& task, float* scratch);

  // Probes of the machine's limits. The first takes a multiple of 8 steps, and returns the
  // multiply-adds that it did.
  double (*spin_arithmetic)(Input input, int steps);
  void (*read_memory)(const char* data, size_t bytes);
};

}  // namespace tt
