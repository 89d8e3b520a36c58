#include "offload/host_buffer.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "headrace/error.h"
#include "memory/pool.h"

namespace headrace {
namespace {

constexpr std::uint64_t most_idle_passes = 32;

}  // namespace

HostBuffer::HostBuffer(std::size_t bytes, Device device, decltype(&reserve_pinned) reserve)
    : reservation_(reserve(round_up(bytes, page_bytes))),
      pages_(std::max(bytes, page_bytes), device) {
  pages_.pin(device);
}

std::shared_ptr<HostBufferCache> HostBufferCache::create(Device device) {
  std::shared_ptr<HostBufferCache> cache(new HostBufferCache(device));
  register_pinned_cache(cache);
  return cache;
}

std::shared_ptr<HostBuffer> HostBufferCache::take(std::size_t bytes) {
  std::unique_ptr<HostBuffer> buffer = reuse(bytes);
  if (!buffer) buffer = allocate(bytes);
  if (!buffer) {
    // Buffers that the last pass used stay, or a full budget would pin and unpin in every step.
    free_idle(2);
    buffer = allocate(bytes);
  }
  if (!buffer) return nullptr;
  return {buffer.release(), [cache = shared_from_this()](HostBuffer* returned) {
            std::unique_ptr<HostBuffer> owned(returned);
            if (cache->owner_process_.inherited()) return;
            const std::scoped_lock lock(cache->mutex_);
            attempt([&] {
              cache->idle_.emplace(returned->bytes(), Idle{std::move(owned), cache->passes_});
            });
          }};
}

void HostBufferCache::begin_pass() {
  free_idle(most_idle_passes);
  const std::scoped_lock lock(mutex_);
  ++passes_;
}

bool HostBufferCache::free_one() {
  std::unique_ptr<HostBuffer> freed;  // This is unpinned after the lock is released.
  const std::scoped_lock lock(mutex_);
  if (!idle_.empty()) freed = std::move(idle_.extract(idle_.begin()).mapped().buffer);
  return freed != nullptr;
}

std::unique_ptr<HostBuffer> HostBufferCache::reuse(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto fit = idle_.lower_bound(bytes);
  if (fit == idle_.end() || fit->first > 2 * Pool::charge(bytes)) return nullptr;
  // Of equal buffers the one that came back last is taken, so that spare ones stay idle.
  return std::move(idle_.extract(std::prev(idle_.upper_bound(fit->first))).mapped().buffer);
}

std::unique_ptr<HostBuffer> HostBufferCache::allocate(std::size_t bytes) const {
  try {
    // Sizes are rounded as a pool rounds them, so that batches of similar lengths share buffers.
    return std::make_unique<HostBuffer>(Pool::charge(bytes), device_, reserve_spare_pinned);
  } catch (const Error& error) {
    if (error.kind() != Kind::memory) throw;
    return nullptr;
  }
}

void HostBufferCache::free_idle(std::uint64_t passes) {
  std::vector<std::unique_ptr<HostBuffer>> freed;  // These are unpinned after the lock is released.
  const std::scoped_lock lock(mutex_);
  for (auto each = idle_.begin(); each != idle_.end();) {
    const auto at = each++;
    if (passes_ - at->second.since >= passes) {
      freed.push_back(std::move(idle_.extract(at).mapped().buffer));
    }
  }
}

}  // namespace headrace
