#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "trace/timeline.h"

namespace headrace::timeline {

// Copies of slices. Their text shares one buffer, so a list that is reused allocates nothing.
class EventList {
 public:
  void add(const TraceEvent& event);
  void clear() noexcept;
  [[nodiscard]] std::size_t bytes() const noexcept;

  template <typename Visit>
  void for_each(const Visit& visit) const {
    const std::string_view text = text_;
    for (const auto& [without_text, track_at, name_at, end_at] : entries_) {
      TraceEvent event = without_text;
      event.track = text.substr(track_at, name_at - track_at);
      event.name = text.substr(name_at, end_at - name_at);
      visit(event);
    }
  }

  std::size_t dropped = 0;  // that belong here, but found no room

 private:
  struct Entry {
    TraceEvent without_text;
    std::size_t track_at, name_at, end_at;
  };

  std::vector<Entry> entries_;
  std::string text_;
};

// The slices that wait for a trace's writer. Nobody who adds one waits for the file: when it is
// full, it drops them. It turns `recording` on and off. Thread-safe.
class TraceBuffer {
 public:
  static constexpr std::size_t max_bytes = 16 << 20;

  void open();
  void close();
  void add(const TraceEvent& event) noexcept;

  // Blocks for up to `patience`, and replaces `slices` with what has come. False once it is closed.
  bool take(EventList& events, std::chrono::milliseconds timeout);

 private:
  static constexpr std::size_t flush_bytes = max_bytes / 32;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_open_ = false;
  EventList waiting_;
};

}  // namespace headrace::timeline
