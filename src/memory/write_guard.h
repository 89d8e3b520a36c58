// Copy-on-write for host tensors that a save has not copied yet.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <optional>

#include "headrace/tensor.h"
#include "memory/pages.h"

namespace headrace {

// Keeps the current contents of some host memory readable while its owner goes on using it.
//
// The owner calls `before_write`, which copies the bytes and redirects readers to the copy. The
// owner's memory never moves, so its other threads are not disturbed. A subclass connects that call
// to a framework. Every method is thread-safe.
class WriteGuard {
 public:
  WriteGuard(const void* data, std::size_t bytes)
      : data_(static_cast<const std::byte*>(data)), bytes_(bytes) {}
  WriteGuard(const WriteGuard&) = delete;
  WriteGuard& operator=(const WriteGuard&) = delete;
  virtual ~WriteGuard() = default;

  // Blocks until the memory may be written. If there is no room for the copy, the write is still
  // allowed, and `read` throws from then on.
  void before_write() noexcept;

  // Returns a view of `tensor` with the contents that it had when the guard was created. The tensor
  // must lie in the guarded memory. A writer waits while the view lives, so never wait for anything
  // while holding it.
  [[nodiscard]] Tensor read(Tensor tensor);

  // Returns true if `before_write` has preceded every write so far.
  [[nodiscard]] virtual bool is_intact() const noexcept { return true; }

  // Frees the copy. Call it after the last read, and before the guarded memory is freed.
  void end() noexcept;

  [[nodiscard]] bool covers(const void* address) const noexcept;

 protected:
  [[nodiscard]] const void* data() const noexcept { return data_; }
  [[nodiscard]] bool has_seen_write() const noexcept { return redirected_; }

 private:
  const std::byte* data_;
  std::size_t bytes_;

  std::mutex mutex_;  // This serializes writers and `end`.
  bool ended_ = false;
  std::optional<Pages> copy_;
  std::atomic<bool> redirected_ = false;  // When this is set, new readers use the copy.
  std::atomic<int> readers_ = 0;          // This counts the readers of the owner's memory.
};

}  // namespace headrace
