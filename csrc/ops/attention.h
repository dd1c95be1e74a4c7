// Cuts a batch's attention into tasks for the pool.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "batch.h"
#include "runtime/kernels.h"

namespace tt {

class Attention {
 public:
  void run(Kernels& kernels, const AttentionJob& job, Keys keys, int num_kv_heads,
           const std::vector<Span>& spans);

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

}  // namespace tt
