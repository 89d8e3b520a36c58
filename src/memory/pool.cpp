#include "memory/pool.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "base/errors.h"

namespace headrace {

std::size_t Pool::charge(std::size_t bytes) noexcept {
  return round_up(std::max(bytes, page_bytes), std::max(std::bit_floor(bytes) / 4, page_bytes));
}

Block Pool::acquire(std::size_t bytes, Device device) {
  return make_block(charge(bytes), device, claim(charge(bytes), true, true));
}

Block Pool::acquire_now(std::size_t bytes, Device device) {
  return make_block(charge(bytes), device, claim(charge(bytes), false, true));
}

std::shared_ptr<const void> Pool::reserve_now(std::size_t bytes) {
  claim(bytes, false, false);
  return {this, [pool = shared_from_this(), bytes](const void*) { pool->release(bytes, nullptr); }};
}

bool Pool::grow(std::size_t bytes, Device device) {
  bytes = charge(bytes);
  {
    const std::scoped_lock lock(mutex_);
    if (in_use_ + idle_bytes_ + bytes > budget_) return false;
    in_use_ += bytes;
  }
  make_block(bytes, device, nullptr);  // Dropping the result makes the block idle.
  return true;
}

std::size_t Pool::idle_bytes() {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

void Pool::set_budget(std::size_t budget) {
  const std::scoped_lock lock(mutex_);
  budget_ = budget;
  released_.notify_all();
}

std::size_t Pool::budget() {
  const std::scoped_lock lock(mutex_);
  return budget_;
}

std::unique_ptr<Pages> Pool::claim(std::size_t bytes, bool may_wait, bool reuse) {
  std::vector<std::unique_ptr<Pages>> evicted;  // These are unmapped after the lock is released.
  std::unique_lock lock(mutex_);
  const auto has_room = [&] { return bytes <= budget_ && in_use_ <= budget_ - bytes; };
  if (may_wait) released_.wait(lock, [&] { return has_room() || in_use_ == 0; });
  if (!has_room()) {
    fail(Kind::memory, "the budget of ", budget_, " bytes of pinned memory is exhausted: ", in_use_,
         " are in use, and ", bytes, " more were asked for");
  }
  in_use_ += bytes;

  const auto take = [this](auto position) {
    idle_bytes_ -= position->first;
    return std::move(idle_.extract(position).mapped());
  };
  const auto match = reuse ? idle_.find(bytes) : idle_.end();
  auto pages = match == idle_.end() ? nullptr : take(match);
  while (in_use_ + idle_bytes_ > budget_) evicted.push_back(take(idle_.begin()));
  return pages;
}

Block Pool::make_block(std::size_t bytes, Device device, std::unique_ptr<Pages> pages) {
  try {
    if (!pages) pages = std::make_unique<Pages>(bytes, device);
    pages->pin(device);
  } catch (...) {
    pages.reset();
    release(bytes, nullptr);
    throw;
  }
  return {pages.release(), [pool = shared_from_this(), bytes](Pages* returned) {
            pool->release(bytes, std::unique_ptr<Pages>(returned));
          }};
}

void Pool::release(std::size_t bytes, std::unique_ptr<Pages> pages) noexcept {
  if (owner_process_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  in_use_ -= bytes;
  if (pages && !attempt([&] { idle_.emplace(bytes, std::move(pages)); })) idle_bytes_ += bytes;
  released_.notify_all();
}

}  // namespace headrace
