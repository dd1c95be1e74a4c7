// The Python bindings. Each call converts its arguments first, and then works without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;

namespace tt {
namespace {

using Array = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
template <class T, int Dimensions>
using Dense = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Floats = Dense<float, 1>;

template <class Work>
auto exclusively(Kernels& kernels, Work work) {
  nb::gil_scoped_release release;
  std::lock_guard lock(kernels.in_use);
  return work();
}

std::vector<float> copied(const Floats& array) {
  return {array.data(), array.data() + array.size()};
}

WeightView view_of(const Array& array) {
  constexpr nb::dlpack::dtype kHalf = {uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  const bool is_float = array.dtype() == nb::dtype<float>(), is_half = array.dtype() == kHalf;
  require(is_float || is_half || array.dtype() == nb::dtype<uint16_t>(), "weights of unknown type");
  const Format format = is_float ? Format::kF32 : is_half ? Format::kF16 : Format::kBf16;
  return {array.data(),    format,         int64_t(array.shape(0)), int64_t(array.shape(1)),
          array.stride(0), array.stride(1)};
}

// Fills `to` from the attribute of that name.
template <class T>
void read(nb::handle from, const char* name, T& to) {
  if (!nb::try_cast(from.attr(name), to)) {
    throw std::invalid_argument(std::string(name) + " has the wrong type or is out of range");
  }
}
#define TT_READ(from, to, field) read(from, #field, to.field)

SampleSpec parse_sample_spec(nb::handle from) {
  SampleSpec spec;
  const nb::object sampling = from.attr("sampling");
  TT_READ(sampling, spec, temperature), TT_READ(sampling, spec, logit_bias);
  TT_READ(sampling, spec, top_p), TT_READ(sampling, spec, min_p),
      TT_READ(sampling, spec, typical_p);
  TT_READ(sampling, spec, repetition_penalty), TT_READ(sampling, spec, presence_penalty);
  TT_READ(sampling, spec, frequency_penalty), read(sampling, "allowed_token_ids", spec.allowed);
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
  for (nb::handle from : items) {
    LogitsQuery& query = queries.emplace_back();
    TT_READ(from, query, slot), TT_READ(from, query, num_top), TT_READ(from, query, listed);
    if (const nb::object token = from.attr("token"); nb::isinstance<nb::int_>(token)) {
      TT_READ(from, query, token);
    } else {
      query.spec = parse_sample_spec(token);
    }
  }
  return queries;
}

std::vector<Span> parse_spans(nb::handle items) {
  std::vector<Span> spans;
  for (nb::handle from : items) {
    Span& span = spans.emplace_back();
    TT_READ(from, span, token_ids), TT_READ(from, span, start), TT_READ(from, span, blocks);
    TT_READ(from, span, source_blocks), TT_READ(from, span, source_len);
  }
  return spans;
}

Batch parse_batch(nb::handle batch) {
  std::vector<Copy> copies;
  for (nb::handle from : nb::object(batch.attr("copies"))) {
    Copy& copy = copies.emplace_back();
    TT_READ(from, copy, source), TT_READ(from, copy, target), TT_READ(from, copy, num_rows);
  }
  return {std::move(copies), parse_spans(batch.attr("sources")), parse_spans(batch.attr("spans")),
          parse_queries(batch.attr("queries"))};
}

nb::list to_python(const std::vector<Alternative>& alternatives) {
  nb::list items;
  for (const auto& [id, logprob, rank] : alternatives)
    items.append(nb::make_tuple(id, logprob, rank));
  return items;
}

nb::list to_python(const std::vector<LogitsResult>& results) {
  nb::list items;
  for (const auto& [token, top, listed, fault] : results) {
    items.append(nb::make_tuple(token.id, token.logprob, token.rank, to_python(top),
                                to_python(listed),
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

void bind_kernels(nb::module_& m) {
  m.def("supported_sets", supported_sets);
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int, bool>())
      .def_prop_ro("name", [](Kernels& self) { return self.set.name; })
      .def_prop_ro("num_threads", [](Kernels& self) { return self.pool.size(); })
      .def_ro("bf16_dot", &Kernels::bf16_dot)
      .def_ro("int_dot", &Kernels::int_dot)
      .def("read_logits", read_logits)
      .def("measure_products",
           [](Kernels& self, Arithmetic arithmetic) {
             return exclusively(self, [&] {
               return std::pair(self.measure_products(self.matmul_input(arithmetic)),
                                self.measure_products(self.attention_input(arithmetic)));
             });
           })
      .def("measure_bandwidth", [](Kernels& self, size_t bytes) {
        return exclusively(self, [&] { return self.measure_bandwidth(bytes); });
      });

  nb::enum_<Arithmetic>(m, "Arithmetic")
      .value("float32", Arithmetic::kFloat32)
      .value("bfloat16", Arithmetic::kBfloat16)
      .value("int8", Arithmetic::kInt8);
  nb::class_<Buffer>(m, "Buffer").def_ro("width", &Buffer::width);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, std::shared_ptr<Kernels> kernels, const std::vector<Array>& parts,
              const Floats& bias, bool gated, Arithmetic arithmetic) {
             std::vector<WeightView> views;
             for (const Array& part : parts) views.push_back(view_of(part));
             exclusively(*kernels, [&] {
               new (self) Matrix(kernels, views, copied(bias), gated, arithmetic);
             });
           })
      .def_prop_ro("inputs", &Matrix::inputs)
      .def_prop_ro("outputs", &Matrix::outputs);
}

void bind_stage(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh);
  nb::enum_<Keys>(m, "Keys")
      .value("causal", Keys::kCausal)
      .value("all", Keys::kAll)
      .value("source", Keys::kSource);
  nb::class_<Stage>(m, "Stage")
      .def("embed", &Stage::embed)
      .def("matmul", &Stage::matmul)
      .def("rotary_angles", [](Stage& self, BufferPtr out, const Floats& inv_freq,
                               float scale) { self.rotary_angles(out, copied(inv_freq), scale); })
      .def("norm",
           [](Stage& self, BufferPtr out, BufferPtr x, const Floats& weight, const Floats& bias,
              float eps, bool center, bool accumulate) {
             self.norm(out, x, copied(weight), copied(bias), eps, center, accumulate);
           })
      .def(
          "store_heads",
          [](Stage& self, BufferPtr qkv, int layer, int num_heads, std::optional<BufferPtr> angles,
             const Floats& query_norm, const Floats& key_norm, float eps) {
            self.store_heads(qkv, layer, num_heads, angles.value_or(nullptr), copied(query_norm),
                             copied(key_norm), eps);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("attend", [](Stage& self, BufferPtr out, BufferPtr queries, int layer, int num_heads,
                        float scale, Keys keys, int64_t window, const Floats& bias) {
        self.attend(out, queries, layer, num_heads, scale, keys, window, copied(bias));
      });
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Kernels>, Arithmetic, int, int, int, int>())
      .def_prop_ro("encoder", [](Program& self) -> Stage& { return self.encoder; })
      .def_prop_ro("decoder", [](Program& self) -> Stage& { return self.decoder; })
      .def_prop_ro("block_bytes",
                   [](Program& self) { return self.cache.block_stride * sizeof(float); })
      .def_prop_ro("bytes_per_step",
                   [](Program& self) {
                     return self.decoder.weight_bytes + (self.head ? self.head->bytes() : 0);
                   })
      .def_prop_ro("products_per_token",
                   [](Program& self) { return self.decoder.products_per_row; })
      .def_prop_ro("products_per_key", [](Program& self) { return self.decoder.products_per_key; })
      .def_prop_ro("products_per_output",
                   [](Program& self) {
                     return self.head ? size_t(self.head->inputs()) * self.head->outputs() : 0;
                   })
      .def("buffer", [](Program&, int width) { return std::make_shared<Buffer>(width); })
      .def("output", &Program::output)
      .def("allocate",
           [](Program& self, int num_blocks) {
             exclusively(*self.kernels, [&] { self.cache.allocate(num_blocks); });
           })
      .def("run", [](Program& self, nb::handle from) {
        const Batch batch = parse_batch(from);
        return to_python(exclusively(*self.kernels, [&] { return self.run(batch); }));
      });
}

}  // namespace
}  // namespace tt

NB_MODULE(_native, m) {
  // A daemon thread may still hold a model when the interpreter exits.
  nb::set_leak_warnings(false);
  tt::bind_kernels(m);
  tt::bind_stage(m);
  tt::bind_program(m);
}
