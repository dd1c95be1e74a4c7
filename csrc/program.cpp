#include "program.h"

#include <algorithm>

namespace tt {
namespace {

// Logits exist for this many rows at a time, which is enough to hide reading the weights.
constexpr int kRowsOfLogits = 48;

}  // namespace

Program::Program(std::shared_ptr<Kernels> shared, Arithmetic arithmetic)
    : kernels(std::move(shared)),
      encoder(*kernels, cache),
      decoder(*kernels, cache),
      attention_input_(kernels->attention_input(arithmetic)),
      samplers_(kernels->pool.size(), Sampler(kernels->set)) {}

KvLayer Program::kv_layer(int num_heads, int head_size, int window) {
  return kv_layers_.emplace_back(cache, attention_input_, num_heads, head_size, window);
}

void Program::output(BufferPtr hidden, MatrixPtr matrix, float scale, float softcap) {
  require(matrix->kernels() == kernels.get(), "a matrix was packed for other kernels");
  hidden_offset_ = cache[kBlocks].claim(size_t(kBlock) * hidden->width);
  decoder.add_row_op({hidden}, [=, this](const Rows& rows, int r) {
    std::transform(hidden->row(r), hidden->row(r) + hidden->width, final_hidden(rows.slot(r)),
                   [scale](float value) { return value * scale; });
  });
  head = matrix, softcap_ = softcap;
  hidden_.emplace(matrix->inputs());
  logits_.emplace(matrix->outputs());
}

float* Program::final_hidden(int slot) const {
  return cache[kBlocks].at(slot / kBlock, hidden_offset_ + size_t(slot % kBlock) * hidden_->width);
}

// Threads divide the layers, so each layer sees the copies in order. Heads are copied whole, since
// their rows are interleaved; rows past `num_rows` are written before they are seen.
void Program::copy(const std::vector<Copy>& copies, const Pages& pages) const {
  kernels->pool.for_each(copies.empty() ? 0 : kv_layers_.size() + 1, [&](size_t i, int) {
    const KvLayer* layer = i < kv_layers_.size() ? &kv_layers_[i] : nullptr;
    if (layer ? &layer->pages != &pages : !head || &cache[kBlocks] != &pages) return;
    const size_t offset = layer ? layer->offset : hidden_offset_;
    for (const auto& [source, target, num_rows] : copies) {
      const size_t count =
          layer ? layer->num_heads * layer->layout.stride : size_t(num_rows) * hidden_->width;
      if (source != target) std::copy_n(pages.at(source, offset), count, pages.at(target, offset));
    }
  });
}

std::vector<LogitsResult> Program::run(const Batch& batch) {
  copy(batch.copies, cache[kBlocks]);
  copy(batch.window_copies, cache[kWindowBlocks]);
  encoder.run(batch.sources);
  decoder.run(batch.spans);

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
    std::copy_n(final_hidden(queries[i].slot), hidden_->width, hidden_->row(i));
  }
  head->multiply({*hidden_}, count, *logits_, {});
  kernels->pool.for_each(count, [&](int i, int thread) {
    if (softcap_ != 0) kernels->set.softcap(logits_->row(i), logits_->width, softcap_);
    results[i] = samplers_[thread].read(logits_->row(i), logits_->width, queries[i]);
  });
}

}  // namespace tt
