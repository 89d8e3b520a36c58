// Encodes trace events as JSON in the Chrome trace format.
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

// Encodes one rank's events. Times are microseconds of Unix time, and no two ranks share an id, so
// the traces of several ranks are merged by concatenating their lists.
class ChromeTraceEncoder {
 public:
  // An event that began before the encoder was constructed is clipped to that time.
  explicit ChromeTraceEncoder(int rank);

  // Returns the metadata event that names the rank.
  [[nodiscard]] std::string first() const;
  // Returns the events as JSON, one to a line, each preceded by a comma.
  [[nodiscard]] std::string lines_for(const EventList& events);

 private:
  struct NumberedRow {
    std::int64_t id;
    TrackRow row{};
  };

  void add(const TraceEvent& event, std::string& lines);
  // Returns the id of the first row of `track` on which the interval fits. If there is none, it
  // adds a row and appends that row's metadata to `lines`.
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
