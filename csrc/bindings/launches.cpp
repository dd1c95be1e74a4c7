// Hands a step's launches to NVIDIA's driver in one call. Made one by one from Python, each of
// several hundred would give up the GIL and might wait to get it back.
#include "bindings.h"

namespace tt {
namespace {

using LaunchKernel = int (*)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, void* stream, void** parameters, void** extra);
using Launches = nb::ndarray<const uint64_t, nb::shape<-1, 6>, nb::c_contig, nb::device::cpu>;

int launch_all(uintptr_t launcher, Launches launches, uintptr_t stream) {
  const nb::gil_scoped_release release;
  for (size_t i = 0; i < launches.shape(0); i++) {
    const uint64_t* row = launches.data() + 6 * i;
    void* args = reinterpret_cast<void*>(row[5]);  // the one parameter, which the driver copies
    const int status = reinterpret_cast<LaunchKernel>(launcher)(
        reinterpret_cast<void*>(row[0]), row[1], row[2], row[3], row[4], 1, 1, 0,
        reinterpret_cast<void*>(stream), &args, nullptr);
    if (status != 0) return status;
  }
  return 0;
}

}  // namespace

void bind_launches(nb::module_& m) { m.def("launch_all", launch_all); }

}  // namespace tt
