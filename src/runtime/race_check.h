// With HEADRACE_CHECK=1, finds tasks that touch the same bytes with no order between them. It keeps
// a vector clock for each, built from the waits that were really placed, and knows nothing of why.
#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/range_set.h"

namespace headrace {

// What one operation touches.
struct MemoryAccess {
  std::string description;  // its name and stream
  RangeSet reads;
  RangeSet writes;

  bool conflicts_with(MemoryAccess& other);
};

// Prints the report, since nobody may look at the task, and gives it as an error.
std::exception_ptr report_race(const MemoryAccess& earlier, const MemoryAccess& later);

class RaceCheck {
 public:
  static bool is_on() noexcept;

  // A task. Its fields are the check's.
  struct TaskRecord {
    std::string stream;
    std::uint64_t number = 0;
    std::map<std::string, std::uint64_t> clock;  // the last task of each stream that it follows
    std::vector<MemoryAccess> accesses;
  };
  using TaskRecordPtr = std::shared_ptr<TaskRecord>;

  // The next task of a stream, which also follows `earlier`.
  TaskRecordPtr begin(const std::string& stream, std::span<const TaskRecordPtr> earlier);
  // Gives the report if this races with a task that has not ended.
  std::exception_ptr add_access(TaskRecord& task, MemoryAccess access);
  // The same for the task that `stream` is running.
  std::exception_ptr add_access_to_running(const std::string& stream, MemoryAccess access);
  // All that it followed has ended too.
  void end(const TaskRecord& task);

 private:
  std::exception_ptr add(TaskRecord& task, MemoryAccess access);

  std::mutex mutex_;
  std::uint64_t begun_ = 0;
  std::map<std::string, std::deque<TaskRecordPtr>> pending_;  // by stream
};

}  // namespace headrace
