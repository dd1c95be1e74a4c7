// From truetoken/batch.py's values to csrc/batch.h's, and back.
#pragma once

#include "../batch.h"
#include "bindings.h"

namespace tt {

Batch parse_batch(nb::handle batch);
nb::list to_python(const std::vector<LogitsResult>& results);
nb::list read_logits(Kernels& kernels, Dense<float, 2> logits, nb::handle queries);

}  // namespace tt
