#include "batch.h"
#include "weights/matrix.h"

namespace tt {
namespace {

using Array = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

WeightView view_of(const Array& array) {
  constexpr nb::dlpack::dtype kHalf = {uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  const bool is_float = array.dtype() == nb::dtype<float>(), is_half = array.dtype() == kHalf;
  require(is_float || is_half || array.dtype() == nb::dtype<uint16_t>(), "weights of unknown type");
  const Format format = is_float ? Format::kF32 : is_half ? Format::kF16 : Format::kBf16;
  return {array.data(),    format,         int64_t(array.shape(0)), int64_t(array.shape(1)),
          array.stride(0), array.stride(1)};
}

}  // namespace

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

}  // namespace tt

NB_MODULE(_native, m) {
  // A daemon thread may still hold a model when the interpreter exits.
  nb::set_leak_warnings(false);
  tt::bind_kernels(m);
  tt::bind_stage(m);
  tt::bind_program(m);
}
