// The Python bindings. Each call converts its arguments first, and then works without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "runtime/kernels.h"

namespace nb = nanobind;

namespace tt {

template <class T, int Dimensions>
using Dense = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Floats = Dense<float, 1>;

template <class Body>
auto exclusively(Kernels& kernels, Body body) {
  nb::gil_scoped_release release;
  std::lock_guard lock(kernels.in_use);
  return body();
}

inline std::vector<float> copied(const Floats& array) {
  return {array.data(), array.data() + array.size()};
}

void bind_kernels(nb::module_& m);
void bind_stage(nb::module_& m);
void bind_program(nb::module_& m);
void bind_adapter(nb::module_& m);
void bind_launches(nb::module_& m);

}  // namespace tt
