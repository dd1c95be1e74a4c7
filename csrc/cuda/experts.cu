// Routes rows to their experts and adds the results, in the order of ops/experts.cpp.
#include "common/scalar_functions.h"
#include "cuda/views.h"

namespace tt {
namespace {

// A block takes a row. An expert's rank is the number that are better, with ties to the lower
// index.
TT_INLINE void choose_experts(const ExpertsArgs& a) {
  const int thread = thread_index(), n = a.num_experts, k = a.top_k;
  float* scores = own_row(a.scores);
  int* chosen = a.chosen + block_index().x * k;
  for (int e = thread; e < n && a.sigmoid; e += kRowThreads) {
    scores[e] = opened(Gate::kSigmoid, scores[e]);
  }
  sync_block();
  const auto merit = [&](int e) { return expert_merit(scores, a.choice_bias, e); };
  for (int e = thread; e < n; e += kRowThreads) {
    const float own = merit(e);
    int rank = 0;
    TT_UNROLL_BY(8) for (int other = 0; other < n; other++) {
      rank += other < e ? merit(other) >= own : merit(other) > own;
    }
    if (rank < k) chosen[rank] = e;
  }
  sync_block();
  if (thread >= kWarp) return;

  float peak = -kInfinity, sum = 1;
  if (!a.sigmoid) {
    for (int e = thread % kBlock; e < n; e += kBlock) peak = greater(peak, scores[e]);
    peak = greatest(peak);
  }
  const auto weight = [&](int e) { return a.sigmoid ? scores[e] : exponential(scores[e] - peak); };
  if (!a.sigmoid) {
    sum = sum_over(a.normalize ? k : n, [&](int i) { return weight(a.normalize ? chosen[i] : i); });
  } else if (a.normalize) {
    sum = 0;
    for (int i = 0; i < k; i++) sum += weight(chosen[i]);
    sum += kSigmoidSumGuard;
  }
  for (int i = thread; i < k; i += kWarp) {
    a.weights[block_index().x * k + i] = weight(chosen[i]) / sum * a.scales[chosen[i]];
  }
}

// The next two sort the choices by expert. A block takes an expert, and each of its threads a run
// of the choices.
template <class Body>
TT_INLINE void for_each_own_choice(const ExpertsArgs& a, Body body) {
  const int count = a.num_rows * a.top_k, run = divide_up(count, kRowThreads);
  for (int i = thread_index() * run; i < least(count, (thread_index() + 1) * run); i++) {
    if (a.chosen[i] == block_index().x) body(i);
  }
}

// How many of the block's choices are in the runs of the threads before `end`.
TT_INLINE int count_choices(const ExpertsArgs& a, int end) {
  using Counts = int[kRowThreads];
  TT_SHARED(Counts, counts);
  int own = 0, before = 0;
  for_each_own_choice(a, [&](int) { own++; });
  counts[thread_index()] = own;
  sync_block();
  for (int i = 0; i < least(end, a.num_rows * a.top_k); i++) before += counts[i];
  return before;
}

TT_INLINE void count_expert_rows(const ExpertsArgs& a) {
  const int count = count_choices(a, thread_index() == 0 ? kRowThreads : 0);
  if (thread_index() == 0) a.counts[block_index().x] = count;
}

TT_INLINE void gather_expert_rows(const ExpertsArgs& a) {
  const int expert = block_index().x, num_choices = a.num_rows * a.top_k;
  int place = count_choices(a, thread_index());
  if (thread_index() >= num_choices) return;
  int first_row = 0, chosen_before = 0, num_chosen = 0;
  for (int e = 0; e < a.num_experts; e++) {
    const int count = a.counts[e];
    if (e < expert) first_row += count, chosen_before += count > 0;
    num_chosen += count > 0;
  }
  place += first_row;
  for_each_own_choice(a, [&](int i) { a.places[i] = place, a.sources[place++] = i / a.top_k; });

  // The list has the chosen experts first, and is filled up with the others.
  const int count = a.counts[expert];
  const int index = count ? chosen_before : num_chosen + expert - chosen_before;
  if (thread_index() == 0 && index < num_choices) a.expert_rows[index] = {expert, first_row, count};
}

TT_INLINE void add_experts(const ExpertsArgs& a) {
  const int column = own_column(), first = block_index().x * a.top_k;
  for (int i = first; i < first + a.top_k && column < a.width; i++) {
    const float term = row_of(a.results, a.places[i])[column] * a.weights[i];
    write(own_row(a.out)[column], term, a.accumulate || i > first);
  }
}

}  // namespace
}  // namespace tt
