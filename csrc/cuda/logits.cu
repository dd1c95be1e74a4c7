// Final hidden states, and scores of given tokens as Sampler::score in sampler.cpp makes them.
#include "common/scalar_functions.h"
#include "cuda/views.h"

namespace tt {
namespace {

TT_INLINE void store_hidden(const StoreHiddenArgs& a) {
  const RowInfo row = a.rows[block_index().x];
  float* to = row.span->blocks[row.position / kBlock] + a.offset + row.position % kBlock * a.width;
  if (own_column() < a.width) to[own_column()] = own_row(a.x)[own_column()] * a.scale;
}

TT_INLINE void gather_hidden(const LogitsArgs& a) {
  const int i = own_column();
  if (i < a.hidden_size) own_row(a.hidden)[i] = a.queries[block_index().x].hidden[i];
}

TT_INLINE void softcap(const LogitsArgs& a) {
  const int i = own_column();
  if (i < a.vocab_size) own_row(a.logits)[i] = softcapped(own_row(a.logits)[i], a.softcap);
}

// Orders tokens from the worst to the best: by logit, and then the lower id. NaNs are the best,
// and even they stay below the greatest integer.
TT_INLINE uint64_t merit(float logit, int id) {
  const uint32_t bits = logit == 0 ? 0 : to_bits(logit);
  const uint32_t rising = logit != logit ? ~1u : bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t(rising) << 32 | ~uint32_t(id);
}
TT_INLINE int id_of(uint64_t merit) { return ~uint32_t(merit); }

// One row of logits, which a whole block works on.
struct ScoredRow {
  struct Shared {
    uint64_t of_threads[kRowThreads], of_groups[kBlock];
    double terms[kRowThreads];
  };

  Shared& shared;
  float* logits;
  int size;

  // Joins the integers term(merit) of all the tokens, in no particular order.
  template <class Term, class Join>
  TT_INLINE uint64_t reduce(Term term, Join join) const {
    const auto join_some = [&](const uint64_t* values) {
      uint64_t joined = 0;
      for (int i = 0; i < kBlock; i++) joined = join(joined, values[i]);
      return joined;
    };
    const int thread = thread_index();
    uint64_t own = 0;
    TT_UNROLL_BY(8) for (int id = thread; id < size; id += kRowThreads) {
      own = join(own, term(merit(logits[id], id)));
    }
    shared.of_threads[thread] = own;
    sync_block();
    if (thread < kBlock) shared.of_groups[thread] = join_some(shared.of_threads + thread * kBlock);
    sync_block();
    return join_some(shared.of_groups);
  }

  TT_INLINE uint64_t best_below(uint64_t bar) const {
    return reduce([=](uint64_t m) { return m < bar ? m : 0; },
                  [](uint64_t a, uint64_t b) { return a > b ? a : b; });
  }

  TT_INLINE int rank_of(int id) const {
    const uint64_t own = merit(logits[id], id);
    return 1 + reduce([=](uint64_t m) { return m > own; },
                      [](uint64_t a, uint64_t b) { return a + b; });
  }

  // The next two give their sums to the first thread.

  TT_INLINE double sum_weights(float peak, float* chunk_sums) const {
    const int num_chunks = divide_up(size, kLogitsChunk), warp = thread_index() / kWarp;
    for (int pair = 2 * warp; pair < num_chunks; pair += kRowThreads / kBlock) {
      const int chunk = pair + thread_index() / kBlock % 2, first = chunk * kLogitsChunk;
      const float sum = sum_over(least(kLogitsChunk, size - first),
                                 [&](int i) { return exponential(logits[first + i] - peak); });
      if (chunk < num_chunks && thread_index() % kBlock == 0) chunk_sums[chunk] = sum;
    }
    sync_block();
    double sum = 0;
    for (int chunk = 0; chunk < num_chunks && thread_index() == 0; chunk++)
      sum += chunk_sums[chunk];
    return sum;
  }

  TT_INLINE double sum_weighted_logits(float peak) const {
    double sum = 0;
    for (int first = 0; first < size; first += kRowThreads) {
      const int id = first + thread_index();
      const float weight = id < size ? exponential(logits[id] - peak) : 0;
      shared.terms[thread_index()] = weight > 0 ? weight * (double(logits[id]) - peak) : 0;
      sync_block();
      for (int i = 0; i < kRowThreads && thread_index() == 0; i++) sum += shared.terms[i];
      sync_block();
    }
    return sum;
  }
};

// A block takes a query. A row that is not finite is left as it is.
TT_INLINE void score(const LogitsArgs& a) {
  TT_SHARED(ScoredRow::Shared, shared);
  ScoreQuery& query = a.queries[block_index().x];
  const ScoredRow row = {shared, own_row(a.logits), a.vocab_size};
  const bool reports = thread_index() == 0;
  float peak = row.logits[id_of(row.best_below(~uint64_t(0)))];
  const bool is_finite = magnitude(peak) < kInfinity;
  if (reports) query.is_finite = is_finite;
  if (!is_finite) return;

  if (query.temperature != 1) {
    const float scale = scale_of(query.temperature);
    sync_block();
    for (int id = thread_index(); id < row.size; id += kRowThreads) {
      row.logits[id] = (row.logits[id] - peak) * scale;
    }
    peak = 0;
    sync_block();
  }
  const double total =
      row.sum_weights(peak, a.chunk_sums + block_index().x * divide_up(row.size, kLogitsChunk));
  const double log_total = reports ? logarithm(total) : 0;
  if (query.wants_entropy) {
    const double sum = row.sum_weighted_logits(peak);
    if (reports) query.entropy = log_total - sum / total;
  }

  uint64_t bar = ~uint64_t(0);
  for (int i = 0; i < query.num_given + query.num_top; i++) {
    ScoreEntry& entry = a.entries[query.first_entry + i];
    const bool is_given = i < query.num_given;
    const int id = is_given ? entry.id : id_of(bar = row.best_below(bar));
    const int rank = is_given ? row.rank_of(id) : i + 1 - query.num_given;
    if (reports) entry = {id, rank, double(row.logits[id]) - peak - log_total};
  }
}

}  // namespace
}  // namespace tt
