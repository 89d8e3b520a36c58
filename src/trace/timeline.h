// The calls with which the library records what ran when, while a Trace is open. When no trace is
// open, each call costs one relaxed load.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <string>
#include <string_view>

namespace headrace::timeline {

using Clock = std::chrono::steady_clock;

inline std::atomic<bool> recording = false;
inline bool is_on() noexcept { return recording.load(std::memory_order_relaxed); }

// Describes one interval of work, which Perfetto calls a slice.
struct TraceEvent {
  std::string_view track;  // This is a stream's name, or empty for the calling thread's track.
  std::string_view name;
  Clock::time_point begin;
  Clock::time_point end;
  std::size_t bytes = 0;
  bool failed = false;
};

// Records `event` and copies its strings. It does nothing if no trace is open.
void note(const TraceEvent& event) noexcept;

// Sends the calling thread's events to `track` for the lifetime of this object. The string must
// outlive it. By default, a thread's track is named after the thread.
class OnTrack {
 public:
  explicit OnTrack(std::string_view track) noexcept;
  OnTrack(const OnTrack&) = delete;
  OnTrack& operator=(const OnTrack&) = delete;
  ~OnTrack();

 private:
  std::string_view before_;
};

// Records its own lifetime as an event on the calling thread's track. The name must outlive it.
class Span {
 public:
  explicit Span(std::string_view name, std::size_t bytes = 0) noexcept
      : name_(name), bytes_(bytes), begin_(is_on() ? Clock::now() : Clock::time_point()) {}
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (begin_ != Clock::time_point()) note({{}, name_, begin_, Clock::now(), bytes_});
  }

 private:
  std::string_view name_;
  std::size_t bytes_;
  Clock::time_point begin_;
};

}  // namespace headrace::timeline
