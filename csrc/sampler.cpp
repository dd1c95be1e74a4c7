#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "common/scalar_functions.h"
#include "runtime/checks.h"

namespace tt {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kMasked = -std::numeric_limits<float>::infinity();
constexpr double kGreedyBelow = 1e-5;
constexpr double kUnitMass = 0x1p39;  // the likeliest token's; kMaxSize of them fit 64 bits

uint64_t mix(uint64_t x) {  // SplitMix64
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// In [0, 1), and a function of these three alone.
double uniform_for(const SampleSpec& spec) {
  return (mix(mix(mix(spec.seed) + spec.choice) + spec.position) >> 11) * 0x1p-53;
}

// Applies `change` to a logit that is not masked, and keeps it finite.
template <class Change>
void update(float& logit, Change change) {
  if (logit != kMasked) logit = std::clamp<double>(change(double(logit)), -kLargest, kLargest);
}

float just_above(float x) { return std::nextafter(x, -kMasked); }

}  // namespace

void check_query(const LogitsQuery& query, int vocab_size) {
  auto check = [&](int id) { require(id >= 0 && id < vocab_size, "no such token"); };
  std::ranges::for_each(query.listed, check);
  require(query.num_top.value_or(0) >= 0, "the number of alternatives is negative");
  require(query.temperature > 0, "the temperature of a score must be positive");
  require(query.distribution_out.empty() || query.distribution_out.size() == size_t(vocab_size),
          "a distribution must have room for every token");
  if (!query.spec) return check(query.token);
  const SampleSpec& spec = *query.spec;
  for (const Ids* ids : {&spec.history, &spec.banned, &spec.boosted})
    std::ranges::for_each(*ids, check);
  if (spec.tokens->allowed) std::ranges::for_each(*spec.tokens->allowed, check);
  double all = spec.temperature + spec.presence_penalty + spec.frequency_penalty + spec.boost;
  for (const auto& [id, bias] : spec.tokens->logit_bias) check(id), all += bias;
  for (double share : {spec.top_p, spec.min_p, spec.typical_p}) {
    require(share >= 0 && share <= 1, "a share of probability is out of range");
  }
  require(std::isfinite(all) && spec.repetition_penalty > 0 &&
              std::isfinite(spec.repetition_penalty) && spec.top_k >= 0 && spec.position >= 0,
          "a sampling option is out of range");
}

LogitsResult Sampler::read(const float* logits, int size, const LogitsQuery& query) {
  LogitsResult result;
  Row scored = {logits, size, set_->maximum(logits, size)};
  if (!std::isfinite(scored.peak)) {
    result.fault = "the model's logits are not finite";
    return result;
  }
  result.token.id = query.token;
  if (query.spec) {
    const SampleSpec& spec = *query.spec;
    Row row = adjust(scored, spec);
    if (!std::isfinite(row.peak)) {
      // NO_TOKEN_LEFT in batch.py.
      result.fault = "the request's options leave no token to choose";
      return result;
    }
    if (spec.temperature < kGreedyBelow) {
      result.token.id = set_->find_at_least(row.values, 0, size, row.peak);
    } else {
      const float scale = scale_of(spec.temperature);
      const bool filtered = (spec.top_k > 0 && spec.top_k < size) || spec.min_p > 0 ||
                            spec.top_p < 1 || spec.typical_p < 1;
      if (filtered) filter(row, scale, spec);
      const double uniform = uniform_for(spec);
      result.token.id = filtered ? sample_from_kept(uniform) : sample_from_all(row, scale, uniform);
      if (spec.processed && query.num_top) row = sampled_distribution(row, scale, filtered);
    }
    if (spec.processed) scored = row;
  } else if (query.temperature != 1) {
    scored = sampled_distribution(scored, scale_of(query.temperature), false);
  }
  if (query.num_top || !query.distribution_out.empty()) score(scored, query, result);
  return result;
}

// Bias, masks and penalties, on a copy.
Sampler::Row Sampler::adjust(Row raw, const SampleSpec& spec) {
  if (spec.tokens->logit_bias.empty() && !spec.tokens->allowed && !spec.mask &&
      spec.banned.empty() && spec.history.empty() && spec.boosted.empty()) {
    return raw;
  }
  if (spec.tokens->allowed) {
    adjusted_.assign(raw.size, kMasked);
    for (int id : *spec.tokens->allowed) adjusted_[id] = raw.values[id];
  } else {
    adjusted_.assign(raw.values, raw.values + raw.size);
  }
  if (spec.mask) {
    for (int first = 0; first < raw.size; first += 32) {
      const uint32_t word = size_t(first / 32) < spec.mask->size() ? (*spec.mask)[first / 32] : 0;
      if (word == UINT32_MAX) continue;
      for (int i = 0; i < std::min(32, raw.size - first); i++) {
        adjusted_[first + i] = word >> i & 1 ? adjusted_[first + i] : kMasked;
      }
    }
  }
  for (int id : spec.banned) adjusted_[id] = kMasked;
  for (const auto& bias : spec.tokens->logit_bias) {
    update(adjusted_[bias.first], [&](double x) { return x + bias.second; });
  }
  penalize(spec);
  for (int id : spec.boosted) {
    update(adjusted_[id], [&](double x) { return x + std::abs(x) * spec.boost; });
  }
  return {adjusted_.data(), raw.size, set_->maximum(adjusted_.data(), raw.size)};
}

void Sampler::penalize(const SampleSpec& spec) {
  // An item is 1 for a token that was seen at all, plus the times that it was generated.
  counts_.resize(adjusted_.size());
  const int64_t first_output = int64_t(spec.history.size()) - spec.position;
  for (int64_t i = 0; int id : spec.history) {
    counts_[id] = std::max(counts_[id], 1) + (i++ >= first_output);
  }
  for (int id : spec.history) {
    if (counts_[id] == 0) continue;
    const int generated = std::exchange(counts_[id], 0) - 1;
    update(adjusted_[id], [&](double x) {
      x = x > 0 ? x / spec.repetition_penalty : x * spec.repetition_penalty;
      return generated ? x - (spec.frequency_penalty * generated + spec.presence_penalty) : x;
    });
  }
}

// The sum of exp((logit - peak) * scale). Leaves the sum so far after each chunk in running_sums_.
double Sampler::weigh(Row row, float scale, float* weights) {
  running_sums_.clear();
  double sum = 0;
  for (int first = 0; first < row.size; first += kLogitsChunk) {
    sum += set_->exp_sum(row.values + first, std::min(kLogitsChunk, row.size - first), row.peak,
                         scale, weights ? weights + first : nullptr);
    running_sums_.push_back(sum);
  }
  return sum;
}

int Sampler::sample_from_all(Row row, float scale, double uniform) {
  weights_.resize(row.size);
  const double total = weigh(row, scale, weights_.data());
  const double point = std::min(uniform * total, std::nextafter(total, 0));
  const int chunk = std::ranges::upper_bound(running_sums_, point) - running_sums_.begin();
  double sum = chunk ? running_sums_[chunk - 1] : 0;
  int chosen = 0;  // if rounding leaves the point unreached, the chunk's last possible token
  for (int id = chunk * kLogitsChunk;
       id < std::min(row.size, (chunk + 1) * kLogitsChunk) && sum <= point; id++) {
    if (weights_[id] > 0) chosen = id, sum += weights_[id];
  }
  return chosen;
}

// Leaves the best `count` tokens that are not masked in kept_, in no order. Only tokens above a
// rising bar are looked at, so the vocabulary is neither sorted nor walked one by one.
void Sampler::find_best(Row row, int count) {
  kept_.clear();
  float bar = -kLargest;
  auto trim = [&] {
    if (kept_.size() <= size_t(count)) return;
    std::nth_element(kept_.begin(), kept_.begin() + count - 1, kept_.end());
    kept_.resize(count);
    bar = just_above(kept_.back().key);
  };
  if (count == 1) bar = row.peak;
  for (int id = 0; (id = set_->find_at_least(row.values, id, row.size, bar)) < row.size; id++) {
    kept_.push_back({id, row.values[id], 0});
    if (kept_.size() == 2 * size_t(count)) trim();
  }
  trim();
}

// min_p, top_k, top_p and typical_p. Leaves the survivors in kept_, by id.
void Sampler::filter(Row row, float scale, const SampleSpec& spec) {
  weights_.resize(row.size);
  double total = 0;
  const bool by_rank = spec.top_k > 0 && spec.top_k < row.size;
  if (by_rank) {
    find_best(row, spec.top_k);
    std::ranges::sort(kept_, {}, &Candidate::id);
    std::ranges::transform(kept_, weights_.begin(), &Candidate::key);
    weigh({weights_.data(), int(kept_.size()), row.peak}, scale, weights_.data());
    for (size_t i = 0; i < kept_.size(); i++) {
      kept_[i].mass = weights_[i] >= spec.min_p ? weights_[i] * kUnitMass : 0;
    }
    std::erase_if(kept_, [](const Candidate& candidate) { return candidate.mass == 0; });
  } else {
    total = weigh(row, scale, weights_.data());
    // Tokens under this bar weigh less than 1 - top_p together, so none is in the nucleus.
    const double floor = spec.min_p > 0 ? spec.min_p : (1 - spec.top_p) * total / row.size;
    const float bar = std::clamp(floor, 1 / kUnitMass, 1.0);
    kept_.clear();
    for (int id = 0; (id = set_->find_at_least(weights_.data(), id, row.size, bar)) < row.size;
         id++) {
      kept_.push_back({id, row.values[id], uint64_t(weights_[id] * kUnitMass)});
    }
  }
  if (spec.top_p < 1) {
    keep_mass(spec.top_p * (by_rank || spec.min_p > 0 ? kept_mass() : total * kUnitMass));
  }
  if (spec.typical_p < 1) {
    // A token's surprise differs from the entropy as its logit does from the mean logit.
    const double mass = kept_mass();
    double mean = 0;
    for (const Candidate& candidate : kept_) mean += candidate.key * (candidate.mass / mass);
    for (Candidate& candidate : kept_) candidate.key = -std::abs(candidate.key - mean);
    keep_mass(spec.typical_p * mass);
  }
}

uint64_t Sampler::kept_mass() const {
  uint64_t sum = 0;
  for (const Candidate& candidate : kept_) sum += candidate.mass;
  return sum;
}

// Keeps the fewest leading candidates that reach `mass`, and at least one. Halves, and never sorts.
void Sampler::keep_mass(double mass) {
  shuffled_ = kept_;
  uint64_t missing = std::ceil(mass);
  auto first = shuffled_.begin(), end = shuffled_.end();
  while (end - first > 1) {
    const auto middle = first + (end - first) / 2;
    std::nth_element(first, middle, end);
    uint64_t sum = 0;
    for (auto candidate = first; candidate < middle; ++candidate) sum += candidate->mass;
    if (sum >= missing) {
      end = middle;
    } else {
      first = middle, missing -= sum;
    }
  }
  std::erase_if(kept_, [&](const Candidate& candidate) { return *first < candidate; });
}

int Sampler::sample_from_kept(double uniform) const {
  uint64_t point = uniform * kept_mass();
  for (const Candidate& candidate : kept_) {
    if (point < candidate.mass) return candidate.id;
    point -= candidate.mass;
  }
  return kept_.back().id;
}

Sampler::Row Sampler::sampled_distribution(Row row, float scale, bool filtered) {
  auto scaled = [&](int id) { return (row.values[id] - row.peak) * scale; };
  weights_.assign(row.size, kMasked);
  if (filtered) {
    for (const Candidate& candidate : kept_) weights_[candidate.id] = scaled(candidate.id);
  } else {
    for (int id = 0; id < row.size; id++) weights_[id] = scaled(id);
  }
  return {weights_.data(), row.size, set_->maximum(weights_.data(), row.size)};
}

// `terms_` holds exp(logit - peak) for each token, and `total` is their sum.
double Sampler::entropy(Row row, double total) {
  double sum = 0;
  for (int id = 0; id < row.size; id++) {
    if (terms_[id] > 0) sum += terms_[id] * (double(row.values[id]) - row.peak);
  }
  return logarithm(total) - sum / total;
}

void Sampler::score(Row row, const LogitsQuery& query, LogitsResult& result) {
  if (query.entropy) terms_.resize(row.size);
  const double total = weigh(row, 1, query.entropy ? terms_.data() : nullptr);
  const double log_total = logarithm(total);
  auto logprob = [&](int id) { return double(row.values[id]) - row.peak - log_total; };
  for (int id = 0; float& out : query.distribution_out) out = logprob(id++);
  if (!query.num_top) return;
  if (query.entropy) result.entropy = entropy(row, total);
  auto ranked = [&](int id) -> Alternative {
    const float logit = row.values[id];
    const int ahead = set_->count_at_least(row.values, id, logit) +
                      set_->count_at_least(row.values + id, row.size - id, just_above(logit));
    return {id, logprob(id), ahead + 1};
  };
  result.token = ranked(result.token.id);
  for (int id : query.listed) result.listed.push_back(ranked(id));

  const int count = std::min(*query.num_top, row.size);
  if (count == 0) return;
  find_best(row, count);
  std::sort(kept_.begin(), kept_.end());
  for (const Candidate& best : kept_) {
    result.top.push_back({best.id, logprob(best.id), int(result.top.size()) + 1});
  }
  // Masked tokens fill the list up, so that its length is always the one asked for.
  for (int id = 0; int(result.top.size()) < count; id++) {
    if (row.values[id] == kMasked) result.top.push_back({id, kMasked, int(result.top.size()) + 1});
  }
}

}  // namespace tt
