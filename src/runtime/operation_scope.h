// What a thread is in the middle of while it runs an operation of a program. The library's calls
// that it makes meanwhile are part of that operation.
#pragma once

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/op.h"

namespace headrace {

// Looks after captured work that may wait for other ranks. It is called before each replay, with
// the stream that will launch it.
struct ReplayCallbacks {
  std::function<void()> verify;             // as in Op
  std::function<void(const Task&)> follow;  // gets the replay's task
};
using ReplayHook = std::function<ReplayCallbacks(const Stream&)>;

class OperationScope {
 public:
  OperationScope(const OperationScope&) = delete;
  OperationScope& operator=(const OperationScope&) = delete;

  virtual ~OperationScope() { current_ = before_; }

  // Null outside any operation.
  static OperationScope* current() noexcept { return current_; }

  // Hears of an op before it is queued, and throws if that races with another operation.
  virtual void touch(const Op& op) = 0;
  // As `note_use` in program.h.
  virtual void use(const void* resource, std::string_view what, std::string_view remedy) = 0;

  // On the host, the streams whose running tasks are the runs that this is part of. Whatever waits
  // for one of those comes later than this operation, though it was queued first.
  std::vector<const StreamState*> runs() const;

  const OperationScope* outer = nullptr;
  const void* program = nullptr;
  const StreamState* run = nullptr;

  const Stream* stream = nullptr;  // the operation's, on a device
  bool is_captured = false;
  std::vector<ReplayHook>* replay_hooks = nullptr;  // if we will launch what is captured

  // Ops that touch memory. The operation ends when they have.
  std::vector<Task> started;

 protected:
  OperationScope() noexcept : before_(std::exchange(current_, this)) {}

 private:
  static inline thread_local OperationScope* current_ = nullptr;
  OperationScope* before_;
};

// For a call that cannot be part of an operation.
void refuse_inside_operation(std::string_view call);

}  // namespace headrace
