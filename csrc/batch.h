// One step's work. The fields mean what they do in truetoken/batch.py.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace tt {

using Ids = std::vector<int32_t>;

enum Store { kBlocks, kWindowBlocks, kStates, kNumStores };

struct Copy {
  int source, target, num_rows;
};

struct Span {
  Ids token_ids;
  int start;
  Ids blocks, source_blocks, window_blocks;
  int source_len;
  Ids hidden_layers;
  std::span<float> hidden_out;  // Python's batch keeps it alive
};

struct SampleSpec {
  double temperature, top_p, min_p, typical_p;
  int64_t top_k;  // 0 is off
  double repetition_penalty, presence_penalty, frequency_penalty, boost;
  std::vector<std::pair<int32_t, double>> logit_bias;
  std::optional<Ids> allowed;
  Ids history, banned, boosted;
  std::optional<std::vector<uint32_t>> mask;
  uint64_t seed, choice;
  int position;
  bool processed;
};

struct LogitsQuery {
  int slot;
  int token;  // unless there is a spec
  std::optional<SampleSpec> spec;
  std::optional<int> num_top;
  Ids listed;
};

struct Batch {
  std::vector<Copy> copies, window_copies;
  std::vector<Span> sources, spans;
  std::vector<LogitsQuery> queries;
};

struct Alternative {
  int id;
  double logprob;
  int rank;
};

struct LogitsResult {
  Alternative token = {};
  std::vector<Alternative> top, listed;
  const char* fault = nullptr;
};

}  // namespace tt
