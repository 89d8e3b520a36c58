#include "trace/timeline.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <optional>
#include <tuple>
#include <utility>

#include "base/process.h"
#include "trace/trace_buffer.h"

namespace headrace::timeline {
namespace {

thread_local std::string_view own_track;

// It has no destructor, so a thread may note a slice at any point in its life.
struct ThreadName {
  ThreadName() {
    if (gettid() == getpid()) return;
    std::array<char, 16> given{"thread"};  // which stays if the call fails
    std::ignore = pthread_getname_np(pthread_self(), given.data(), given.size());
    std::snprintf(text.data(), text.size(), "%s %d", given.data(), gettid());
  }

  OwnerProcess owner_process;
  std::array<char, 32> text{"main"};
};

std::string_view track_of_this_thread() {
  if (!own_track.empty()) return own_track;
  thread_local std::optional<ThreadName> name;
  if (!name || name->owner_process.inherited()) name.emplace();
  return name->text.data();
}

}  // namespace

void note(const TraceEvent& event) noexcept {
  if (!is_on()) return;
  TraceEvent placed = event;
  // The open trace has already made the backlog and a OwnerProcess, so nothing here throws.
  if (placed.track.empty()) placed.track = track_of_this_thread();
  per_process<TraceBuffer>().add(placed);
}

OnTrack::OnTrack(std::string_view track) noexcept : before_(std::exchange(own_track, track)) {}

OnTrack::~OnTrack() { own_track = before_; }

}  // namespace headrace::timeline
