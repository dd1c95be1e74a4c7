#include "batch.h"

#include <map>

#include "ops/adapters.h"
#include "runtime/checks.h"
#include "sampler.h"

namespace tt {
namespace {

// Fills `to` from the attribute of that name.
template <class T>
void read(nb::handle from, const char* name, T& to) {
  if (!nb::try_cast(from.attr(name), to)) {
    throw std::invalid_argument(std::string(name) + " has the wrong type or is out of range");
  }
}
#define TT_READ(from, to, field) read(from, #field, to.field)

// By the Sampling that they came from, which its queries keep alive.
using ParsedOptions = std::map<PyObject*, std::shared_ptr<TokenOptions>>;

SampleSpec parse_sample_spec(nb::handle from, ParsedOptions& parsed) {
  SampleSpec spec;
  const nb::object sampling = from.attr("sampling");
  std::shared_ptr<TokenOptions>& tokens = parsed[sampling.ptr()];
  if (!tokens) {
    tokens = std::make_shared<TokenOptions>();
    read(sampling, "logit_bias", tokens->logit_bias);
    read(sampling, "allowed_token_ids", tokens->allowed);
  }
  spec.tokens = tokens;
  TT_READ(sampling, spec, temperature);
  TT_READ(sampling, spec, top_p), TT_READ(sampling, spec, min_p),
      TT_READ(sampling, spec, typical_p);
  TT_READ(sampling, spec, repetition_penalty), TT_READ(sampling, spec, presence_penalty);
  TT_READ(sampling, spec, frequency_penalty);
  const nb::object top_k = sampling.attr("top_k");
  if (!nb::try_cast(top_k, spec.top_k)) spec.top_k = 0;  // None, or more than any vocabulary
  TT_READ(from, spec, seed), TT_READ(from, spec, choice), TT_READ(from, spec, position);
  TT_READ(from, spec, history), TT_READ(from, spec, banned), TT_READ(from, spec, processed);
  TT_READ(from, spec, boosted), TT_READ(from, spec, boost);
  std::optional<Dense<int32_t, 1>> mask;
  read(from, "mask", mask);
  if (mask) spec.mask.emplace(mask->data(), mask->data() + mask->size());
  return spec;
}

std::vector<LogitsQuery> parse_queries(nb::handle items) {
  std::vector<LogitsQuery> queries;
  ParsedOptions parsed;
  for (nb::handle from : items) {
    LogitsQuery& query = queries.emplace_back();
    TT_READ(from, query, slot), TT_READ(from, query, num_top), TT_READ(from, query, listed);
    TT_READ(from, query, entropy), TT_READ(from, query, temperature);
    if (const nb::object out = from.attr("distribution_out"); !out.is_none()) {
      // Without conversion, which would fill a copy. The query keeps the array alive.
      nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu> row;
      require(nb::try_cast(out, row, false), "distribution_out must be a writable float32 row");
      query.distribution_out = {row.data(), row.size()};
    }
    if (const nb::object token = from.attr("token"); nb::isinstance<nb::int_>(token)) {
      TT_READ(from, query, token);
    } else {
      query.spec = parse_sample_spec(token, parsed);
    }
  }
  return queries;
}

GivenRows parse_given_rows(nb::handle from) {
  GivenRows rows;
  TT_READ(from, rows, start);
  // Without conversion, whose copy would not outlive this call.
  Dense<float, 2> vectors;
  require(nb::try_cast(from.attr("vectors"), vectors, false), "vectors has the wrong type");
  rows.count = checked_size(vectors.shape(0), "the number of given rows is out of range");
  rows.width = checked_size(vectors.shape(1), "the width of given rows is out of range");
  rows.vectors = vectors.data();
  return rows;
}

std::vector<Span> parse_spans(nb::handle items, bool with_adapters) {
  std::vector<Span> spans;
  for (nb::handle from : items) {
    Span& span = spans.emplace_back();
    TT_READ(from, span, token_ids), TT_READ(from, span, start), TT_READ(from, span, blocks);
    TT_READ(from, span, source_blocks), TT_READ(from, span, source_len);
    TT_READ(from, span, state), TT_READ(from, span, saves);
    TT_READ(from, span, window_blocks), TT_READ(from, span, hidden_layers);
    if (with_adapters && !from.attr("adapter").is_none()) TT_READ(from, span, adapter);
    for (nb::handle rows : from.attr("given")) span.given.push_back(parse_given_rows(rows));
    std::optional<Dense<int32_t, 2>> rotary;
    read(from, "rotary_positions", rotary);
    if (rotary) span.rotary_positions.assign(rotary->data(), rotary->data() + rotary->size());
    if (span.hidden_layers.empty()) continue;
    nb::ndarray<float, nb::c_contig, nb::device::cpu> out;
    require(nb::try_cast(from.attr("hidden_out"), out, false), "hidden_out has the wrong type");
    span.hidden_out = {out.data(), out.size()};
  }
  return spans;
}

std::vector<Copy> parse_copies(nb::handle items) {
  std::vector<Copy> copies;
  for (nb::handle from : items) {
    Copy& copy = copies.emplace_back();
    TT_READ(from, copy, source), TT_READ(from, copy, target), TT_READ(from, copy, num_rows);
  }
  return copies;
}

nb::list to_python(const std::vector<Alternative>& alternatives) {
  nb::list items;
  for (const auto& [id, logprob, rank] : alternatives)
    items.append(nb::make_tuple(id, logprob, rank));
  return items;
}

}  // namespace

Batch parse_batch(nb::handle batch, bool with_adapters) {
  return {parse_copies(batch.attr("copies")), parse_copies(batch.attr("window_copies")),
          parse_spans(batch.attr("sources"), with_adapters),
          parse_spans(batch.attr("spans"), with_adapters), parse_queries(batch.attr("queries"))};
}

nb::list to_python(const std::vector<LogitsResult>& results) {
  nb::list items;
  for (const auto& [token, top, listed, entropy, fault] : results) {
    items.append(nb::make_tuple(token.id, token.logprob, token.rank, to_python(top),
                                to_python(listed), entropy,
                                fault ? nb::object(nb::str(fault)) : nb::none()));
  }
  return items;
}

nb::list read_logits(Kernels& kernels, Dense<float, 2> logits, nb::handle items) {
  const std::vector<LogitsQuery> queries = parse_queries(items);
  const int size = checked_size(logits.shape(1), "the vocabulary's size is out of range");
  require(logits.shape(0) == queries.size(), "each query needs one row of logits");
  for (const LogitsQuery& query : queries) check_query(query, size);
  return to_python(exclusively(kernels, [&] {
    std::vector<LogitsResult> results(queries.size());
    std::vector<Sampler> samplers(kernels.pool.size(), Sampler(kernels.set));
    kernels.pool.for_each(queries.size(), [&](int i, int thread) {
      results[i] = samplers[thread].read(logits.data() + size_t(i) * size, size, queries[i]);
    });
    return results;
  }));
}

}  // namespace tt
