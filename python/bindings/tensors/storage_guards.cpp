// Makes PyTorch call a WriteGuard before the first write to a storage.
#include <mutex>
#include <thread>
#include <unordered_map>

#include "memory/write_guard.h"
#include "torch_storage.h"

namespace headrace::python {
namespace {

struct ActiveGuard {
  std::shared_ptr<WriteGuard> guard;
  // The thread that set the guard, until another thread has called it.
  std::thread::id sole_thread = std::this_thread::get_id();
};

// A forked child starts with none, so its writes go ahead at once.
struct ActiveGuards {
  std::mutex mutex;
  std::unordered_map<void*, ActiveGuard> by_storage;
};

// PyTorch calls this on any thread, on several at once, and with or without the GIL.
void announce_write(void* storage) {
  auto& [mutex, by_storage] = per_process<ActiveGuards>();
  std::unique_lock lock(mutex);
  const auto found = by_storage.find(storage);
  if (found == by_storage.end()) return;
  if (found->second.sole_thread != std::this_thread::get_id()) found->second.sole_thread = {};
  const std::shared_ptr<WriteGuard> guard = found->second.guard;
  lock.unlock();
  guard->before_write();
}

}  // namespace

class StorageGuard final : public WriteGuard {
 public:
  explicit StorageGuard(const TorchStorage& guarded)
      : WriteGuard(guarded.data(), guarded.bytes()), storage(guarded) {}

  // A resize may take the materializer away too, but leaves the old memory to us alone.
  [[nodiscard]] bool is_intact() const noexcept override {
    return storage.materializer() == &announce_write || has_seen_write() ||
           storage.data() != data();
  }

  const TorchStorage storage;
};

bool StorageGuards::add(const TorchStorage& storage) {
  auto& [mutex, by_storage] = per_process<ActiveGuards>();
  const std::scoped_lock lock(mutex);
  // Only memory from the ordinary allocator has its address as its context. Other processes write
  // to shared memory, and devices to pinned memory, without telling PyTorch.
  if (storage.context() != storage.data().load() || storage.materializer() != nullptr) return false;
  // Another save's guard has seen its write by now. But if a different thread is still returning
  // from that guard, it would remove the new one.
  const auto earlier = by_storage.find(storage.address());
  if (earlier != by_storage.end() && earlier->second.sole_thread != std::this_thread::get_id()) {
    return false;
  }
  const auto guard = std::make_shared<StorageGuard>(storage);
  if (!by_data_.emplace(storage.data(), guard).second) return false;
  by_storage[storage.address()] = {guard};
  storage.materializer() = &announce_write;
  storage.checks_writes() = true;
  return true;
}

WriteGuard* StorageGuards::find(const void* address) const {
  const auto below = by_data_.lower_bound(address);
  return below != by_data_.end() && below->second->covers(address) ? below->second.get() : nullptr;
}

StorageGuards::~StorageGuards() {
  if (owner_process_.inherited()) return;
  auto& [mutex, by_storage] = per_process<ActiveGuards>();
  for (const auto& [data, guard] : by_data_) {
    guard->end();
    const std::scoped_lock lock(mutex);
    const auto found = by_storage.find(guard->storage.address());
    if (found == by_storage.end() || found->second.guard != guard) continue;
    by_storage.erase(found);
    replace_field(guard->storage.materializer(), &announce_write, nullptr);
  }
}

}  // namespace headrace::python
