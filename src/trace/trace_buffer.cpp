#include "trace/trace_buffer.h"

#include <pthread.h>

#include <system_error>
#include <utility>

#include "base/errors.h"

namespace headrace::timeline {
namespace {

constexpr std::size_t max_text_bytes = 1024;

}  // namespace

void EventList::add(const TraceEvent& event) {
  const std::size_t track_at = text_.size();
  const std::size_t name_at = text_.append(event.track.substr(0, max_text_bytes)).size();
  const std::size_t end_at = text_.append(event.name.substr(0, max_text_bytes)).size();
  entries_.push_back(
      {{{}, {}, event.begin, event.end, event.bytes, event.failed}, track_at, name_at, end_at});
}

void EventList::clear() noexcept {
  entries_.clear();
  text_.clear();
  dropped = 0;
}

std::size_t EventList::bytes() const noexcept {
  return (entries_.size() * sizeof(Entry)) + text_.size();
}

void TraceBuffer::open() {
  static const int refused = pthread_atfork(nullptr, nullptr, [] { recording = false; });
  if (refused != 0) throw std::system_error(refused, std::generic_category(), "pthread_atfork");
  const std::scoped_lock lock(mutex_);
  recording = is_open_ = true;
}

void TraceBuffer::close() {
  const std::scoped_lock lock(mutex_);
  recording = is_open_ = false;
  changed_.notify_one();
}

void TraceBuffer::add(const TraceEvent& event) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!is_open_) return;
  const std::size_t before = waiting_.bytes();
  if (before >= max_bytes || attempt([&] { waiting_.add(event); })) ++waiting_.dropped;
  if (before < flush_bytes && waiting_.bytes() >= flush_bytes) changed_.notify_one();
}

bool TraceBuffer::take(EventList& events, std::chrono::milliseconds timeout) {
  events.clear();
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return !is_open_ || waiting_.bytes() >= flush_bytes; });
  std::swap(events, waiting_);
  if (!is_open_) waiting_ = {};
  return is_open_;
}

}  // namespace headrace::timeline
