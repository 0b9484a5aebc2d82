// The operators of a `cuda` device in host memory. Each runs its CPU kernel on an alias of the
// tensors, and tells the race detector what it reads and writes.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include "runtime.h"

namespace hostcuda {

using at::Tensor;

// How often each operator has run, which on a GPU would be a launch.
std::mutex launches_mutex;
std::map<std::string, int64_t> launches;

void count_launches(const std::string& op, int64_t count = 1) {
  std::lock_guard lock(launches_mutex);
  launches[op] += count;
}

// Allocation

Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
             std::optional<Device>, std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                     std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(
      size, stride, &device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

size_t end_in_storage(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

void grow_storage(const Tensor& tensor) {
  StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  size_t nbytes = tensor.numel() ? end_in_storage(tensor) : 0;
  if (nbytes <= storage->nbytes()) return;
  DataPtr larger = device_allocator.allocate(nbytes);
  if (storage->nbytes()) std::memcpy(larger.get(), storage->data(), storage->nbytes());
  storage->set_data_ptr_noswap(std::move(larger));
  storage->set_nbytes(nbytes);
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat>) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  grow_storage(tensor);
  return tensor;
}

Tensor& set_(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size,
             IntArrayRef stride) {
  TORCH_CHECK(storage.device() == tensor.device(), "Cannot give a tensor on ", tensor.device(),
              " a storage on ", storage.device());
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (stride.data() && stride.size() == size.size()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  grow_storage(tensor);
  return tensor;
}

void record_stream(Tensor& tensor, Stream stream) {
  detector.record_stream(tensor.storage().data(), stream.id());
}

// Running on the CPU

void note_access(const Tensor& tensor, bool writes, const std::string& op) {
  if (!tensor.numel()) return;
  size_t begin = tensor.storage_offset() * tensor.itemsize();
  detector.access(tensor.storage().data(), begin, end_in_storage(tensor), writes, current_stream, op);
}

// A CPU tensor in the same bytes.
Tensor cpu_alias(const Tensor& tensor, bool writes, const std::string& op) {
  if (!tensor.is_cuda()) return tensor;
  note_access(tensor, writes, op);
  // CUDA's kernels for lists of tensors write through const pointers, past copy-on-write. The
  // foreach ones count the write themselves, and the fused optimizers do not.
  bool for_lists = op.starts_with("aten::_foreach_") || op.starts_with("aten::_fused_");
  if (writes && op.starts_with("aten::_foreach_") && !tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
  const Storage& own = tensor.storage();
  void* data = writes && !for_lists ? own.mutable_data() : const_cast<void*>(own.data());
  Storage storage(Storage::use_byte_size_t(), own.nbytes(), DataPtr(data, Device(kCPU)),
                  GetAllocator(kCPU), /*resizable=*/true);
  auto alias = at::detail::make_tensor<TensorImpl>(
      std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

Tensor& copy_(Tensor& target, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (!target.numel()) return target;
  count_launches("aten::copy_");
  bool crosses = target.is_cuda() != source.is_cuda(), to_host = !target.is_cuda();
  const Tensor& on_host = to_host ? target : source;
  auto* host_bytes = static_cast<char*>(const_cast<void*>(on_host.const_data_ptr()));
  bool pinned = crosses && on_host.is_contiguous() && pinned_heap.extent(host_bytes);
  if (pinned) detector.reach_host(host_bytes, on_host.nbytes(), to_host, current_stream);
  cpu_alias(target, true, "aten::copy_").copy_(cpu_alias(source, false, "aten::copy_"));
  if (pinned && non_blocking) {
    detector.start_host_copy(host_bytes, on_host.nbytes(), to_host, current_stream);
  } else if (crosses && (to_host || !non_blocking)) {
    wait_on_host(detector.record_event(current_stream));
  }
  return target;
}

template <class Function>
IValue map_tensors(const IValue& value, Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

bool has_any(const std::string& name, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words, [&](auto word) { return name.find(word) != name.npos; });
}

// A foreach operator is one launch if its tensors are dense and have one dtype, and else one for
// each tensor. The two lists of a copy may differ in their dtypes.
int64_t launches_of(const std::string& op, ArrayRef<IValue> arguments) {
  if (!op.starts_with("aten::_foreach_")) return 1;
  std::optional<ScalarType> dtype;
  for (const IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    if (op == "aten::_foreach_copy_") dtype.reset();
    for (const Tensor& tensor : argument.toTensorVector()) {
      dtype = dtype.value_or(tensor.scalar_type());
      if (tensor.scalar_type() != dtype || !tensor.is_non_overlapping_and_dense()) {
        return argument.toTensorList().size();
      }
    }
  }
  return 1;
}

void run_on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  struct Aliased {
    Tensor tensor, alias;
    bool written;
  };
  const FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  bool collective = name.starts_with("c10d::");
  bool mixes_devices = collective || has_any(name, {"index", "ctc", "pack"});
  size_t count = schema.arguments().size(), first = stack->size() - count;
  count_launches(name, launches_of(name, torch::jit::last(*stack, count)));

  std::vector<Aliased> aliased;
  for (size_t i = 0; i < count; i++) {
    const Argument& argument = schema.arguments()[i];
    // The schemas of collectives and of batch norm do not say what they write.
    bool writes = (argument.alias_info() && argument.alias_info()->isWrite()) ||
                  (collective && !has_any(argument.name(), {"input"})) ||
                  argument.name().starts_with("running_");
    auto to_cpu = [&](const Tensor& tensor) -> IValue {
      TORCH_CHECK(tensor.is_cuda() || mixes_devices || (!tensor.dim() && !writes),
                  "Expected all tensors to be on the same device, but '", argument.name(), "' of ",
                  name, " is on the CPU");
      if (!tensor.is_cuda()) return tensor;
      for (const Aliased& known : aliased) {
        if (known.tensor.is_same(tensor) && (known.written || !writes)) return known.alias;
      }
      // NCCL takes writable pointers to its inputs too.
      if (collective) tensor.storage().mutable_data();
      return aliased.emplace_back(tensor, cpu_alias(tensor, writes, name), writes).alias;
    };
    IValue& value = (*stack)[first + i];
    value = value.isDevice() ? IValue(Device(kCPU)) : map_tensors(value, to_cpu);
  }

  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  // gloo must be done before the tensors can die, since their aliases own nothing.
  if (collective && !schema.returns().empty()) stack->back().toCustomClass<c10d::Work>()->wait();

  for (const auto& [tensor, alias, written] : aliased) {
    if (written && tensor.sizes() != alias.sizes()) {
      cpu_alias(resize_(tensor, alias.sizes(), {}), true, name).copy_(alias);
    }
  }
  auto to_device = [&](const Tensor& result) -> IValue {
    for (const Aliased& known : aliased) {
      if (known.alias.is_same(result)) return known.tensor;
    }
    Tensor copy = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {});
    if (copy.numel()) {
      std::memcpy(copy.mutable_data_ptr(), result.const_data_ptr(), copy.storage().nbytes());
    }
    note_access(copy, true, name);
    return copy;
  };
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++) {
    (*stack)[i] = map_tensors((*stack)[i], to_device);
  }
  if (name == "aten::nonzero" || name == "aten::equal" ||
      has_any(name, {"_local_scalar_dense", "masked_select", "unique", "bincount"})) {
    wait_on_host(detector.record_event(current_stream));
  }
}

// A library's kernels stay registered for as long as it lives.
torch::Library& library_for(const std::string& space) {
  return *new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
}

torch::CppFunction cpu_kernel() { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); }

const bool registered = [] {
  SetAllocator(DeviceType::CUDA, &device_allocator);
  impl::registerDeviceGuard(DeviceType::CUDA, new Guard);
  return true;
}();

// What device.py calls

extern "C" {

void register_kernels() {
  namespace native = at::native;
  torch::Library& aten = library_for("aten");
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize_);
  aten.impl("set_.source_Storage_storage_offset", set_);
  aten.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  aten.impl("set_.source_Tensor", native::set_tensor_);
  aten.impl("copy_", copy_);
  aten.impl("record_stream", record_stream);
  aten.impl("as_strided", native::as_strided_tensorimpl);
  aten.impl("view", static_cast<Tensor (*)(const Tensor&, IntArrayRef)>(native::view));
  aten.impl("_reshape_alias", native::_reshape_alias);
  aten.impl("unfold", native::unfold);
  aten.impl("view_as_real", native::view_as_real);
  aten.impl("view_as_complex", native::view_as_complex);
  library_for("_").fallback(cpu_kernel());
}

// For an operator whose composite kernel would otherwise take the place of the fallback.
void register_cpu_kernel(const char* space, const char* name) {
  // torch warns that this replaces its own kernels for collectives.
  struct : WarningHandler {
    void process(const Warning&) override {}
  } silence;
  WarningUtils::WarningHandlerGuard guard(&silence);
  library_for(space).impl(name, cpu_kernel());
}

int64_t live_bytes() { return device_heap.live; }
int64_t peak_bytes() { return device_heap.peak; }
void reset_peak() { device_heap.peak = device_heap.live.load(); }
int64_t count_host_waits() { return host_waits; }
int64_t get_stream() { return current_stream; }
void set_stream(int64_t id) { current_stream = id; }

const char* take_races() {
  static std::string text;
  return (text = detector.take_reports()).c_str();
}

// Each line has an operator and its launches since the last call.
const char* take_launches() {
  static std::string text;
  std::lock_guard lock(launches_mutex);
  text.clear();
  for (const auto& [op, count] : std::exchange(launches, {})) {
    text += op + " " + std::to_string(count) + "\n";
  }
  return text.c_str();
}

}  // extern "C"

}  // namespace hostcuda
