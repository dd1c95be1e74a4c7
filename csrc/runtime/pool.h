// A pool for many short parallel loops.
//
// Each thread starts on a stretch of the tasks that is its own, and then steals. A loop ends when
// its tasks are done, not when every thread has shown up, so a thread whose core is busy with
// another program holds nobody back. Threads spin briefly between loops and sleep when idle.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace tt {

class Pool {
 public:
  explicit Pool(int num_threads);
  ~Pool();

  int size() const { return int(stretches_.size()); }

  // Calls body(task, thread) for each task. One caller at a time, who is thread 0. No throwing.
  template <class Body>
  void for_each(int num_tasks, const Body& body) {
    if (num_tasks == 1 || size() == 1) {
      for (int task = 0; task < num_tasks; task++) body(task, 0);
    } else if (num_tasks > 0) {
      run(num_tasks, &body, [](const void* body, int task, int thread) {
        (*static_cast<const Body*>(body))(task, thread);
      });
    }
  }

  // Names memory that a later loop will read in the order of its tasks. Threads that have to wait
  // fetch the start of their shares. It is only a hint, and the memory may be gone by then.
  void expect(const char* data, size_t bytes) {
    expected_share_.store(bytes / size(), std::memory_order_relaxed);
    expected_.store(data, std::memory_order_relaxed);
  }

 private:
  using Call = void (*)(const void*, int, int);

  // The next task in the low half and the end in the high half. Its owner takes from the front, so
  // that it reads memory in order, and thieves take from the back.
  struct alignas(128) Stretch {
    std::atomic<uint64_t> tasks{0};
    // For its owner alone: how much of which expected memory it has fetched.
    alignas(64) const char* fetching = nullptr;
    size_t fetched = 0;
  };

  void run(int num_tasks, const void* body, Call call);
  void work(int thread);
  void fetch_or_relax(int thread);
  void serve(int thread);
  void stop();

  std::vector<Stretch> stretches_;
  std::vector<std::thread> threads_;
  // Read only by a thread that holds a task, and the loop cannot end while one does.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<uint32_t> loop_{0};
  std::atomic<int> num_stretches_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<const char*> expected_{nullptr};
  std::atomic<size_t> expected_share_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace tt
