#include "sim/core/engine.h"

#include <atomic>
#include <cstring>

#include "sim/control.h"
#include "sim/core/memory.h"
#include "sim/core/queues.h"
#include "sim/core/rules.h"

namespace headrace::sim {
namespace {

std::atomic<std::uint64_t> backlog = 0;

}  // namespace

void copy_rows(int device, void* stream, const Rows& rows) {
  if (rows.width == 0 || rows.height == 0) return;
  Claims claims(device, Claims::By::engine);
  std::byte* dst = claims.add(rows.dst, ((rows.height - 1) * rows.dst_pitch) + rows.width);
  const std::byte* src = claims.add(rows.src, ((rows.height - 1) * rows.src_pitch) + rows.width);
  const bool blocks = claims.pageable();
  const bool captured = the<Queues>().capture_state(device, stream).status != CaptureState::none;
  // A capture would keep the address and not the bytes, so there it is refused.
  if (blocks && !captured) violation("an asynchronous copy has a pageable end");

  const std::size_t queued = captured ? 0 : rows.width * rows.height;
  backlog += queued;
  auto run = [rows, dst, src, queued] {
    for (std::size_t row = 0; row < rows.height; ++row) {
      std::memcpy(dst + (row * rows.dst_pitch), src + (row * rows.src_pitch), rows.width);
    }
    backlog -= queued;
  };
  // Only device memory has its bytes at another address.
  const bool is_download = reinterpret_cast<std::uintptr_t>(dst) == rows.dst;
  const bool is_upload = reinterpret_cast<std::uintptr_t>(src) == rows.src;
  Work::Kind kind = is_upload ? Work::Kind::upload : Work::Kind::copy;
  if (is_download) kind = Work::Kind::download;
  if (blocks && captured) kind = Work::Kind::uncapturable;
  the<Queues>().post(device, stream, {kind, claims.take(), run, rows.width * rows.height});
  if (blocks) the<Queues>().synchronize_stream(device, stream);
}

extern "C" uint64_t hr_sim_engine_backlog() { return backlog; }

}  // namespace headrace::sim
