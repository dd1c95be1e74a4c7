#include "program.h"

#include "batch.h"
#include "ops/ops.h"

// Values are copied from a float32 array with one axis.
template <>
struct nb::detail::type_caster<tt::Values> {
  NB_TYPE_CASTER(tt::Values, const_name("Floats"))

  bool from_python(handle from, uint8_t, cleanup_list*) noexcept {
    tt::Floats array;
    if (!try_cast(from, array)) return false;
    value.assign(array.data(), array.data() + array.size());
    return true;
  }
};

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
  nb::enum_<Gate>(m, "Gate")
      .value("none", Gate::kNone)
      .value("sigmoid", Gate::kSigmoid)
      .value("silu", Gate::kSilu);
  nb::class_<ops::Router>(m, "Router").def(nb::init<int, bool, bool, Values, Values>());
  nb::class_<Columns>(m, "Columns")
      .def(nb::init_implicit<BufferPtr>())
      .def(nb::init<const Columns&, int, int>())
      .def_ro("width", &Columns::width);
  nb::class_<KvLayer>(m, "KvLayer");
  nb::class_<Work>(m, "Work")
      .def_prop_ro(
          "products",
          [](Work& self) { return std::vector(self.products.begin(), self.products.end()); })
      .def_ro("expert_bytes", &Work::expert_bytes)
      .def_ro("all_expert_bytes", &Work::all_expert_bytes)
      .def_ro("products_per_key", &Work::products_per_key)
      .def_ro("products_per_window_key", &Work::products_per_window_key);
  nb::class_<Stage>(m, "Stage")
      .def_ro("window", &Stage::window)
      .def_ro("num_hidden_states", &Stage::num_hidden_states)
      .def_ro("work", &Stage::work)
      .def("matmul", &Stage::matmul)
      .def("embed", ops::embed)
      .def("rotary_angles", ops::rotary_angles)
      .def("rotate", ops::rotate)
      .def("norm", ops::norm)
      .def("add", ops::add)
      .def("multiply", ops::multiply)
      .def("scale_by_position", ops::scale_by_position)
      .def("convolve", ops::convolve)
      .def("delta_rule", ops::delta_rule)
      .def("experts", ops::experts)
      .def("hidden_states", ops::hidden_states)
      .def("store_kv", ops::store_kv)
      .def("attend", ops::attend);
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Kernels>, Arithmetic>())
      .def_prop_ro("encoder", [](Program& self) -> Stage& { return self.encoder; })
      .def_prop_ro("decoder", [](Program& self) -> Stage& { return self.decoder; })
      .def_prop_ro("bytes_per_step",
                   [](Program& self) {
                     return self.decoder.work.weight_bytes + (self.head ? self.head->bytes() : 0);
                   })
      .def_prop_ro("products_per_output",
                   [](Program& self) {
                     return self.head ? size_t(self.head->inputs()) * self.head->outputs() : 0;
                   })
      .def("buffer", [](Program&, int width) { return std::make_shared<Buffer>(width); })
      .def("kv_layer", &Program::kv_layer)
      .def("output", &Program::output)
      .def("page_bytes", [](Program& self,
                            size_t store) { return self.cache.at(store).stride() * sizeof(float); })
      .def("allocate",
           [](Program& self, size_t store, int num_pages) {
             exclusively(*self.kernels, [&] { self.cache.at(store).allocate(num_pages); });
           })
      .def("discard",
           [](Program& self, size_t store, const Ids& pages) {
             exclusively(*self.kernels, [&] { self.cache.at(store).discard(pages); });
           })
      .def("run", [](Program& self, nb::handle from) {
        const Batch batch = parse_batch(from);
        return to_python(exclusively(*self.kernels, [&] { return self.run(batch); }));
      });
}

}  // namespace tt
