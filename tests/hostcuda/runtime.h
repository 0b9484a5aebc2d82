// What torch asks of the CUDA runtime: allocators, streams and events.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "races.h"

namespace hostcuda {

using namespace c10;

const Device GPU(DeviceType::CUDA, 0);
constexpr size_t ALIGNMENT = 512;

// Tensors are freed while the process exits, so these objects are never destroyed.
auto& detector = *new RaceDetector;
std::atomic<int64_t> host_waits = 0;
thread_local StreamId current_stream = 0;

void wait_on_host(const Clock& event) {
  host_waits++;
  detector.host_waits(event);
}

// Memory whose blocks are known by their addresses.
class Heap {
 public:
  char* allocate(size_t nbytes) {
    auto* base = static_cast<char*>(aligned_alloc(ALIGNMENT, (nbytes / ALIGNMENT + 1) * ALIGNMENT));
    std::memset(base, POISON, nbytes);
    std::lock_guard lock(mutex_);
    sizes_[base] = nbytes;
    peak = std::max<int64_t>(peak, live += nbytes);
    return base;
  }

  void release(char* base) {
    std::lock_guard lock(mutex_);
    live -= sizes_.extract(base).mapped();
    std::free(base);
  }

  // How many bytes of its block lie at and behind the address. Outside all blocks, 0.
  size_t extent(const void* address) {
    std::lock_guard lock(mutex_);
    auto* byte = static_cast<const char*>(address);
    auto next = sizes_.upper_bound(byte);
    if (next == sizes_.begin()) return 0;
    const auto& [base, nbytes] = *std::prev(next);
    return std::max<ptrdiff_t>(0, base + nbytes - byte);
  }

  std::atomic<int64_t> live = 0, peak = 0;

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

auto& device_heap = *new Heap;
auto& pinned_heap = *new Heap;

struct DeviceAllocator : Allocator {
  static void release(void* base) {
    detector.release(base);
    device_heap.release(static_cast<char*>(base));
  }

  DataPtr allocate(size_t nbytes) override {
    if (!nbytes) return {nullptr, nullptr, &release, GPU};
    char* base = device_heap.allocate(nbytes);
    detector.allocate(base, current_stream);
    return {base, base, &release, GPU};
  }

  DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t nbytes) const override {
    std::memcpy(target, source, nbytes);
  }
};

struct PinnedAllocator : Allocator {
  // The context differs from the data, as in torch's, which rules out copy-on-write.
  static void release(void* context) {
    std::unique_ptr<char*> base(static_cast<char**>(context));
    detector.release_pinned(*base, pinned_heap.extent(*base));
    pinned_heap.release(*base);
  }

  DataPtr allocate(size_t nbytes) override {
    char* base = pinned_heap.allocate(nbytes);
    return {base, new char*(base), &release, Device(kCPU)};
  }

  void copy_data(void* target, const void* source, size_t nbytes) const override {
    std::memcpy(target, source, nbytes);
  }
};

auto& device_allocator = *new DeviceAllocator;
auto& pinned_allocator = *new PinnedAllocator;

// An event is a copy of its stream's clock.
struct Guard : impl::DeviceGuardImplInterface {
  static Stream stream(StreamId id) { return Stream(Stream::UNSAFE, GPU, id); }
  static const Clock& clock(void* event) { return *static_cast<Clock*>(event); }

  DeviceType type() const override { return DeviceType::CUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return GPU; }
  Device exchangeDevice(Device) const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return getNewStream(GPU, 0); }

  Stream getNewStream(Device, int) const override {
    static std::atomic<StreamId> latest = 0;
    return stream(++latest);
  }

  Stream exchangeStream(Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }

  void record(void** event, const Stream& on, const DeviceIndex, const EventFlag) const override {
    delete static_cast<Clock*>(*event);
    *event = new Clock(detector.record_event(on.id()));
  }

  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }

  void block(void* event, const Stream& waiting) const override {
    if (event) detector.stream_waits(waiting.id(), clock(event));
  }

  // A query finds the work done, which the host then knows without having waited.
  bool queryEvent(void* event) const override {
    if (event) detector.host_waits(clock(event));
    return true;
  }

  bool queryStream(const Stream& which) const override {
    detector.host_waits(detector.record_event(which.id()));
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event) wait_on_host(clock(event));
  }

  void synchronizeStream(const Stream& which) const override {
    wait_on_host(detector.record_event(which.id()));
  }

  void synchronizeDevice(const DeviceIndex) const override {
    wait_on_host(detector.record_device());
  }

  void recordDataPtrOnStream(const DataPtr& data, const Stream& on) const override {
    detector.record_stream(data.get(), on.id());
  }
};

}  // namespace hostcuda

// The macro that registers the hooks takes only an unqualified name in this namespace.
namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex current_device() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return hostcuda::GPU; }
  void deviceSynchronize(DeviceIndex) const override { hostcuda::Guard().synchronizeDevice(0); }
  Allocator* getCUDADeviceAllocator() const override { return &hostcuda::device_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &hostcuda::pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return hostcuda::pinned_heap.extent(data); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }

  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
