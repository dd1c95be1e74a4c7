#include "program.h"

#include "batch.h"

namespace tt {

void bind_stage(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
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

}  // namespace tt
