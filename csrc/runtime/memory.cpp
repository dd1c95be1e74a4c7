#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>

#include "runtime/checks.h"

namespace tt {

constexpr size_t kHugePage = 2 << 20;

#ifdef __SANITIZE_ADDRESS__

// AddressSanitizer sees the bounds of heap allocations only, so each piece gets one of its own.
constexpr size_t kChunk = 0;

std::shared_ptr<char> map_pages(size_t bytes) {
  constexpr std::align_val_t kLine{64};
  char* data = static_cast<char*>(std::memset(operator new(bytes, kLine), 0, bytes));
  return {data, [](char* data) { operator delete(data, kLine); }};
}

#else

constexpr size_t kChunk = 64 << 20;

std::shared_ptr<char> map_pages(size_t bytes) {
  const size_t size = round_up(bytes, kHugePage) + kHugePage;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(start, size, bytes >= kHugePage / 2 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  char* aligned = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(start), kHugePage));
  return {aligned, [start, size](char*) { munmap(start, size); }};
}

#endif

std::shared_ptr<char> Arena::take(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (bytes > kChunk / 4) return map_pages(bytes);
  if (used_ + bytes > size_) chunk_ = map_pages(kChunk), size_ = kChunk, used_ = 0;
  used_ += bytes;
  return {chunk_, chunk_.get() + used_ - bytes};
}

float* Scratch::reserve(size_t count) {
  if (count > count_) {
    const size_t grown = std::max(count, 2 * count_);
    pages_ = map_pages(grown * sizeof(float));
    count_ = grown;
  }
  return data();
}

}  // namespace tt
