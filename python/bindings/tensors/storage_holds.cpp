// Defers the freeing of a PyTorch storage's memory while a task uses it.
//
// On the host the storage gets our deleter, which stays with the memory wherever PyTorch takes it.
// On a device `record_stream` ignores memory with a foreign deleter, so there we take the context
// instead, which leaves the storage with nothing to free, and give it back afterwards.
#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "base/errors.h"
#include "torch_storage.h"

namespace headrace::python {
namespace {

struct Allocation {
  void* storage;
  StorageCallback deleter;  // PyTorch's own
  int holds = 0;
  bool is_freed = false;  // as far as PyTorch knows
};

// A forked child starts with none, and so never frees what its parent was holding.
struct Allocations {
  std::mutex mutex;
  std::unordered_map<void*, Allocation> by_context;
};

void delete_unless_held(void* context) {
  auto& [mutex, by_context] = per_process<Allocations>();
  std::unique_lock lock(mutex);
  const auto found = by_context.find(context);
  if (found == by_context.end()) return;
  found->second.is_freed = true;
  if (found->second.holds > 0) return;
  const StorageCallback deleter = by_context.extract(found).mapped().deleter;
  lock.unlock();
  deleter(context);
}

}  // namespace

void TorchStorage::check_has(const Tensor& tensor) const {
  if (tensor.range().end <= end()) return;
  fail(Kind::invalid, "the storage of a tensor of ", describe(tensor.dtype, tensor.shape),
       " has been freed or shrunk to ", bytes(), " bytes; resize it to fit first");
}

StorageHolds& StorageHolds::of(Views& views) {
  using Shared = std::shared_ptr<StorageHolds>;
  if (views.storages.empty()) {
    auto* holds = new Shared(std::make_shared<StorageHolds>());
    views.owners.append(nb::capsule(holds, [](void* pointer) noexcept {
      const std::unique_ptr<Shared> dropped(static_cast<Shared*>(pointer));
      (*dropped)->release(false);
    }));
    views.storages.push_back(*holds);
  }
  return *views.storages.back();
}

void StorageHolds::add(nb::handle object, const StorageOffsets& offsets, const Tensor& tensor) {
  const TorchStorage storage(object, offsets);
  storage.check_has(tensor);
  // Views of one tensor often come in a row, and one hold serves them all.
  if (!storages_.empty() && storages_.back().is(object)) return;
  storages_.push_back(nb::borrow(object));
  void* const data = storage.data();
  const bool on_host = tensor.device.is_host();
  void* const present = storage.context();
  // A device's allocator uses the address as the context, and other device memory is never resized.
  void* const context = on_host ? present : data;
  if (context == nullptr || (present != nullptr && present != context)) return;
  // PyTorch recognizes shared memory by its deleter, and never replaces it.
  if (context != data && nb::cast<bool>(object.attr("is_shared")())) return;

  auto& [mutex, by_context] = per_process<Allocations>();
  const std::scoped_lock lock(mutex);
  auto found = by_context.find(context);
  if (found == by_context.end()) {
    if (present == nullptr) return;  // the storage does not own its memory
    found = by_context.emplace(context, Allocation{storage.address(), storage.deleter()}).first;
    if (on_host) {
      storage.deleter() = &delete_unless_held;
    } else {
      storage.context() = nullptr;
    }
  } else if (on_host ? storage.deleter() != &delete_unless_held
                     : found->second.storage != storage.address()) {
    return;  // another storage has the same memory, and is held
  }
  held_.push_back({storage, data, context, on_host});
  ++found->second.holds;
}

void StorageHolds::let_go(const Held& held) noexcept {
  const auto& [storage, data, context, on_host] = held;
  auto& [mutex, by_context] = per_process<Allocations>();
  std::unique_lock lock(mutex);
  const auto found = by_context.find(context);
  if (--found->second.holds > 0) return;
  const Allocation allocation = found->second;

  if (on_host ? allocation.is_freed : storage.data() != data) {
    by_context.erase(found);
    lock.unlock();
    allocation.deleter(context);
  } else if (!on_host) {
    // If the storage has a new context for this memory, another process uses it, and it must stay.
    replace_field(storage.context(), nullptr, context);
    by_context.erase(found);
  } else if (storage.context() == context &&
             replace_field(storage.deleter(), &delete_unless_held, allocation.deleter)) {
    by_context.erase(found);
  }
}

void StorageHolds::release(bool devices_only) noexcept {
  // The storages must outlive their holds.
  const auto storages = devices_only ? std::vector<nb::object>() : std::exchange(storages_, {});
  if (owner_process_.inherited()) return held_.clear();
  const auto stays = [&](const Held& held) { return devices_only && held.on_host; };
  // A deleter may run Python code, so the list is in order before any is called.
  std::vector<Held> released = std::exchange(held_, {});
  if (devices_only) std::ranges::copy_if(released, std::back_inserter(held_), stays);
  std::erase_if(released, stays);
  moved_ = moved_ || std::ranges::any_of(released, &Held::has_moved);
  std::ranges::for_each(released, let_go);
}

bool StorageHolds::has_moved() const noexcept {
  return moved_ || std::ranges::any_of(held_, &Held::has_moved);
}

bool StorageHolds::Held::has_moved() const noexcept {
  const void* now = storage.data();
  return now != data && now != nullptr;
}

void bind_torch_storage(nb::module_& module) {
  using Offset = std::size_t;
  nb::class_<StorageOffsets>(module, "StorageOffsets")
      .def(nb::init<Offset, Offset, Offset, Offset, Offset, Offset>())
      .def("guard", [](const StorageOffsets& self, Views& views, nb::handle storage) {
        if (!views.guards) views.guards = std::make_shared<StorageGuards>();
        views.owners.append(storage);
        return self.materializer != 0 && views.guards->add(TorchStorage(storage, self));
      });
}

}  // namespace headrace::python
