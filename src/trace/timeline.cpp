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

// Holds the name of a thread's default track. It has no destructor, so a thread may record an event
// at any point in its life.
struct ThreadName {
  ThreadName() {
    if (gettid() == getpid()) return;
    std::array<char, 16> given{"thread"};  // This name stays if the call fails.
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
  // Nothing here throws, because the open trace has already created the buffer and an OwnerProcess.
  if (placed.track.empty()) placed.track = track_of_this_thread();
  per_process<TraceBuffer>().add(placed);
}

OnTrack::OnTrack(std::string_view track) noexcept : before_(std::exchange(own_track, track)) {}

OnTrack::~OnTrack() { own_track = before_; }

}  // namespace headrace::timeline
