// The limits within which a batch reads and writes only its program's own memory, on any device.
#pragma once

#include <array>

#include "batch.h"

namespace tt {

// What a stage's operations ask of a span. truetoken/kernels/analysis.py finds these.
struct SpanLimits {
  int num_token_ids, num_positions, window;
  int num_hidden_states, hidden_size;
  bool reads_source, recurrent;
  int given_width;
  bool joins_given;
};

struct BatchLimits {
  // Checks every id and length.
  void check(const Batch& batch) const;

  SpanLimits encoder, decoder;
  int vocab_size;  // 0 if the program has no output
  std::array<int, kNumStores> num_pages;

 private:
  bool has(Store store, int page) const { return page >= 0 && page < num_pages[store]; }
  void check(const std::vector<Copy>& copies, Store store) const;
  void check(const Ids& blocks, int first_position, int end_position, Store store) const;
  void check(const std::vector<Span>& spans, const SpanLimits& limits) const;
  void check(const Span& span, const SpanLimits& limits) const;
};

}  // namespace tt
