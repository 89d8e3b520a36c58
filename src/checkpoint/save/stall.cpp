#include "checkpoint/save/stall.h"

#include "base/errors.h"
#include "headrace/op.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

// A stream stalls from when it reaches this point until the task ends. A thread waits for both.
void time_stall(const Stream& stream, const Task& task, const char* name) {
  const auto watch = [task, name, track = stream.name() + " stalls"] {
    const timeline::OnTrack on_track(track);
    stall_host(task, name);
  };
  submit(Stream(), {.after = {submit(stream, {})}, .run = watch});
}

}  // namespace

void stall_host(const Task& task, const char* name) {
  if (!timeline::is_on() || task.done()) return task.settle();
  const timeline::Span span(name);
  task.settle();
}

void stall_stream(const Stream& stream, const Task& task, const char* name) {
  // A slice that cannot be timed is no reason to fail a save.
  if (timeline::is_on()) attempt([&] { time_stall(stream, task, name); });
  if (attempt([&] { task.wait_on(stream); })) stall_host(task, name);
}

}  // namespace headrace
