#include "program.h"

#include <nanobind/stl/array.h>

#include "batch.h"
#include "batch_limits.h"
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
  nb::enum_<Activation>(m, "ActivationKind")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
  nb::enum_<Keys>(m, "KeysKind")
      .value("causal", Keys::kCausal)
      .value("all", Keys::kAll)
      .value("source", Keys::kSource);
  nb::enum_<Gate>(m, "GateKind")
      .value("none", Gate::kNone)
      .value("sigmoid", Gate::kSigmoid)
      .value("silu", Gate::kSilu)
      .value("gelu_tanh", Gate::kGeluTanh);
  nb::class_<Columns>(m, "Columns")
      .def(nb::init_implicit<BufferPtr>())
      .def(nb::init<BufferPtr, int, int>());
  nb::class_<KvLayer>(m, "KvLayer");
  // The names and the arguments are those of truetoken/kernels/operations.py.
  nb::class_<Stage>(m, "Stage")
      .def_rw("sums_in_segments", &Stage::sums_in_segments)
      .def("Matmul", &Stage::matmul)
      .def("Embed", ops::embed)
      .def("PlaceGiven", ops::place_given)
      .def("Clamp", ops::clamp)
      .def("RotaryAngles", ops::rotary_angles)
      .def("Rotate", ops::rotate)
      .def("Norm", ops::norm)
      .def("Add", ops::add)
      .def("Multiply", ops::multiply)
      .def("ScaleByPosition", ops::scale_by_position)
      .def("Convolve", ops::convolve)
      .def("DeltaRule", ops::delta_rule)
      .def("MixExperts", ops::experts)
      .def("HiddenStates", ops::hidden_states)
      .def("StoreKv", ops::store_kv)
      .def("Attend", ops::attend);
}

void bind_program(nb::module_& m) {
  nb::class_<SpanLimits>(m, "SpanLimits")
      .def(nb::init<int, int, int, int, int, bool, bool, int, bool>());
  nb::class_<BatchLimits>(m, "BatchLimits")
      .def(nb::init<SpanLimits, SpanLimits, int, std::array<int, kNumStores>>())
      .def("check", [](const BatchLimits& self, nb::handle batch) {
        self.check(parse_batch(batch, false));
      });
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Kernels>, Arithmetic>())
      .def_prop_ro("encoder", [](Program& self) -> Stage& { return self.encoder; })
      .def_prop_ro("decoder", [](Program& self) -> Stage& { return self.decoder; })
      .def("buffer", [](Program&, int width) { return std::make_shared<Buffer>(width); })
      .def("kv_layer", &Program::kv_layer)
      .def("output", &Program::output)
      .def("page_bytes", [](Program& self,
                            size_t store) { return self.cache.at(store).stride() * sizeof(float); })
      .def("used_page_bytes",
           [](Program& self, size_t store) { return self.cache.at(store).used() * sizeof(float); })
      .def(
          "page",
          [](Program& self, size_t store, int page) {
            const Pages& pages = self.cache.at(store);
            require(pages.has(page), "no such page");
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(pages.at(page, 0),
                                                                {pages.used() * sizeof(float)});
          },
          nb::rv_policy::reference_internal)
      .def("allocate",
           [](Program& self, size_t store, int num_pages) {
             exclusively(*self.kernels, [&] { self.cache.at(store).allocate(num_pages); });
           })
      .def("discard",
           [](Program& self, size_t store, const Ids& pages) {
             exclusively(*self.kernels, [&] { self.cache.at(store).discard(pages); });
           })
      .def("run_part",
           [](Program& self, nb::handle from, const BatchLimits& limits, size_t part, int first_row,
              int end_row) {
             const Batch batch = parse_batch(from, true);
             limits.check(batch);
             require(!limits.decoder.recurrent, "recurrent layers cannot run in parts");
             exclusively(*self.kernels,
                         [&] { self.decoder.run_part(batch.spans, part, first_row, end_row); });
           })
      .def("run", [](Program& self, nb::handle from, const BatchLimits& limits) {
        const Batch batch = parse_batch(from, true);
        limits.check(batch);
        return to_python(exclusively(*self.kernels, [&] { return self.run(batch); }));
      });
}

}  // namespace tt
