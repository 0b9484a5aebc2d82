// Counts the live bytes of torch's CPU allocator and their peak, as CUDA's allocator does.

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <unordered_map>

namespace {

struct Block {
  int64_t bytes;
  c10::DeleterFnPtr deleter;
};

// Tensors are still freed while the process exits, so these are never destroyed.
auto& mutex = *new std::mutex;
auto& blocks = *new std::unordered_map<void*, Block>;
int64_t live = 0, peaks[3] = {};
// A copy of the allocator whose place the counting one has taken.
alignas(c10::Allocator) char replaced[sizeof(c10::Allocator)];

c10::Allocator* inner() { return reinterpret_cast<c10::Allocator*>(replaced); }

void count(int64_t bytes) {
  live += bytes;
  for (auto& peak : peaks) peak = std::max(peak, live);
}

void release(void* data) {
  Block block{0, inner()->raw_deleter()};
  {
    std::lock_guard lock(mutex);
    if (auto entry = blocks.extract(data)) block = entry.mapped();
    count(-block.bytes);
  }
  block.deleter(data);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr data = inner()->allocate(bytes);
    if (data.get() == nullptr) return data;
    std::lock_guard lock(mutex);
    blocks[data.get()] = {static_cast<int64_t>(bytes), data.get_deleter()};
    count(bytes);
    void* address = data.release_context();
    return {address, address, release, data.device()};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

extern "C" {
// torch.UntypedStorage(n) asks the default allocator, whichever one is registered. So this takes
// the default's place in memory, which it fits since neither has fields. A tool of the script's may
// do the same later, so each reading puts it back.
static_assert(sizeof(CountingAllocator) == sizeof(c10::Allocator));
int64_t live_bytes() {
  std::lock_guard lock(mutex);
  c10::Allocator* current = c10::GetDefaultCPUAllocator();
  if (current->raw_deleter() != release) {
    std::memcpy(replaced, static_cast<void*>(current), sizeof replaced);
    new (current) CountingAllocator;
  }
  return live;
}

void add_bytes(int64_t bytes) {
  std::lock_guard lock(mutex);
  count(bytes);
}

int64_t peak_bytes(int which) { return peaks[which]; }

void reset_peak(int which) {
  std::lock_guard lock(mutex);
  peaks[which] = live;
}
}
