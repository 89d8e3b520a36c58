#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"
#include "headrace/error.h"
#include "headrace/memory.h"
#include "headrace/op.h"
#include "memory/pinned_cache.h"
#include "memory/pool.h"
#include "runtime/operation_scope.h"
#include "runtime/stream_capture.h"

namespace headrace {
namespace {

struct PinnedTensors {
  static std::size_t half_of_memory() {
    return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) / 2 * getpagesize());
  }
  std::shared_ptr<Pool> pool = std::make_shared<Pool>(half_of_memory());
  std::mutex mutex;  // This guards `caches`.
  std::vector<std::weak_ptr<PinnedCache>> caches;
};

Pool& pinned_pool() { return *per_process<PinnedTensors>().pool; }

// Calls `take`, and retries once if the budget is exhausted. A waiter can see the device finish
// before the task has released its memory, so the retry first waits for such tasks.
template <typename Take>
auto within_spare_budget(const Take& take) {
  try {
    return take();
  } catch (const Error& error) {
    if (error.kind() != Kind::memory) throw;
    for (const Task& task : conflicts({}, {{0, UINTPTR_MAX}})) {
      if (task.done()) task.settle();
    }
    return take();
  }
}

bool free_one_cached_buffer() {
  auto& pinned = per_process<PinnedTensors>();
  std::unique_lock lock(pinned.mutex);
  const auto caches = pinned.caches;
  lock.unlock();
  return std::ranges::any_of(caches, [](const std::weak_ptr<PinnedCache>& each) {
    const auto cache = each.lock();
    return cache && cache->free_one();
  });
}

// Calls `take` until it succeeds, or the caches have no more room to give.
template <typename Take>
auto within_budget(const Take& take) {
  for (;;) {
    try {
      return within_spare_budget(take);
    } catch (const Error& error) {
      if (error.kind() != Kind::memory || !free_one_cached_buffer()) throw;
    }
  }
}

// During graph capture, makes the graph keep `tensor` alive, since every replay uses it.
Tensor kept_if_captured(Tensor tensor) {
  const OperationScope* scope = OperationScope::current();
  if (scope != nullptr && scope->is_captured) retain_in_graph(*scope->stream, tensor.owner);
  return tensor;
}

}  // namespace

Tensor empty(DType dtype, Dims shape, Device device) {
  Tensor tensor = Tensor::over(nullptr, dtype, std::move(shape), device);
  if (tensor.bytes() == 0) return tensor;
  const OwnerProcess owner_process;
  device.check(device.backend().allocate(device.index(), tensor.bytes(), &tensor.data));
  tensor.owner = std::shared_ptr<void>(tensor.data, [device, owner_process](void* data) {
    // A failure here means that the device is lost, which the next call on it reports.
    if (device.is_host() || !owner_process.inherited()) {
      std::ignore = device.backend().deallocate(device.index(), data);
    }
  });
  advise_huge_pages(tensor);
  return kept_if_captured(std::move(tensor));
}

Tensor empty_pinned(DType dtype, Dims shape, Device device) {
  Tensor tensor = Tensor::over(nullptr, dtype, std::move(shape));
  if (tensor.bytes() == 0) return tensor;
  const Block block =
      within_budget([&] { return pinned_pool().acquire_now(tensor.bytes(), device); });
  tensor.data = block->data();
  tensor.owner = block;
  return kept_if_captured(std::move(tensor));
}

std::shared_ptr<const void> reserve_pinned(std::size_t bytes) {
  return within_budget([&] { return pinned_pool().reserve_now(bytes); });
}

std::shared_ptr<const void> reserve_spare_pinned(std::size_t bytes) {
  return within_spare_budget([&] { return pinned_pool().reserve_now(bytes); });
}

void register_pinned_cache(std::weak_ptr<PinnedCache> cache) {
  auto& pinned = per_process<PinnedTensors>();
  const std::scoped_lock lock(pinned.mutex);
  std::erase_if(pinned.caches, [](const auto& each) { return each.expired(); });
  pinned.caches.push_back(std::move(cache));
}

void set_pinned_budget(std::size_t bytes) { pinned_pool().set_budget(bytes); }

}  // namespace headrace
