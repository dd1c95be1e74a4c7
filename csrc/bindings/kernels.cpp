#include "batch.h"
#include "ops/cache.h"
#include "weights/block_types.h"
#include "weights/matrix.h"

namespace tt {
namespace {

using Array = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

// An encoding's name, and the data of a Weight.
using Part = std::pair<std::string, Array>;

WeightView view_of(const Part& part) {
  const auto& [encoding, array] = part;
  const int64_t size = array.itemsize();
  WeightView view = {static_cast<const char*>(array.data()),
                     Scalar::kF32,
                     nullptr,
                     int64_t(array.shape(0)),
                     int64_t(array.shape(1)),
                     array.stride(0) * size,
                     array.stride(1) * size};
  if (const BlockType* type = find_block_type(encoding)) {
    require(size == 1 && view.column_stride == 1 && view.columns % type->bytes == 0,
            "quantised weights must be rows of whole blocks");
    require(!lacks_grid(encoding), "the weights' type has not been given its grid");
    view.blocks = type, view.columns = view.columns / type->bytes * type->size;
    return view;
  }
  require(encoding == "F32" ? size == 4 : (encoding == "F16" || encoding == "BF16") && size == 2,
          "weights of unknown type");
  if (size == 2) view.scalar = encoding == "F16" ? Scalar::kF16 : Scalar::kBf16;
  return view;
}

// For each panel, a PackedPanel as _native.pyi describes it. The data keeps the matrix alive.
nb::list describe_panels(const Matrix& matrix) {
  using Data = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>;
  const nb::object owner = nb::find(matrix);
  nb::list items;
  for (size_t i = 0; const Panel& panel : matrix.panels()) {
    const int* columns = &matrix.columns()[i / (1 + matrix.gated())];
    const int first = columns[0] + (i++ % 2 && matrix.gated() ? matrix.outputs() : 0);
    const auto& [codes, scales, has_offsets, zero_point, scale_shift] = panel.layout;
    const nb::tuple layout =
        nb::make_tuple(int(codes), int(scales), has_offsets, int(8 * zero_point), scale_shift);
    items.append(nb::make_tuple(first, columns[1] - columns[0], panel.inputs, panel.input,
                                panel.encoding, layout, Data(panel.data, {panel.bytes}, owner)));
  }
  return items;
}

}  // namespace

void bind_kernels(nb::module_& m) {
  m.def("supported_sets", supported_sets);
  m.def("block_types", [] {
    nb::dict sizes;
    for (const BlockType& type : block_types())
      sizes[type.name] = nb::make_tuple(type.size, type.bytes);
    return sizes;
  });
  m.def("lacks_grid", [](const std::string& name) { return lacks_grid(name); });
  m.def("set_grid", [](const std::string& name, const Dense<uint8_t, 1>& ranks) {
    set_grid(name, {ranks.data(), ranks.size()});
  });
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int, bool>())
      .def_prop_ro("name", [](Kernels& self) { return self.set.name; })
      .def_prop_ro("num_threads", [](Kernels& self) { return self.pool.size(); })
      .def_ro("bf16_dot", &Kernels::bf16_dot)
      .def_ro("int_dot", &Kernels::int_dot)
      .def_ro("byte_dot", &Kernels::byte_dot)
      .def_rw("packs_weights", &Kernels::packs_weights)
      .def("read_logits", read_logits)
      .def("attention_input",
           [](Kernels& self, Arithmetic arithmetic) {
             return int(self.attention_input(arithmetic));
           })
      .def("measure_products",
           [](Kernels& self, int input) {
             return exclusively(self, [&] { return self.measure_products(Input(input)); });
           })
      .def("measure_bandwidth", [](Kernels& self, size_t bytes) {
        return exclusively(self, [&] { return self.measure_bandwidth(bytes); });
      });

  nb::enum_<Arithmetic>(m, "Arithmetic")
      .value("float32", Arithmetic::kFloat32)
      .value("bfloat16", Arithmetic::kBfloat16)
      .value("int8", Arithmetic::kInt8)
      .value("w8a16", Arithmetic::kW8A16)
      .value("w8a8", Arithmetic::kW8A8);
  nb::enum_<Input>(m, "InputKind")
      .value("float", Input::kFloat)
      .value("int16", Input::kInt16)
      .value("int8", Input::kInt8);
  nb::enum_<Encoding>(m, "PanelEncoding")
      .value("F32", Encoding::kF32)
      .value("F16", Encoding::kF16)
      .value("Bf16", Encoding::kBf16)
      .value("Int16", Encoding::kInt16)
      .value("Int8", Encoding::kInt8)
      .value("Quantized", Encoding::kQuantized);
  m.def("lay_out_head", [](Input input, int head_size) {
    const auto [_, size, padded_size, key_lines, scales, stride] = lay_out_head(input, head_size);
    return nb::make_tuple(int(input), size, padded_size, key_lines, scales, stride);
  });
  nb::class_<Buffer>(m, "Buffer");
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, std::shared_ptr<Kernels> kernels, const std::vector<Part>& parts,
              const Floats& bias, bool gated, Arithmetic arithmetic) {
             std::vector<WeightView> views;
             for (const Part& part : parts) views.push_back(view_of(part));
             exclusively(*kernels, [&] {
               new (self) Matrix(kernels, views, copied(bias), gated, arithmetic);
             });
           })
      .def("__init__",
           [](Matrix* self, std::shared_ptr<Kernels> kernels, const nb::bytes& description,
              Dense<uint8_t, 1> data, const Floats& bias) {
             // Nothing writes to a finished matrix. The deleter holds the array.
             std::shared_ptr<char> held((char*)data.data(), [data](char*) {});
             new (self) Matrix(kernels, {description.c_str(), description.size()}, held,
                               data.size(), copied(bias));
           })
      .def("save",
           [](Matrix& self, nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> to) {
             require(to.size() == self.saved_bytes(), "an array does not fit its matrix");
             const std::string description = self.save(reinterpret_cast<char*>(to.data()));
             return nb::bytes(description.data(), description.size());
           })
      .def_prop_ro("saved_bytes", &Matrix::saved_bytes)
      .def("read_rows",
           [](Matrix& self, nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> to) {
             require(
                 int64_t(to.shape(0)) == self.outputs() && int64_t(to.shape(1)) == self.inputs(),
                 "an array does not fit its matrix");
             exclusively(*self.kernels(), [&] { self.read_rows(to.data()); });
           })
      .def_prop_ro(
          "products",
          [](Matrix& self) { return std::vector(self.products().begin(), self.products().end()); })
      .def("panels", describe_panels)
      .def_prop_ro("gated", &Matrix::gated)
      .def_prop_ro("num_bytes", &Matrix::bytes)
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
  tt::bind_adapter(m);
  tt::bind_launches(m);
}
