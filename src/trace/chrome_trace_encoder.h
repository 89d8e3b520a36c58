#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "trace/trace_buffer.h"
#include "trace/track_row.h"

namespace headrace::timeline {

// Turns one rank's slices into events of the Chrome trace format. Times are microseconds of Unix
// time, and no two ranks share an id, so ranks are merged by joining their lists.
class ChromeTraceEncoder {
 public:
  // Nothing is shown to begin before this call.
  explicit ChromeTraceEncoder(int rank);

  // The event that names the rank.
  [[nodiscard]] std::string first() const;
  // One event to a line, each after a comma.
  [[nodiscard]] std::string lines_for(const EventList& events);

 private:
  struct NumberedRow {
    std::int64_t id;
    TrackRow row{};
  };

  void add(const TraceEvent& event, std::string& lines);
  std::int64_t place(std::string_view track, std::int64_t begin, std::int64_t end,
                     std::string& lines);
  [[nodiscard]] std::int64_t microseconds_at(Clock::time_point time) const;

  int rank_;
  std::int64_t process_id_;
  std::int64_t last_row_id_;
  Clock::time_point opened_ = Clock::now();
  std::chrono::nanoseconds to_unix_time_;
  std::map<std::string, std::vector<NumberedRow>, std::less<>> tracks_;
};

}  // namespace headrace::timeline
