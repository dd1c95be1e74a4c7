// What emulator.cpp offers to kernels that were compiled for the host.
#pragma once

#include "common/numbers.h"

namespace tt {

struct Index {
  int x, y, z;
};

namespace emulator {

struct Place {
  Index grid, block;
  int thread;
};

// What each lane of a warp has offered to the others.
using Offers = uint32_t[32][3];

// Of the thread that is running. Launches take turns, so there is only one.
extern Place place;

void* shared_memory(size_t bytes);
void sync_block();
// Waits for the whole warp. The result lasts until the caller's next exchange.
const Offers& exchange(uint32_t first, uint32_t second, uint32_t third);
void copy_async(void* to, const void* from);
void commit_copies();
void wait_for_copies(int pending);

}  // namespace emulator
}  // namespace tt
