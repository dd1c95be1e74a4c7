// One instruction set with its threads. Every matrix and program belongs to one of these.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "isa/kernel_set.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace tt {

// As truetoken/config.py describes them.
enum class Arithmetic { kFloat32, kBfloat16, kInt8, kW8A16, kW8A8 };

// The sets that this CPU can run, best first.
std::vector<std::string> supported_sets();

struct Kernels {
  // Without `extensions`, the optional bfloat16 and integer dot products are left alone.
  Kernels(const std::string& name, int num_threads, bool extensions);

  // Without the bfloat16 dot product, int16 stands in: it is faster than float32 almost anywhere,
  // and about as exact as bfloat16. Attention takes it in all of the faster arithmetics.
  Input matmul_input(Arithmetic arithmetic) const;
  Input attention_input(Arithmetic arithmetic) const;

  // Multiply-adds and bytes a second, on all threads.
  double measure_products(Input input);
  double measure_bandwidth(size_t bytes);

  const KernelSet& set;
  bool bf16_dot = false, int_dot = false, byte_dot = false;
  bool packs_weights = true;  // for matrices made from now on
  Pool pool;
  Arena weights;
  Scratch matmul_rows, matmul_scratch;
  std::mutex in_use;  // held for the whole of each call from Python
};

}  // namespace tt
