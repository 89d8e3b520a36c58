#include "transfer/copy_chain.h"

#include <atomic>
#include <memory>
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

constexpr std::size_t long_op_bytes = 1 << 20;

// A pending long op holds one of these in place of its own `holds`.
struct LongOp {
  struct Count {
    std::atomic<std::size_t> pending = 0;
  };

  explicit LongOp(std::shared_ptr<const void> held) : holds(std::move(held)) { ++count.pending; }
  LongOp(const LongOp&) = delete;
  LongOp& operator=(const LongOp&) = delete;
  ~LongOp() { --count.pending; }

  Count& count = per_process<Count>();
  std::shared_ptr<const void> holds;
};

}  // namespace

bool CopyChain::is_any_long_pending() { return per_process<LongOp::Count>().pending > 0; }

Task CopyChain::submit(Op op) {
  if (op.bytes >= long_op_bytes) op.holds = std::make_shared<LongOp>(std::move(op.holds));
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
