// A CPU allocator that counts its live bytes and their peak, as CUDA's allocator does.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <new>

namespace {

// Each block starts with its size, in a header that keeps the data aligned.
constexpr size_t kHeader = 64;
std::atomic<int64_t> live{0}, peak{0};

void release(void* data) {
  if (data != nullptr) {
    void* block = static_cast<char*>(data) - kHeader;
    live -= *static_cast<int64_t*>(block);
    c10::free_cpu(block);
  }
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes > 0) {
      void* block = c10::alloc_cpu(kHeader + bytes);
      *static_cast<int64_t*>(block) = bytes;
      data = static_cast<char*>(block) + kHeader;
      int64_t now = live += bytes, most = peak;
      while (now > most && !peak.compare_exchange_weak(most, now)) {
      }
    }
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

extern "C" {
// torch.UntypedStorage(n) asks the default allocator, whichever one is registered. So this takes
// the default's place in memory, which it fits since it has no fields.
static_assert(sizeof(CountingAllocator) == sizeof(c10::Allocator));
void install() { new (c10::GetDefaultCPUAllocator()) CountingAllocator; }
int64_t live_bytes() { return live; }
int64_t peak_bytes() { return peak; }
void reset_peak() { peak = live.load(); }
}
