// Layers that carry a state from each token to the next. A task takes some columns of the state
// through every span.
#include <algorithm>

#include "ops/ops.h"

namespace tt::ops {
namespace {

// Cuts each span where its state is saved, and calls run(task) for the pieces in order.
template <class Run>
void for_each_piece(const Rows& rows, const Pages& states, size_t offset, int column, Run run) {
  int row = 0;
  for (const Span& span : rows.spans) {
    const float* from = span.state ? states.at(*span.state, offset) : nullptr;
    const int length = span.token_ids.size();
    int done = 0;
    for (const auto& [num_tokens, page] : span.saves) {
      float* to = states.at(page, offset);
      run(RecurrentTask{row + done, num_tokens - done, column, from, to});
      from = to, done = num_tokens;
    }
    if (done < length) run(RecurrentTask{row + done, length - done, column, from, nullptr});
    row += length;
  }
}

struct UnsavedStrips : Scratch {};

}  // namespace

void convolve(Stage& stage, Columns out, Columns x, Values weight, Values bias,
              Activation activation) {
  const int taps = weight.size() / x.width;
  const size_t state_stride = round_up(x.width, 16);
  // Even with one tap, the store must have pages for the spans to name.
  const size_t offset = stage.cache[kStates].claim(std::max(1, taps - 1) * state_stride);
  stage.add({out, x}, [=, &stage](const Rows& rows) {
    const ConvolutionJob job = {.x = x.row(0),
                                .x_stride = x.buffer->stride,
                                .out = out.row(0),
                                .out_stride = out.buffer->stride,
                                .width = x.width,
                                .taps = taps,
                                .weight = weight.data(),
                                .bias = bias.or_null(),
                                .activation = activation,
                                .state_stride = state_stride};
    stage.kernels.pool.for_each(divide_up(x.width, kConvolutionColumns), [&](int i, int) {
      for_each_piece(rows, stage.cache[kStates], offset, i * kConvolutionColumns,
                     [&](const RecurrentTask& task) { stage.kernels.set.convolve(job, task); });
    });
  });
}

void delta_rule(Stage& stage, BufferPtr out, BufferPtr qkv, Columns gates, Values rate, Values bias,
                int num_key_heads, bool tiled_heads) {
  const int num_heads = rate.size();
  const int value_size = out->width / num_heads;
  const int key_size = (qkv->width - out->width) / (2 * num_key_heads);
  const int tasks_per_head = divide_up(value_size, kDeltaRuleColumns);
  const size_t task_floats = size_t(key_size) * kDeltaRuleColumns;
  const size_t offset = stage.cache[kStates].claim(num_heads * tasks_per_head * task_floats);

  const KernelSet& set = stage.kernels.set;
  stage.add_row_op({gates}, [=, &set](const Rows&, int r) {
    set.delta_gates(gates.row(r) + num_heads, gates.row(r), rate.data(), bias.data(), num_heads);
  });
  stage.add({out, qkv},
            [=, &stage, &set, &strips = stage.shared<UnsavedStrips>()](const Rows& rows) {
              const DeltaRuleJob job = {.qkv = qkv->row(0),
                                        .qkv_stride = qkv->stride,
                                        .beta = gates.row(0),
                                        .decay = gates.row(0) + num_heads,
                                        .gate_stride = gates.buffer->stride,
                                        .out = out->row(0),
                                        .out_stride = out->stride,
                                        .num_heads = num_heads,
                                        .num_key_heads = num_key_heads,
                                        .key_size = key_size,
                                        .value_size = value_size,
                                        .tiled_heads = tiled_heads,
                                        .head_stride = tasks_per_head * task_floats};
              float* scratch = strips.reserve(task_floats * stage.kernels.pool.size());
              stage.kernels.pool.for_each(num_heads * tasks_per_head, [&](int i, int thread) {
                for_each_piece(
                    rows, stage.cache[kStates], offset, i % tasks_per_head * kDeltaRuleColumns,
                    [&](const RecurrentTask& task) {
                      set.delta_rule(job, task, i / tasks_per_head, scratch + thread * task_floats);
                    });
              });
            });
}

}  // namespace tt::ops
