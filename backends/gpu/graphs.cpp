#include "gpu/graphs.h"

#include <tuple>
#include <utility>

namespace headrace::gpu {
namespace {

// Owns a handle, and destroys it without checking the result if an exception is thrown.
using Owned = std::unique_ptr<void, Result (*)(Handle)>;

// Leaves the stream usable after ending its capture has failed, whatever state the driver left it
// in.
void abandon_capture(const Calls& calls, Handle stream) noexcept {
  int status = capture_status_none;
  Handle graph = nullptr;
  if (calls.capture_status.unchecked(stream, &status) == result::success &&
      status != capture_status_none &&
      calls.end_capture.unchecked(stream, &graph) == result::success && graph != nullptr) {
    std::ignore = calls.destroy_graph.unchecked(graph);
  }
}

}  // namespace

bool is_capturing(const Context& context, Handle stream) {
  int status = capture_status_none;
  if (!context.calls().capture_status.unless(result::capture_implicit, stream, &status)) {
    throw Failure(HR_FAILED,
                  "the default stream cannot be used while a blocking stream is capturing a "
                  "graph; use the capturing stream, or make this call before or after the capture");
  }
  return status != capture_status_none;
}

void refuse_capture(const Context& context, Handle stream) {
  if (is_capturing(context, stream)) {
    throw Failure(HR_FAILED,
                  "the stream is capturing a graph, and this call cannot be captured; make it "
                  "before or after the capture");
  }
}

void begin_capture(const Context& context, Handle stream) {
  if (stream == nullptr) {
    throw Failure(HR_FAILED, "the default stream cannot capture a graph; use another stream");
  }
  refuse_capture(context, stream);
  // The relaxed mode forbids no call on any thread, and lets any thread end the capture.
  context.calls().begin_capture(stream, capture_mode_relaxed);
}

void keep_with_capture(const Context& context, Handle stream, std::shared_ptr<void> kept) {
  using Box = std::shared_ptr<void>;
  const Calls& calls = context.calls();
  int status = capture_status_none;
  Handle graph = nullptr;
  calls.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr);
  if (status != capture_status_active) {
    throw Failure(HR_FAILED, status == capture_status_none
                                 ? "the stream is not capturing a graph"
                                 : "an earlier error has invalidated the stream's capture");
  }

  auto box = std::make_unique<Box>(std::move(kept));
  Handle object = nullptr;
  calls.create_user_object(
      &object, box.get(), [](void* boxed) { delete static_cast<Box*>(boxed); }, 1,
      user_object_no_destructor_sync);
  std::ignore = box.release();
  try {
    calls.retain_user_object(graph, object, 1, user_object_move);
  } catch (...) {
    std::ignore = calls.release_user_object.unchecked(object, 1);
    throw;
  }
}

Handle end_capture(const Context& context, Handle stream) {
  const Calls& calls = context.calls();
  Handle made = nullptr;
  try {
    calls.end_capture(stream, &made);
  } catch (...) {
    abandon_capture(calls, stream);
    throw;
  }
  Owned captured(made, calls.destroy_graph.unchecked);
  // The executable takes references of its own to all that the capture keeps.
  calls.instantiate(&made, captured.get(), context.platform().instantiate_flags);
  Owned executable(made, calls.destroy_executable.unchecked);
  // The graph is uploaded now, so that its first launch does not pay for that.
  calls.upload_executable(executable.get(), stream);
  calls.destroy_graph(captured.get());
  std::ignore = captured.release();
  return executable.release();
}

}  // namespace headrace::gpu
