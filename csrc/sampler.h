// From one row of logits to a token and its scores: the same routine for prompts and for output,
// and for every backend.
#pragma once

#include <vector>

#include "batch.h"
#include "isa/kernel_set.h"

namespace tt {

void check_query(const LogitsQuery& query, int vocab_size);

// Scratch space for one thread. No result depends on an earlier one.
class Sampler {
 public:
  explicit Sampler(const KernelSet& set) : set_(&set) {}

  LogitsResult read(const float* logits, int size, const LogitsQuery& query);

 private:
  struct Row {
    const float* values;
    int size;
    float peak;
  };
  struct Candidate {
    int id;
    float key;      // the greater goes first, and then the lower id
    uint64_t mass;  // in fixed point, so that sums do not depend on their order

    bool operator<(const Candidate& other) const {
      return key != other.key ? key > other.key : id < other.id;
    }
  };

  Row adjust(Row raw, const SampleSpec& spec);
  void penalize(const SampleSpec& spec);
  int sample_from_all(Row row, float scale, double uniform);
  void filter(Row row, float scale, const SampleSpec& spec);
  void keep_mass(double mass);
  uint64_t kept_mass() const;
  int sample_from_kept(double uniform) const;
  Row sampled_distribution(Row row, float scale, bool filtered);

  double weigh(Row row, float scale, float* weights);
  void find_best(Row row, int count);
  double entropy(Row row, double total);
  void score(Row row, const LogitsQuery& query, LogitsResult& result);

  const KernelSet* set_;
  std::vector<float> adjusted_, weights_, terms_;
  std::vector<double> running_sums_;
  std::vector<int> counts_;  // all zero between queries
  std::vector<Candidate> kept_, shuffled_;
};

}  // namespace tt
