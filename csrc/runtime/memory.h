// Zeroed memory that the system commits only as it is touched, in huge pages where it can.
#pragma once

#include <cstddef>
#include <memory>

namespace tt {

// Throws std::bad_alloc.
std::shared_ptr<char> map_pages(size_t bytes);

// Lets many small matrices share huge pages. Each piece keeps its own chunk alive.
class Arena {
 public:
  std::shared_ptr<char> take(size_t bytes);

 private:
  std::shared_ptr<char> chunk_;
  size_t used_ = 0, size_ = 0;
};

// Floats that grow on demand, and lose their contents when they do.
class Scratch {
 public:
  float* reserve(size_t count);
  float* data() const { return reinterpret_cast<float*>(pages_.get()); }

 private:
  std::shared_ptr<char> pages_;
  size_t count_ = 0;
};

}  // namespace tt
