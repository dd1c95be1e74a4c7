// One step's work. The fields mean what they do in truetoken/batch.py.
#pragma once

#include <cstdint>
#include <memory>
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

class Adapter;

struct GivenRows {
  int start, count, width;
  const float* vectors;  // Python's batch keeps them alive

  int end() const { return start + count; }
};

constexpr int kRotaryAxes = 3;

struct Span {
  Ids token_ids;
  int start;
  Ids blocks, source_blocks, window_blocks;
  int source_len;
  std::optional<int> state;
  std::vector<std::pair<int, int>> saves;
  std::vector<GivenRows> given;
  Ids rotary_positions;  // [token][kRotaryAxes], or empty
  Ids hidden_layers;
  // Python's batch keeps these two alive.
  std::span<float> hidden_out;
  const Adapter* adapter = nullptr;

  const GivenRows* given_at(int position) const {
    for (const GivenRows& rows : given) {
      if (rows.start <= position && position < rows.end()) return &rows;
    }
    return nullptr;
  }
};

// These may name the whole vocabulary, so a call's sequences share one copy.
struct TokenOptions {
  std::vector<std::pair<int32_t, double>> logit_bias;
  std::optional<Ids> allowed;
};

struct SampleSpec {
  double temperature, top_p, min_p, typical_p;
  int64_t top_k;  // 0 is off
  double repetition_penalty, presence_penalty, frequency_penalty, boost;
  std::shared_ptr<const TokenOptions> tokens;
  Ids history, banned, boosted;
  std::optional<std::vector<uint32_t>> mask;
  uint64_t seed, choice;
  int position;
  bool processed;
};

struct LogitsQuery {
  int slot;
  int token;  // unless it is to be sampled
  std::optional<SampleSpec> spec;
  std::optional<int> num_top;
  Ids listed;
  bool entropy = false;
  double temperature = 1;
  std::span<float> distribution_out;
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
  double entropy = 0;
  const char* fault = nullptr;
};

}  // namespace tt
