// From truetoken/batch.py's values to csrc/batch.h's, and back.
#pragma once

#include "../batch.h"
#include "bindings.h"

namespace tt {

// A batch for another device has adapters of that device's own kind, which are left out.
Batch parse_batch(nb::handle batch, bool with_adapters);
nb::list to_python(const std::vector<LogitsResult>& results);
nb::list read_logits(Kernels& kernels, Dense<float, 2> logits, nb::handle queries);

}  // namespace tt
