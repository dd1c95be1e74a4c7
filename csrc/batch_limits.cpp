#include "batch_limits.h"

#include <algorithm>

#include "runtime/checks.h"
#include "sampler.h"

namespace tt {

void BatchLimits::check(const Batch& batch) const {
  require(vocab_size || batch.queries.empty(), "the program has no output");
  check(batch.copies, kBlocks), check(batch.window_copies, kWindowBlocks);
  check(batch.sources, encoder), check(batch.spans, decoder);
  for (const LogitsQuery& query : batch.queries) {
    require(query.slot >= 0 && has(kBlocks, query.slot / kBlock), "no such slot");
    check_query(query, vocab_size);
  }
}

void BatchLimits::check(const std::vector<Copy>& copies, Store store) const {
  for (const Copy& copy : copies) {
    require(has(store, copy.source) && has(store, copy.target), "no such block");
    require(copy.num_rows >= 0 && copy.num_rows <= kBlock, "a copy's length is out of range");
  }
}

void BatchLimits::check(const Ids& blocks, int first_position, int end_position,
                        Store store) const {
  require(int64_t(blocks.size()) * kBlock >= end_position, "a span has too few blocks");
  for (int i = first_position / kBlock; i * kBlock < end_position; i++) {
    require(has(store, blocks[i]), "no such block");
  }
}

void BatchLimits::check(const std::vector<Span>& spans, const SpanLimits& limits) const {
  for (size_t num_rows = 0; const Span& span : spans) {
    check(span, limits);
    checked_size(num_rows += span.token_ids.size(), "a batch has too many rows");
  }
}

void BatchLimits::check(const Span& span, const SpanLimits& limits) const {
  const int length = checked_size(span.token_ids.size(), "a span's length is out of range");
  require(span.start >= 0 && span.start <= limits.num_positions - length, "no such position");
  for (int id : span.token_ids) require(id >= 0 && id < limits.num_token_ids, "no such token");
  const int end = span.start + length, first_seen = std::max(0, span.start + 1 - limits.window);
  check(span.blocks, 0, end, kBlocks);
  if (limits.window) check(span.window_blocks, first_seen, end, kWindowBlocks);
  if (limits.reads_source) {
    checked_size(span.source_len, "a span lacks its source");
    check(span.source_blocks, 0, span.source_len, kBlocks);
  }
  if (limits.recurrent) {
    require(span.state ? has(kStates, *span.state) : span.start == 0, "no such state");
    for (int previous = 0; const auto& [num_tokens, page] : span.saves) {
      require(std::exchange(previous, num_tokens) < num_tokens && num_tokens <= length,
              "a save is out of range");
      require(has(kStates, page), "no such state");
    }
  }
  for (int previous = 0; const GivenRows& rows : span.given) {
    require(previous <= rows.start && rows.start < end, "given rows are out of order");
    require(rows.width == limits.given_width, "given rows have the wrong width");
    require((previous = rows.end()) <= end || !limits.joins_given, "a span ends within given rows");
  }
  const size_t num_rotary = span.rotary_positions.size();
  require(!num_rotary || num_rotary == size_t(length) * kRotaryAxes,
          "rotary positions are missing");
  for (int at : span.rotary_positions) require(at >= 0 && at < kMaxSize, "no such position");
  for (int layer : span.hidden_layers) {
    require(layer >= 0 && layer < limits.num_hidden_states, "no such layer");
  }
  require(span.hidden_out.size() == span.hidden_layers.size() * length * limits.hidden_size,
          "the room for hidden states is out of range");
}

}  // namespace tt
