#include "runtime/kernels.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "isa/matmul_set.h"
#include "runtime/checks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tt {
namespace {

std::vector<const KernelSet*> runnable_sets() {
  std::vector<const KernelSet*> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&avx512);
  }
  // Every CPU that has these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2);
#endif
  sets.push_back(&portable);
  sets.push_back(&wide);
#ifndef __x86_64__
  sets.push_back(&plain8);
#endif
  return sets;
}

const KernelSet& find_set(const std::string& name) {
  for (const KernelSet* set : runnable_sets()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this CPU cannot run the kernel set " + name);
}

// Whether the CPU adds four products of bytes in one instruction, at this set's width.
bool has_byte_dot(const KernelSet& set) {
#if defined(__x86_64__)
  if (&set == &avx512) return __builtin_cpu_supports("avx512vnni");
  unsigned features, unused;  // older compilers have no name for AVX-VNNI
  if (&set == &avx2)
    return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
#elif defined(__aarch64__) && defined(__linux__)
  if (&set == &portable) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  if (&set == &portable) return true;
#endif
  return &set == &wide;
}

// Few, since a probe is repeated beside each of the benchmark's runs.
constexpr int kProbeRuns = 3;

template <class Probe>
double fastest_seconds(Probe probe) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < kProbeRuns; run++) {
    const auto start = std::chrono::steady_clock::now();
    probe();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

}  // namespace

std::vector<std::string> supported_sets() {
  std::vector<std::string> names;
  for (const KernelSet* set : runnable_sets()) names.push_back(set->name);
  return names;
}

Kernels::Kernels(const std::string& name, int num_threads, bool extensions)
    : set(find_set(name)), pool(checked_size(num_threads, "the thread count is out of range")) {
  byte_dot = extensions && has_byte_dot(set);
  bf16_dot = int_dot = extensions && &set == &wide;
#ifdef __x86_64__
  if (extensions && &set == &avx512) {
    bf16_dot = __builtin_cpu_supports("avx512bf16");
    int_dot = __builtin_cpu_supports("avx512vnni");
  }
#endif
}

Input Kernels::matmul_input(Arithmetic arithmetic) const {
  if (arithmetic == Arithmetic::kInt8 || arithmetic == Arithmetic::kW8A8)
    return byte_dot ? Input::kInt8Fused : Input::kInt8;
  if (arithmetic == Arithmetic::kBfloat16 && bf16_dot) return Input::kBf16Pairs;
  return attention_input(arithmetic);
}

Input Kernels::attention_input(Arithmetic arithmetic) const {
  if (arithmetic == Arithmetic::kFloat32) return Input::kFloat;
  return int_dot ? Input::kInt16Fused : Input::kInt16;
}

double Kernels::measure_products(Input input) {
  require(input == Input::kFloat || input == matmul_input(Arithmetic::kBfloat16) ||
              input == matmul_input(Arithmetic::kInt8) ||
              input == attention_input(Arithmetic::kInt8),
          "these kernels take no such input");
  constexpr int kSteps = 100'000;
  const int num_tasks = 32 * pool.size();
  const double seconds = fastest_seconds([&] {
    pool.for_each(num_tasks, [&](int, int) { set.matmul->spin_arithmetic(input, kSteps); });
  });
  return set.matmul->spin_arithmetic(input, kSteps) * num_tasks / seconds;
}

double Kernels::measure_bandwidth(size_t bytes) {
  constexpr size_t kPiece = 256 << 10;
  const int num_tasks = checked_size(bytes / kPiece, "the probe's size is out of range");
  const auto pages = map_pages(num_tasks * kPiece);
  pool.for_each(num_tasks, [&](int i, int) { std::memset(pages.get() + i * kPiece, 1, kPiece); });
  const double seconds = fastest_seconds([&] {
    pool.for_each(num_tasks,
                  [&](int i, int) { set.matmul->read_memory(pages.get() + i * kPiece, kPiece); });
  });
  return num_tasks * kPiece / seconds;
}

}  // namespace tt
