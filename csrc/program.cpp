#include "program.h"

#include <algorithm>

namespace tt {
namespace {

// Logits exist for this many rows at a time, which is enough to hide reading the weights.
constexpr int kRowsOfLogits = 48;

}  // namespace

Program::Program(std::shared_ptr<Kernels> shared, Arithmetic arithmetic, int num_layers,
                 int num_kv_heads, int head_size, int hidden_size)
    : kernels(std::move(shared)),
      cache(kernels->attention_input(arithmetic), num_layers, num_kv_heads, head_size, hidden_size),
      encoder(*kernels, cache),
      decoder(*kernels, cache),
      samplers_(kernels->pool.size(), Sampler(kernels->set)) {}

void Program::output(BufferPtr hidden, MatrixPtr matrix, float scale, float softcap) {
  require(matrix->kernels() == kernels.get(), "a matrix was packed for other kernels");
  require(matrix->inputs() == hidden->width, "the output matrix does not fit the hidden states");
  require(softcap >= 0, "a soft cap must be positive");
  decoder.keep_hidden(hidden, scale);
  head = matrix, softcap_ = softcap;
  hidden_.emplace(matrix->inputs());
  logits_.emplace(matrix->outputs());
}

void Program::check(const Batch& batch) const {
  require(head != nullptr, "the program has no output");
  for (const Copy& copy : batch.copies) {
    require(std::min(copy.source, copy.target) >= 0 &&
                std::max(copy.source, copy.target) < cache.num_blocks,
            "no such block");
    require(copy.num_rows >= 0 && copy.num_rows <= kBlock, "a copy's length is out of range");
  }
  for (const LogitsQuery& query : batch.queries) {
    require(query.slot >= 0 && query.slot / kBlock < cache.num_blocks, "no such slot");
    check_query(query, head->outputs());
  }
}

std::vector<LogitsResult> Program::run(const Batch& batch) {
  check(batch);
  const Rows sources = encoder.lay_out(batch.sources), rows = decoder.lay_out(batch.spans);
  // Threads divide the layers, so each layer sees the copies in order.
  kernels->pool.for_each(batch.copies.empty() ? 0 : cache.num_layers + 1, [&](int layer, int) {
    for (const auto& [source, target, num_rows] : batch.copies) {
      if (source != target) cache.copy(source, target, num_rows, layer);
    }
  });
  encoder.run(sources);
  decoder.run(rows);

  const int count = batch.queries.size(), num_chunks = divide_up(count, kRowsOfLogits);
  std::vector<LogitsResult> results(count);
  for (int chunk = 0, first = 0; chunk < num_chunks; chunk++) {
    const int size = (count + chunk) / num_chunks;
    read(&batch.queries[first], size, &results[first]);
    first += size;
  }
  return results;
}

void Program::read(const LogitsQuery* queries, int count, LogitsResult* results) {
  hidden_->reserve(kRowsOfLogits), logits_->reserve(kRowsOfLogits);
  for (int i = 0; i < count; i++) {
    std::copy_n(cache.hidden(queries[i].slot), cache.hidden_size, hidden_->row(i));
  }
  head->multiply(*hidden_, count, *logits_, {});
  kernels->pool.for_each(count, [&](int i, int thread) {
    if (softcap_ != 0) kernels->set.softcap(logits_->row(i), logits_->width, softcap_);
    results[i] = samplers_[thread].read(logits_->row(i), logits_->width, queries[i]);
  });
}

}  // namespace tt
