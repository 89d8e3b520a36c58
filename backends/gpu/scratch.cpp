#include "gpu/scratch.h"

#include <tuple>
#include <utility>

#include "base/errors.h"
#include "gpu/context.h"
#include "gpu/pieces.h"

namespace headrace::gpu {

Scratch::Lease::Lease(Lease&& other) noexcept
    : scratch_(other.scratch_),
      arena_(std::exchange(other.arena_, nullptr)),
      offset_(other.offset_),
      stream_(other.stream_) {}

Scratch::Lease::~Lease() {
  // A lease is unfinished here only if an exception was thrown. If finishing fails too, the arena
  // is never reused.
  if (arena_ != nullptr) std::ignore = attempt([this] { finish(); });
}

void Scratch::Lease::finish() {
  const std::scoped_lock lock(scratch_.mutex_);
  auto& idle = scratch_.idle_events_;
  if (idle.empty()) idle.push_back(scratch_.context_.create_event());
  scratch_.context_.record(idle.back(), stream_, /*capturing=*/false);
  arena_->events.push_back(idle.back());
  idle.pop_back();
  --std::exchange(arena_, nullptr)->unfinished;
}

void Scratch::grow() {
  const Calls& calls = context_.calls();
  std::list<Arena> fresh(1);
  void* host = nullptr;
  calls.allocate_pinned(&host, arena_bytes, host_portable | host_device_map);
  try {
    fresh.front().device = context_.allocate(arena_bytes);
  } catch (...) {
    std::ignore = calls.free_pinned.unchecked(host);
    throw;
  }
  fresh.front().host = static_cast<std::byte*>(host);
  const std::scoped_lock lock(mutex_);
  arenas_.splice(arenas_.end(), fresh);
}

std::optional<Scratch::Lease> Scratch::try_take(std::size_t bytes, Handle stream) {
  bytes = (bytes + line_bytes - 1) / line_bytes * line_bytes;
  const std::scoped_lock lock(mutex_);
  for (Arena& arena : arenas_) {
    reclaim(arena);
    if (bytes > arena_bytes - arena.used) continue;
    ++arena.unfinished;
    return Lease(*this, arena, std::exchange(arena.used, arena.used + bytes), stream);
  }
  return std::nullopt;
}

Scratch::Lease Scratch::take(std::size_t bytes, Handle stream) {
  for (;; grow()) {
    if (auto lease = try_take(bytes, stream)) return std::move(*lease);
  }
}

void Scratch::reclaim(Arena& arena) {
  auto& events = arena.events;
  while (!events.empty() && context_.has_ended(events.front())) {
    idle_events_.push_back(events.front());
    events.pop_front();
  }
  if (events.empty() && arena.unfinished == 0) arena.used = 0;
}

}  // namespace headrace::gpu
