#include "ops/attention.h"

#include <algorithm>

#include "runtime/checks.h"

namespace tt {
namespace {

// The queries of one task share each segment while it is in the core's cache.
constexpr int kQueriesPerTask = 96;
// With fewer tasks than this for each thread, some threads would sit idle.
constexpr size_t kTasksPerThread = 8;

}  // namespace

void Attention::run(Kernels& kernels, const AttentionJob& job, Keys keys, int num_kv_heads,
                    const std::vector<Span>& spans) {
  const int tokens_per_task = std::max(1, kQueriesPerTask / job.group);
  tasks_.clear();
  for (int head = 0; head < num_kv_heads; head++) {
    int row = 0;
    for (const Span& span : spans) {
      const int length = span.token_ids.size();
      for (int first = 0; first < length; first += tokens_per_task) {
        const int count = std::min(tokens_per_task, length - first), position = span.start + first;
        const int num_keys = keys == Keys::kCausal ? position + count
                             : keys == Keys::kAll  ? span.start + length
                                                   : span.source_len;
        const int first_key = job.window ? std::max(0, position + 1 - job.window) : 0;
        const Ids& blocks = keys == Keys::kSource ? span.source_blocks : span.blocks;
        tasks_.push_back({row + first, count, position, head, blocks.data(), num_keys,
                          first_key / kSegment, divide_up(num_keys, kSegment)});
      }
      row += length;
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
    set.attend(job, task, queries, states + index * part_floats);
    if (split) {
      if (split->parts_left.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
      for (size_t at = part_floats; at < split->num_parts * part_floats; at += state_size) {
        set.merge_state(states + at % part_floats, states + at, job.head.padded_size);
      }
    }
    set.write_attention(job, task, states);
  });
}

}  // namespace tt
