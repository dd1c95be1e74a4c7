// Runs a kernel's threads on the host, each as a fiber, so that its source can be tested anywhere.
//
// The schedule is as unkind as a GPU's may be. A thread runs until it must wait, and a warp runs
// ahead of the others up to the next barrier. Shared memory starts as NaNs, and an asynchronous
// copy spoils its target at once and arrives only when it is waited for.
#include "cuda/emulator.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <deque>

namespace tt::emulator {
namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kCopyBytes = 16;
constexpr size_t kStackBytes = 256 << 10, kMostSharedBytes = 48 << 10;

using Context = void* [5];
enum class State { kAtExchange, kAtBarrier, kDone };

struct PendingCopy {
  void* to;
  const void* from;
  int group;
};

struct Fiber {
  Context context;
  bool started = false;
  State state = State::kDone;
  int num_exchanges = 0, num_commits = 0;
  std::deque<PendingCopy> copies;
};

Fiber fibers[kMostThreads];
Context scheduler;
Offers offers[kMostThreads / kWarp][2];  // in turns, since a lane may be one exchange ahead
void (*kernel)(const void*);
const void* arguments;
void* shared;
const char* fault;

// The builtins save three words, where swapcontext would make a system call. A jump must not be
// in the function that set its target, nor look to AddressSanitizer like a stack's unwinding.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(Context to) { __builtin_longjmp(to, 1); }
[[gnu::noinline, gnu::no_sanitize_address]] void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  Fiber& self = fibers[place.thread];
  self.state = state;
  switch_context(self.context, scheduler);
}

void run_kernels() {
  for (;;) kernel(arguments), wait(State::kDone);
}

[[gnu::noinline, gnu::no_sanitize_address]] void start_fiber() {
  // Stacks begin at different offsets, or their tops would all fall in a few sets of the cache.
  const size_t stagger = place.thread % 61 * 1088;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes - stagger;
  makecontext(&context, run_kernels, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
  place.thread = thread;
  Fiber& fiber = fibers[thread];
  if (fiber.started) return switch_context(scheduler, fiber.context);
  fiber.started = true, start_fiber();
}

int in_order(int i, int count, bool reverse) { return reverse ? count - 1 - i : i; }

// Returns where the warp's lanes have all stopped: at a barrier, or at their end.
State run_warp(int first, bool reverse) {
  State state;
  do {
    for (int i = 0; i < kWarp; i++) resume(first + in_order(i, kWarp, reverse));
    state = fibers[first].state;
    for (int i = 1; i < kWarp; i++) {
      if (fibers[first + i].state != state) fault = "only some lanes of a warp came to wait";
    }
  } while (state == State::kAtExchange && !fault);
  return state;
}

void run_block(int num_threads, bool reverse) {
  for (int i = 0; i < num_threads; i++) {
    fibers[i].num_exchanges = fibers[i].num_commits = 0, fibers[i].copies.clear();
  }
  const int num_warps = num_threads / kWarp;
  for (int num_done = 0; num_done == 0 && !fault;) {
    for (int i = 0; i < num_warps && !fault; i++) {
      num_done += run_warp(in_order(i, num_warps, reverse) * kWarp, reverse) == State::kDone;
    }
    if (num_done % num_warps) fault = "only some warps of a block came to a barrier";
  }
  std::free(shared), shared = nullptr;
}

}  // namespace

Place place;

void* shared_memory(size_t bytes) {
  if (bytes > kMostSharedBytes) fault = "a block has too much shared memory";
  if (!shared) shared = std::memset(std::malloc(bytes), 0xff, bytes);
  return shared;
}

void sync_block() { wait(State::kAtBarrier); }

const Offers& exchange(uint32_t first, uint32_t second, uint32_t third) {
  Offers& all = offers[place.thread / kWarp][fibers[place.thread].num_exchanges++ % 2];
  uint32_t* own = all[place.thread % kWarp];
  own[0] = first, own[1] = second, own[2] = third;
  wait(State::kAtExchange);
  return all;
}

void copy_async(void* to, const void* from) {
  if ((uintptr_t(to) | uintptr_t(from)) % kCopyBytes) fault = "a copy is not aligned";
  Fiber& self = fibers[place.thread];
  self.copies.push_back({std::memset(to, 0xff, kCopyBytes), from, self.num_commits});
}

void commit_copies() { fibers[place.thread].num_commits++; }

void wait_for_copies(int pending) {
  Fiber& self = fibers[place.thread];
  for (; !self.copies.empty() && self.copies[0].group < self.num_commits - pending;
       self.copies.pop_front()) {
    std::memcpy(self.copies[0].to, self.copies[0].from, kCopyBytes);
  }
}

// Returns null, or what the kernel did that a GPU would not allow.
extern "C" const char* tt_emulate(void (*entry)(const void*), const void* args, int x, int y, int z,
                                  int num_threads, bool reverse) {
  if (x < 1 || y < 1 || z < 1 || y > 65535 || z > 65535) return "a grid's size is out of range";
  if (num_threads % kWarp || num_threads > kMostThreads) return "a block's size is out of range";
  kernel = entry, arguments = args, fault = nullptr, place.grid = {x, y, z};
  for (int i = 0, count = x * y * z; i < count && !fault; i++) {
    const int block = in_order(i, count, reverse);
    place.block = {block % x, block / x % y, block / x / y};
    run_block(num_threads, reverse);
  }
  // Fibers that were left in the middle of a kernel are abandoned.
  for (int i = 0; fault && i < num_threads; i++) fibers[i].started = false;
  return fault;
}

}  // namespace tt::emulator
