#include "comm/shm/shm_p2p.h"

#include <algorithm>

#include "base/errors.h"
#include "comm/shm/buffer_list.h"

namespace headrace::shm {
namespace {

struct Label {
  std::int64_t tag = 0;
  std::uint64_t bytes = 0;
};

// A side of one piece.
struct Lone {
  Lone(void* data, std::size_t bytes) : piece{static_cast<std::byte*>(data), bytes} {}
  [[nodiscard]] Side side() const { return {{&piece, 1}, piece.bytes}; }
  Piece piece;
};

// How much may pass at `position` of a ring: in quarters, so that both ends copy at once.
std::size_t stride(std::uint64_t position, std::size_t ring_bytes) {
  return (ring_bytes / 4) - (position % (ring_bytes / 4));
}

}  // namespace

// Gives an end back, to whichever of our threads is waiting for it.
class Mail::Turn {
 public:
  Turn(std::atomic<bool>& taken, Bell& doorbell) noexcept : taken_(taken), doorbell_(doorbell) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    taken_ = false;
    attempt([this] { doorbell_.ring(); });  // sleepers wake soon in any case
  }

 private:
  std::atomic<bool>& taken_;
  Bell& doorbell_;
};

Mail::Mail(const Company& company)
    : company_(company),
      segment_(company.segment()),
      ends_(static_cast<std::size_t>(segment_.ranks)) {}

void Mail::send(const Call& call) {
  std::atomic<bool>& sending = ends(call.peer).sending;
  company_.await(
      doorbell(segment_.rank), *call.caller, [&] { return !sending.exchange(true); },
      [&] { return Company::Awaited{{call.peer}}; });
  const Turn turn(sending, doorbell(segment_.rank));
  Label label{call.tag, call.in.bytes};
  push(call.peer, Lone(&label, sizeof label).side(), *call.caller);
  push(call.peer, call.in, *call.caller);
}

void Mail::receive(Call& call) {
  Company::Awaited senders{.any_will_do = true};
  for (int rank = 0; rank < segment_.ranks; ++rank) {
    if (rank == call.peer || (call.peer == any_rank && rank != segment_.rank))
      senders.ranks.push_back(rank);
  }
  // For each sender, how many early messages there had been when we last looked among them.
  std::vector<std::uint64_t> seen(ends_.size());
  const auto has_come_from = [&](int from) {
    Ends& end = ends(from);
    std::uint64_t& looked = seen[static_cast<std::size_t>(from)];
    if ((end.early_arrivals == looked && !has_bytes(from)) || end.receiving.exchange(true))
      return false;
    const Turn turn(end.receiving, doorbell(segment_.rank));
    const bool found = collect(from, call);
    looked = end.early_arrivals;
    if (found) call.peer = from;
    return found;
  };
  company_.await(
      doorbell(segment_.rank), *call.caller,
      [&] { return std::ranges::any_of(senders.ranks, has_come_from); },
      [&] {
        // What a rank sent before it went is still being taken in, by another of our threads.
        const auto is_busy = [&](int from) { return ends(from).receiving.load(); };
        senders.still_arriving = std::ranges::any_of(senders.ranks, is_busy);
        return senders;
      });
}

bool Mail::has_bytes(int from) const {
  const Pipe& pipe = segment_.pipe(from, segment_.rank);
  return pipe.written.load(std::memory_order_acquire) != pipe.read.load(std::memory_order_relaxed);
}

bool Mail::collect(int from, const Call& call) {
  const auto check_size = [&](std::size_t bytes) {
    if (bytes == call.out.bytes) return;
    throw company_.members().blame({&from, 1},
                                   text("sent ", bytes, " bytes to ", call.caller->describe()));
  };
  Ends& end = ends(from);
  if (const auto oldest = end.early.lower_bound(call.tag);
      oldest != end.early.end() && oldest->first == call.tag) {
    check_size(oldest->second.size());
    write(call.out, 0, call.out.bytes, oldest->second.data());
    end.early.erase(oldest);
    return true;
  }
  while (has_bytes(from)) {
    Label label;
    pull(from, Lone(&label, sizeof label).side(), *call.caller);
    if (label.tag == call.tag) {
      check_size(label.bytes);
      pull(from, call.out, *call.caller);
      return true;
    }
    std::vector<std::byte> content(label.bytes);
    pull(from, Lone(content.data(), content.size()).side(), *call.caller);
    end.early.emplace(label.tag, std::move(content));
    ++end.early_arrivals;
  }
  return false;
}

void Mail::push(int to, const Side& side, Caller& caller) {
  Pipe& pipe = segment_.pipe(segment_.rank, to);
  const std::size_t ring = segment_.ring_bytes;
  std::uint64_t position = pipe.written.load(std::memory_order_relaxed);
  for (std::size_t done = 0; done < side.bytes;) {
    const std::size_t bytes = std::min(side.bytes - done, stride(position, ring));
    company_.await(
        doorbell(segment_.rank), caller,
        [&] { return position + bytes <= pipe.read.load(std::memory_order_acquire) + ring; },
        [&] { return Company::Awaited{{to}}; });
    read(side, done, bytes, pipe.ring() + (position % ring));
    pipe.written.store(position += bytes, std::memory_order_release);
    doorbell(to).ring();
    done += bytes;
  }
}

void Mail::pull(int from, const Side& side, Caller& caller) {
  Pipe& pipe = segment_.pipe(from, segment_.rank);
  const std::size_t ring = segment_.ring_bytes;
  std::uint64_t position = pipe.read.load(std::memory_order_relaxed);
  for (std::size_t done = 0; done < side.bytes;) {
    const std::size_t bytes = std::min(side.bytes - done, stride(position, ring));
    company_.await(
        doorbell(segment_.rank), caller,
        [&] { return position + bytes <= pipe.written.load(std::memory_order_acquire); },
        [&] { return Company::Awaited{{from}}; });
    write(side, done, bytes, pipe.ring() + (position % ring));
    pipe.read.store(position += bytes, std::memory_order_release);
    doorbell(from).ring();
    done += bytes;
  }
}

}  // namespace headrace::shm
