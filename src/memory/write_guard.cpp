#include "memory/write_guard.h"

#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>

#include "base/errors.h"

namespace headrace {

void WriteGuard::before_write() noexcept {
  const std::scoped_lock lock(mutex_);
  if (ended_ || redirected_) return;
  attempt([this] { std::memcpy(copy_.emplace(bytes_).data(), data_, bytes_); });
  redirected_ = true;
  for (int readers = readers_; readers > 0; readers = readers_) readers_.wait(readers);
}

Tensor WriteGuard::read(Tensor tensor) {
  const auto leave = [](WriteGuard* guard) {
    if (--guard->readers_ == 0) guard->readers_.notify_all();
  };
  // The count rises first, so either the writer sees this reader, or this reader sees the copy.
  ++readers_;
  std::shared_ptr<WriteGuard> reading(this, leave);
  if (!redirected_) {
    tensor.owner = std::move(reading);
  } else if (copy_) {
    tensor.data = copy_->data() + (static_cast<const std::byte*>(tensor.data) - data_);
  } else {
    fail(Kind::memory, "a tensor was written before the save had copied it, and the ", bytes_,
         " bytes to keep its old values could not be allocated; set a memory_budget");
  }
  return tensor;
}

void WriteGuard::end() noexcept {
  const std::scoped_lock lock(mutex_);
  ended_ = true;
  copy_.reset();
}

bool WriteGuard::covers(const void* address) const noexcept {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(data_) <
         bytes_;
}

}  // namespace headrace
