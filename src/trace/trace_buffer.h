// Buffers trace events in memory until the trace's writer thread takes them.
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

// Stores copies of events. Their strings share one buffer, so a reused list allocates nothing.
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

  std::size_t dropped = 0;  // This counts the events for which there was no room.

 private:
  struct Entry {
    TraceEvent without_text;
    std::size_t track_at, name_at, end_at;
  };

  std::vector<Entry> entries_;
  std::string text_;
};

// Holds the events that have not been written yet. Adding an event never waits for the file: a full
// buffer drops the event. Opening and closing the buffer turn `recording` on and off. It is
// thread-safe.
class TraceBuffer {
 public:
  static constexpr std::size_t max_bytes = 16 << 20;

  void open();
  void close();
  void add(const TraceEvent& event) noexcept;

  // Waits for up to `timeout`, and replaces `events` with the buffered events. Returns false once
  // the buffer is closed.
  bool take(EventList& events, std::chrono::milliseconds timeout);

 private:
  static constexpr std::size_t flush_bytes = max_bytes / 32;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_open_ = false;
  EventList waiting_;
};

}  // namespace headrace::timeline
