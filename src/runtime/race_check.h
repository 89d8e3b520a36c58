// With HEADRACE_CHECK=1, finds unordered tasks that access the same bytes. Each task has a vector
// clock that is built from the waits that were actually placed, whatever their reason.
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

// Describes the memory that one operation reads and writes.
struct MemoryAccess {
  std::string description;  // This gives the operation's name and stream.
  RangeSet reads;
  RangeSet writes;

  bool conflicts_with(MemoryAccess& other);
};

// Returns a race as an error. It also prints it, since the program may never wait for the task.
std::exception_ptr report_race(const MemoryAccess& earlier, const MemoryAccess& later);

class RaceCheck {
 public:
  static bool is_on() noexcept;

  // Holds the state of one task. Only RaceCheck uses its fields.
  struct TaskRecord {
    std::string stream;
    std::uint64_t number = 0;
    // This maps each stream to the last of its tasks that this task is ordered after.
    std::map<std::string, std::uint64_t> clock;
    std::vector<MemoryAccess> accesses;
  };
  using TaskRecordPtr = std::shared_ptr<TaskRecord>;

  // Registers the next task of `stream`, which is also ordered after `earlier`.
  TaskRecordPtr begin(const std::string& stream, std::span<const TaskRecordPtr> earlier);
  // Records an access of `task`. Returns an error if it races with a task that has not ended.
  std::exception_ptr add_access(TaskRecord& task, MemoryAccess access);
  // Does the same as `add_access` for the task that `stream` is running.
  std::exception_ptr add_access_to_running(const std::string& stream, MemoryAccess access);
  // Marks `task` as ended, with every task that it is ordered after.
  void end(const TaskRecord& task);

 private:
  std::exception_ptr add(TaskRecord& task, MemoryAccess access);

  std::mutex mutex_;
  std::uint64_t begun_ = 0;
  std::map<std::string, std::deque<TaskRecordPtr>> pending_;  // The key is a stream's name.
};

}  // namespace headrace
