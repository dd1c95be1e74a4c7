#include "runtime/pool.h"

#include <algorithm>
#include <chrono>

namespace tt {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Waiting threads keep their core over the gap between two operations, offer it to others over the
// gap between two steps, and give it up after that.
constexpr Clock::duration kSpin = 40us, kStayAwake = 2ms;
// Every steal attempt pulls a cache line from another core, so a worker tries only its neighbours.
constexpr int kNeighbours = 8;
// What a waiting thread fetches should fit its core's cache, and not make it late for the next
// loop.
constexpr size_t kMostFetched = 192 << 10, kFetchStep = 512;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Ready, class Idle>
bool wait_awake(Ready ready, Idle idle, Clock::duration patience) {
  for (Clock::time_point start;;) {
    for (int i = 0; i < 32; i++, idle()) {
      if (ready()) return true;
    }
    const auto now = Clock::now();
    if (start == Clock::time_point()) start = now;
    if (now - start > patience) return false;
    if (now - start > kSpin) std::this_thread::yield();
  }
}

}  // namespace

Pool::Pool(int num_threads) : stretches_(num_threads) {
  try {
    for (int i = 1; i < num_threads; i++) threads_.emplace_back([this, i] { serve(i); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  loop_++;
  loop_.notify_all();
  for (auto& thread : threads_) thread.join();
}

void Pool::run(int num_tasks, const void* body, Call call) {
  const uint64_t count = std::min(num_tasks, size());
  body_ = body, call_ = call;
  unfinished_.store(num_tasks, std::memory_order_relaxed);
  num_stretches_.store(count, std::memory_order_relaxed);
  for (uint64_t i = 0; i < count; i++) {
    const uint64_t first = num_tasks * i / count, end = num_tasks * (i + 1) / count;
    stretches_[i].tasks.store(end << 32 | first, std::memory_order_release);
  }
  loop_++;
  if (sleepers_ > 0) loop_.notify_all();
  work(0);
  wait_awake([&] { return unfinished_.load(std::memory_order_acquire) == 0; },
             [&] { fetch_or_relax(0); }, Clock::duration::max());
}

void Pool::work(int thread) {
  const int count = num_stretches_.load(std::memory_order_relaxed);
  if (thread >= count) return;
  int done = 0;
  // The caller visits every stretch, so no task waits for a thread that never comes.
  for (int i = 0; i < (thread == 0 ? count : std::min(count, kNeighbours)); i++) {
    if (i >= kNeighbours && unfinished_.load(std::memory_order_relaxed) == done) break;
    auto& tasks = stretches_[(thread + i) % count].tasks;
    for (uint64_t seen = tasks.load(std::memory_order_relaxed); uint32_t(seen) < seen >> 32;) {
      const uint64_t rest = i == 0 ? seen + 1 : seen - (uint64_t(1) << 32);
      if (!tasks.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
      call_(body_, int(i == 0 ? uint32_t(seen) : rest >> 32), thread);
      seen = rest, done++;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::fetch_or_relax(int thread) {
  Stretch& own = stretches_[thread];
  const char* data = expected_.load(std::memory_order_relaxed);
  const size_t share = expected_share_.load(std::memory_order_relaxed);
  if (data != own.fetching) own.fetching = data, own.fetched = 0;
  if (!data || own.fetched >= std::min(share, kMostFetched)) return relax();
  for (const size_t end = own.fetched + kFetchStep; own.fetched < end; own.fetched += 64) {
    __builtin_prefetch(data + thread * share + own.fetched, 0, 2);
  }
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    if (!wait_awake([&] { return loop_.load(std::memory_order_relaxed) != seen; },
                    [&] { fetch_or_relax(thread); }, kStayAwake)) {
      sleepers_++;
      loop_.wait(seen);
      sleepers_--;
    }
    seen = loop_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace tt
