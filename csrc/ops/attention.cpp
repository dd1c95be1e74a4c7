// Stores keys and values, and cuts a batch's attention into tasks for the pool.
#include <algorithm>
#include <atomic>
#include <deque>

#include "ops/ops.h"

namespace tt::ops {
namespace {

// The queries of one task share each segment while it is in the core's cache.
constexpr int kQueriesPerTask = 96;
// With fewer tasks than this for each thread, some threads would sit idle.
constexpr size_t kTasksPerThread = 8;

// The first position after this one at which given rows begin or end, or else the span's end.
int next_edge(const Span& span, int position) {
  for (const GivenRows& rows : span.given) {
    if (position < rows.end()) return position < rows.start ? rows.start : rows.end();
  }
  return span.start + span.token_ids.size();
}

class Attention {
 public:
  void run(Kernels& kernels, const AttentionJob& job, Keys keys, const KvLayer& layer,
           const Rows& rows);

 private:
  // A task with few queries and many keys is split by segment. Whoever ends last merges the parts.
  struct Split {
    size_t first_state;
    int num_parts;
    std::atomic<int> parts_left;
  };
  struct Part {
    AttentionTask task;
    Split* split;  // null for a whole task
    int index;
  };

  std::vector<AttentionTask> tasks_;
  std::vector<Part> parts_;
  std::deque<Split> splits_;
  Scratch thread_scratch_, split_states_;
};

void Attention::run(Kernels& kernels, const AttentionJob& job, Keys keys, const KvLayer& layer,
                    const Rows& rows) {
  const int tokens_per_task = std::max(1, kQueriesPerTask / job.group);
  tasks_.clear();
  for (int head = 0; head < layer.num_heads; head++) {
    for (int row = 0, count; row < rows.size(); row += count) {
      const Span& span = *rows.span_of[row];
      const int position = rows.positions[row], end = span.start + span.token_ids.size();
      count = std::min({tokens_per_task, end - position, rows.size() - row});
      const GivenRows* joined = job.joins_given ? span.given_at(position) : nullptr;
      if (job.joins_given) count = std::min(count, next_edge(span, position) - position);
      int num_keys = keys == Keys::kCausal ? position + count
                     : keys == Keys::kAll  ? end
                                           : span.source_len;
      int first_key = job.window ? std::max(0, position + 1 - job.window) : 0;
      if (job.radius) {
        first_key = std::max(0, position - job.radius);
        num_keys = std::min(num_keys, position + count + job.radius);
      }
      if (joined) {
        first_key = std::min(first_key, std::max(joined->start, position + 1 - job.given_reach));
        num_keys = joined->end();
      }
      const Ids& blocks = keys == Keys::kSource    ? span.source_blocks
                          : layer.store == kBlocks ? span.blocks
                                                   : span.window_blocks;
      tasks_.push_back({row, count, position, head, blocks.data(), num_keys, first_key / kSegment,
                        divide_up(num_keys, kSegment), joined ? joined->start : 0,
                        joined ? joined->end() : 0});
    }
  }

  const size_t threads = kernels.pool.size(), state_size = job.head.padded_size + kStateTail;
  const bool scarce = threads > 1 && tasks_.size() < kTasksPerThread * threads;
  size_t split_floats = 0;
  parts_.clear(), splits_.clear();
  for (AttentionTask task : tasks_) {
    const int first = task.first_segment, count = task.end_segment - first;
    if (count == 1 || !scarce) {
      parts_.push_back({task, nullptr, 0});
      continue;
    }
    Split& split = splits_.emplace_back();
    split.first_state = split_floats, split.parts_left = split.num_parts = count;
    split_floats += state_size * count * task.num_tokens * job.group;
    for (int i = 0; i < count; i++) {
      task.first_segment = first + i, task.end_segment = first + i + 1;
      parts_.push_back({task, &split, i});
    }
  }

  const size_t task_floats = state_size * tokens_per_task * job.group;
  thread_scratch_.reserve(2 * task_floats * threads);
  split_states_.reserve(split_floats);
  const KernelSet& set = kernels.set;
  kernels.pool.for_each(parts_.size(), [&](int i, int thread) {
    const auto& [task, split, index] = parts_[i];
    float* queries = thread_scratch_.data() + 2 * task_floats * thread;
    float* states = split ? split_states_.data() + split->first_state : queries + task_floats;
    const size_t part_floats = state_size * task.num_tokens * job.group;
    const AttentionTask& next = parts_[std::min<size_t>(i + 1, parts_.size() - 1)].task;
    set.attend(job, task, next, queries, states + index * part_floats);
    if (split) {
      if (split->parts_left.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
      for (size_t at = part_floats; at < split->num_parts * part_floats; at += state_size) {
        set.merge_state(states + at % part_floats, states + at, job.head.padded_size);
      }
    }
    set.write_attention(job, task, states);
  });
}

}  // namespace

void store_kv(Stage& stage, const KvLayer& layer, Columns keys, Columns values) {
  const int size = layer.layout.size;
  stage.add_row_op({keys, values}, [=, &set = stage.kernels.set](const Rows& rows, int r) {
    const int slot = rows.slot(r, layer.store);
    for (int h = 0; h < layer.num_heads; h++) {
      layer.write(set, slot, h, keys.row(r) + h * size, values.row(r) + h * size);
    }
  });
}

void attend(Stage& stage, BufferPtr out, Columns queries, const KvLayer& layer, float scale,
            Keys keys, int radius, bool joins_given, int given_reach, Values relative_bias,
            Values sinks) {
  const int num_heads = queries.width / layer.layout.size;
  const size_t per_head = relative_bias.size() / num_heads;
  // It reads every row's keys, which the next layer may overwrite.
  stage.end_part();
  stage.add({out, queries}, [=, &stage, &attention = stage.shared<Attention>()](const Rows& rows) {
    const AttentionJob job = {.queries = queries.row(0),
                              .query_stride = queries.buffer->stride,
                              .out = out->row(0),
                              .out_stride = out->stride,
                              .cache = layer.pages.at(0, layer.offset),
                              .block_stride = layer.pages.stride(),
                              .head = layer.layout,
                              .group = num_heads / layer.num_heads,
                              .scale = scale,
                              .causal = keys == Keys::kCausal,
                              .window = layer.window,
                              .radius = radius,
                              .joins_given = joins_given,
                              .given_reach = given_reach,
                              .relative_bias = relative_bias.or_null(),
                              .reach = int(per_head / 2),
                              .sinks = sinks.or_null()};
    attention.run(stage.kernels, job, keys, layer, rows);
  });
  stage.end_part();
}

}  // namespace tt::ops
