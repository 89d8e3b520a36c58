// Tracks which operation of a program a thread is running. The library calls that the thread makes
// during that time become part of the operation.
#pragma once

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/op.h"

namespace headrace {

// Monitors captured work that may wait for other ranks. A ReplayHook is called before each replay,
// with the stream that will launch it, and returns these callbacks.
struct ReplayCallbacks {
  std::function<void()> verify;             // This works as Op::verify does.
  std::function<void(const Task&)> follow;  // This receives the replay's task.
};
using ReplayHook = std::function<ReplayCallbacks(const Stream&)>;

class OperationScope {
 public:
  OperationScope(const OperationScope&) = delete;
  OperationScope& operator=(const OperationScope&) = delete;

  virtual ~OperationScope() { current_ = before_; }

  // Returns the calling thread's innermost scope, or null outside any operation.
  static OperationScope* current() noexcept { return current_; }

  // Records an op's memory accesses before it is queued, and throws if they race with another
  // operation.
  virtual void touch(const Op& op) = 0;
  // Implements `note_use` of program.h.
  virtual void use(const void* resource, std::string_view what, std::string_view remedy) = 0;

  // Returns the host streams on which the enclosing program runs are executing. A task that waits
  // for one of those runs is ordered after this operation, even if it was queued first.
  std::vector<const StreamState*> runs() const;

  const OperationScope* outer = nullptr;
  const void* program = nullptr;
  const StreamState* run = nullptr;

  const Stream* stream = nullptr;  // On a device, this is the operation's stream.
  bool is_captured = false;
  // This is set if the library will launch the captured graph.
  std::vector<ReplayHook>* replay_hooks = nullptr;

  // These are the submitted ops that access memory. The operation ends when they have ended.
  std::vector<Task> started;

 protected:
  OperationScope() noexcept : before_(std::exchange(current_, this)) {}

 private:
  static inline thread_local OperationScope* current_ = nullptr;
  OperationScope* before_;
};

// Throws an error that names `call` if this thread is inside an operation.
void refuse_inside_operation(std::string_view call);

}  // namespace headrace
