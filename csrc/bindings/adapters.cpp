#include "ops/adapters.h"

#include <nanobind/stl/tuple.h>

#include "bindings.h"

namespace tt {
namespace {

// An encoding's name, [strips][inputs][kBlock] weights, their outputs, a bias and a scale.
using Thin =
    std::tuple<std::string, nb::ndarray<nb::ro, nb::ndim<3>, nb::c_contig, nb::device::cpu>, int,
               Floats, float>;

Strips keep(Adapter& adapter, const Thin& thin) {
  const auto& [encoding, array, outputs, bias, scale] = thin;
  const Scalar scalar = encoding == "F16"    ? Scalar::kF16
                        : encoding == "BF16" ? Scalar::kBf16
                                             : Scalar::kF32;
  checked_size(outputs, "an adapter's outputs are out of range");
  require(array.itemsize() == (scalar == Scalar::kF32 ? 4 : 2) &&
              array.shape(0) == size_t(divide_up(outputs, kBlock)) && array.shape(1) <= kMaxSize &&
              array.shape(2) == kBlock,
          "an adapter's weights are not in strips");
  return adapter.keep(array.data(), scalar, array.shape(1), outputs, copied(bias), scale);
}

}  // namespace

void bind_adapter(nb::module_& m) {
  nb::class_<Adapter>(m, "Adapter", nb::is_weak_referenceable())
      .def(nb::init<>())
      .def("add", [](Adapter& self, MatrixPtr matrix, const Thin& a, const std::vector<Thin>& b) {
        const Strips stacked = keep(self, a);
        std::vector<Strips> modules;
        for (const Thin& module : b) modules.push_back(keep(self, module));
        self.add(matrix, stacked, modules);
      });
}

}  // namespace tt
