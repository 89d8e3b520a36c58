#include "transfer/copy_chain.h"

#include <mutex>

#include "runtime/task_state.h"

namespace headrace {
namespace {

// Returns the alternate of `stream`. Each stream has its own, so that a stalled chain delays no
// other stream's chains.
Stream alternate_of(StreamState& stream, const char* name) {
  const std::scoped_lock lock(stream.alternate_mutex);
  if (!stream.alternate) stream.alternate = Stream(stream.device, 0, name).state();
  return Stream(stream.alternate);
}

}  // namespace

Task CopyChain::submit(Op op) {
  StreamState& state = *stream_.state();
  // The byte count belongs to the stream, so many short chains in a row switch streams as one long
  // chain does. A device whose copies block needs no switch, since only one copy is ever queued.
  const std::size_t earlier = state.bytes_since_switch.fetch_add(op.bytes);
  const bool switches =
      earlier > 0 && earlier + op.bytes > chunk_bytes && !state.device.copy_blocks();
  if (switches) state.bytes_since_switch = op.bytes;

  const bool on_alternate = on_alternate_ != switches;
  const Stream stream =
      on_alternate ? alternate_of(state, op.name != nullptr ? op.name : "copy") : stream_;
  if (last_.state()) {
    op.after.push_back(last_);
  } else if (on_alternate) {
    op.after.push_back(headrace::submit(stream_, {}));
  }
  last_ = headrace::submit(stream, std::move(op));
  on_alternate_ = on_alternate;
  return last_;
}

void CopyChain::join() {
  if (!std::exchange(on_alternate_, false)) return;
  stream_.state()->bytes_since_switch = 0;
  headrace::submit(stream_, {.after = {last_}});
}

}  // namespace headrace
