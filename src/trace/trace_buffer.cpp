#include "trace/trace_buffer.h"

#include <pthread.h>

#include <system_error>
#include <utility>

#include "base/errors.h"

namespace headrace::timeline {
namespace {

constexpr std::size_t longest_text = 1024;

}  // namespace

void Slices::add(const Slice& slice) {
  const std::size_t track_at = text_.size();
  const std::size_t name_at = text_.append(slice.track.substr(0, longest_text)).size();
  const std::size_t end_at = text_.append(slice.name.substr(0, longest_text)).size();
  entries_.push_back(
      {{{}, {}, slice.begin, slice.end, slice.bytes, slice.failed}, track_at, name_at, end_at});
}

void Slices::clear() noexcept {
  entries_.clear();
  text_.clear();
  dropped = 0;
}

std::size_t Slices::bytes() const noexcept {
  return (entries_.size() * sizeof(Entry)) + text_.size();
}

void Backlog::open() {
  static const int refused = pthread_atfork(nullptr, nullptr, [] { recording = false; });
  if (refused != 0) throw std::system_error(refused, std::generic_category(), "pthread_atfork");
  const std::scoped_lock lock(mutex_);
  recording = is_open_ = true;
}

void Backlog::close() {
  const std::scoped_lock lock(mutex_);
  recording = is_open_ = false;
  changed_.notify_one();
}

void Backlog::add(const Slice& slice) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!is_open_) return;
  const std::size_t before = waiting_.bytes();
  if (before >= most_bytes || attempt([&] { waiting_.add(slice); })) ++waiting_.dropped;
  if (before < waking_bytes && waiting_.bytes() >= waking_bytes) changed_.notify_one();
}

bool Backlog::take(Slices& slices, std::chrono::milliseconds patience) {
  slices.clear();
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [&] { return !is_open_ || waiting_.bytes() >= waking_bytes; });
  std::swap(slices, waiting_);
  if (!is_open_) waiting_ = {};
  return is_open_;
}

}  // namespace headrace::timeline
