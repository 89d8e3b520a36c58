#include "transfer/copy_chain.h"

#include <mutex>

#include "runtime/task_state.h"

namespace headrace {
namespace {

// Each stream has its own, so that a chain that is held up holds up no other stream's.
Stream partner_of(StreamState& stream, const char* name) {
  const std::scoped_lock lock(stream.partner_mutex);
  if (!stream.partner) stream.partner = Stream(stream.device, 0, name).state();
  return Stream(stream.partner);
}

}  // namespace

Task CopyChain::submit(Op op) {
  StreamState& state = *stream_.state();
  // The count is the stream's, so many short chains in a row change streams as one long one does.
  // Where a copy blocks, only one is ever queued.
  const std::size_t earlier = state.unbroken_copy_bytes.fetch_add(op.bytes);
  const bool changes =
      earlier > 0 && earlier + op.bytes > chunk_bytes && !state.device.copy_blocks();
  if (changes) state.unbroken_copy_bytes = op.bytes;

  const bool on_partner = on_partner_ != changes;
  const Stream stream =
      on_partner ? partner_of(state, op.name != nullptr ? op.name : "copy") : stream_;
  if (last_.state()) {
    op.after.push_back(last_);
  } else if (on_partner) {
    op.after.push_back(headrace::submit(stream_, {}));
  }
  last_ = headrace::submit(stream, std::move(op));
  on_partner_ = on_partner;
  return last_;
}

void CopyChain::join() {
  if (!std::exchange(on_partner_, false)) return;
  stream_.state()->unbroken_copy_bytes = 0;
  headrace::submit(stream_, {.after = {last_}});
}

}  // namespace headrace
