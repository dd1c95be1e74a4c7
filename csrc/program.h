// A model's operations and its cache. One call runs a whole step.
#pragma once

#include "ops/stage.h"
#include "sampler.h"

namespace tt {

class Program {
 public:
  Program(std::shared_ptr<Kernels> shared, Arithmetic arithmetic);

  KvLayer kv_layer(int num_heads, int head_size, int window);
  void output(BufferPtr hidden, MatrixPtr matrix, float scale, float softcap);
  // The batch must have passed BatchLimits::check.
  std::vector<LogitsResult> run(const Batch& batch);

  const std::shared_ptr<Kernels> kernels;
  Cache cache;
  Stage encoder, decoder;
  MatrixPtr head;

 private:
  void copy(const std::vector<Copy>& copies, const Pages& pages) const;
  float* final_hidden(int slot) const;
  void read(const LogitsQuery* queries, int count, LogitsResult* results);

  const Input attention_input_;
  std::vector<KvLayer> kv_layers_;
  size_t hidden_offset_ = 0;  // in a block, of [kBlock] final hidden states
  float softcap_ = 0;
  std::optional<Buffer> hidden_, logits_;
  std::vector<Sampler> samplers_;  // one for each thread
};

}  // namespace tt
