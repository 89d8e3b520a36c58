#include "runtime/race_check.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <ranges>
#include <utility>

#include "base/errors.h"

namespace headrace {
namespace {

bool follows(const RaceCheck::TaskRecord& later, const RaceCheck::TaskRecord& earlier) {
  const auto seen = later.clock.find(earlier.stream);
  return seen != later.clock.end() && seen->second >= earlier.number;
}

}  // namespace

bool MemoryAccess::conflicts_with(MemoryAccess& other) {
  return writes.intersects(other.writes) || writes.intersects(other.reads) ||
         reads.intersects(other.writes);
}

std::exception_ptr report_race(const MemoryAccess& earlier, const MemoryAccess& later) {
  const std::string report =
      text("race: ", earlier.description, " and ", later.description,
           " touch the same bytes, one of them writes, and nothing orders them; an operation has "
           "to list all that it reads and writes");
  std::cerr << text("headrace: ", report, "\n");
  return attempt([&] { fail(Kind::invalid, report); });
}

bool RaceCheck::is_on() noexcept {
  static const bool on = [] {
    const char* value = std::getenv("HEADRACE_CHECK");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  }();
  return on;
}

auto RaceCheck::begin(const std::string& stream, std::span<const TaskRecordPtr> earlier)
    -> TaskRecordPtr {
  auto task = std::make_shared<TaskRecord>();
  const std::scoped_lock lock(mutex_);
  const auto follow = [&](const TaskRecord& other) {
    for (const auto& [name, number] : other.clock) {
      if (!pending_.contains(name)) continue;
      std::uint64_t& seen = task->clock[name];
      seen = std::max(seen, number);
    }
  };
  for (const TaskRecordPtr& other : earlier) {
    if (other) follow(*other);
  }
  auto& queue = pending_[stream];
  if (!queue.empty()) follow(*queue.back());
  task->stream = stream;
  task->number = task->clock[stream] = ++begun_;
  return queue.emplace_back(std::move(task));
}

std::exception_ptr RaceCheck::add_access(TaskRecord& task, MemoryAccess access) {
  const std::scoped_lock lock(mutex_);
  return add(task, std::move(access));
}

std::exception_ptr RaceCheck::add_access_to_running(const std::string& stream,
                                                    MemoryAccess access) {
  const std::scoped_lock lock(mutex_);
  const auto queue = pending_.find(stream);
  return queue == pending_.end() ? nullptr : add(*queue->second.front(), std::move(access));
}

std::exception_ptr RaceCheck::add(TaskRecord& task, MemoryAccess access) {
  if (access.reads.empty() && access.writes.empty()) return nullptr;
  for (const auto& [stream, queue] : pending_) {
    for (const TaskRecordPtr& other : std::views::reverse(queue)) {
      if (follows(task, *other)) break;
      if (follows(*other, task)) continue;
      for (MemoryAccess& other_access : other->accesses) {
        if (access.conflicts_with(other_access)) return report_race(other_access, access);
      }
    }
  }
  task.accesses.push_back(std::move(access));
  return nullptr;
}

void RaceCheck::end(const TaskRecord& task) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [stream, number] : task.clock) {
    const auto found = pending_.find(stream);
    if (found == pending_.end()) continue;
    auto& queue = found->second;
    while (!queue.empty() && queue.front()->number <= number) queue.pop_front();
    if (queue.empty()) pending_.erase(found);
  }
}

}  // namespace headrace
