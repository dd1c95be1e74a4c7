// A mixture of experts. Each expert multiplies the rows that chose it, gathered side by side, and
// a row then adds its experts in the order in which it ranked them.
#include <algorithm>
#include <map>
#include <numeric>

#include "common/scalar_functions.h"
#include "ops/ops.h"

namespace tt::ops {
namespace {

struct Router {
  int top_k;
  bool sigmoid, normalize;
  Values bias, scales;
};

// Chooses `top_k` of a row's experts, best first, with ties to the lower index. Spoils `scores`.
void choose(const KernelSet& set, const Router& router, float* scores, int n, int* chosen,
            float* weights) {
  if (router.sigmoid) set.activate_gate(scores, n, Gate::kSigmoid);
  const int k = router.top_k;
  for (int expert = 0, count = 0; expert < n; expert++) {
    const float rank = expert_merit(scores, router.bias.or_null(), expert);
    if (count == k && !(rank > weights[k - 1])) continue;
    int at = count < k ? count++ : k - 1;
    for (; at > 0 && rank > weights[at - 1]; at--) {
      weights[at] = weights[at - 1], chosen[at] = chosen[at - 1];
    }
    weights[at] = rank, chosen[at] = expert;
  }
  for (int i = 0; i < k; i++) weights[i] = scores[chosen[i]];

  float total = 1;
  if (!router.sigmoid) {
    const float peak = set.maximum(scores, n);
    total = set.exp_sum(weights, k, peak, 1, weights);
    if (!router.normalize) total = set.exp_sum(scores, n, peak, 1, nullptr);
  } else if (router.normalize) {
    total = std::accumulate(weights, weights + k, 0.0f) + kSigmoidSumGuard;
  }
  for (int i = 0; i < k; i++) weights[i] = weights[i] / total * router.scales[chosen[i]];
}

// Working memory. A choice is one of a row's experts: row * top_k + rank.
struct Mixture {
  std::vector<int> chosen, places;  // of each choice: its expert, and its gathered row
  std::vector<float> weights;
  std::vector<int> sources;  // of each gathered row: the batch's row
  std::vector<int> ends;     // of each expert's gathered rows
  std::vector<Product> ups, downs;
  std::map<int, Buffer> activated, results;  // by width

  // A counting sort of the choices by expert.
  void group(const std::vector<MatrixPtr>& up, const std::vector<MatrixPtr>& down, int top_k) {
    ends.assign(up.size(), 0), ups.clear(), downs.clear();
    for (int expert : chosen) ends[expert]++;
    for (int expert = 0, first = 0; expert < int(up.size()); expert++) {
      const int count = std::exchange(ends[expert], first);
      if (count == 0) continue;
      ups.push_back({up[expert].get(), first, count});
      downs.push_back({down[expert].get(), first, count});
      first += count;
    }
    places.resize(chosen.size()), sources.resize(chosen.size());
    for (size_t i = 0; i < chosen.size(); i++) {
      places[i] = ends[chosen[i]]++, sources[places[i]] = i / top_k;
    }
  }
};

}  // namespace

void experts(Stage& stage, BufferPtr out, BufferPtr x, BufferPtr scores, int top_k, bool sigmoid,
             bool normalize, Values choice_bias, Values scales, std::vector<MatrixPtr> up,
             std::vector<MatrixPtr> down, Activation activation, float limit, bool accumulate) {
  const Router router = {top_k, sigmoid, normalize, choice_bias, scales};
  const size_t n = scores->width;
  const int k = router.top_k;
  for (size_t i = 0; i < n; i++) {
    require(up[i]->kernels() == &stage.kernels && down[i]->kernels() == &stage.kernels,
            "a matrix was packed for other kernels");
  }
  const int width = x->width, inner = up[0]->outputs();

  Mixture& m = stage.shared<Mixture>();
  Buffer& results = m.results.try_emplace(width, width).first->second;
  Buffer& activated = m.activated.try_emplace(inner, inner).first->second;
  stage.add({out, x, scores}, [=, &stage, &m, &results, &activated](const Rows& rows) {
    const KernelSet& set = stage.kernels.set;
    const int num_choices = checked_size(int64_t(rows.size()) * k, "a batch has too many rows");
    m.chosen.resize(num_choices), m.weights.resize(num_choices);
    results.reserve(num_choices), activated.reserve(num_choices);
    stage.for_each_row(rows, [&](int r) {
      choose(set, router, scores->row(r), n, &m.chosen[r * k], &m.weights[r * k]);
    });
    m.group(up, down, k);
    multiply_grouped(m.ups, {*x, m.sources.data()}, activated,
                     {.activation = activation, .limit = limit});
    multiply_grouped(m.downs, {activated}, results, {});
    stage.for_each_row(rows, [&](int r) {
      for (int i = r * k; i < (r + 1) * k; i++) {
        set.add(out->row(r), results.row(m.places[i]), width, m.weights[i],
                accumulate || i > r * k);
      }
    });
  });
}

}  // namespace tt::ops
