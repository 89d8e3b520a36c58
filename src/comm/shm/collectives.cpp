#include "comm/shm/collectives.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "comm/shm/buffer_list.h"
#include "memory/pages.h"
#include "simd/kernels.h"

namespace headrace::shm {
namespace {

// Up to this total input of all ranks, every rank reduces everything, which is cheaper than a
// second round.
constexpr std::size_t reduced_at_once_bytes = 16 << 10;
constexpr std::size_t description_bytes = 1024;

std::size_t index(int rank) { return static_cast<std::size_t>(rank); }

// Returns how many of `total` bytes remain from `offset` on, up to `most`.
std::size_t clipped(std::size_t total, std::size_t offset, std::size_t most) {
  return offset < total ? std::min(total - offset, most) : 0;
}

}  // namespace

Collectives::Collectives(const ShmPeers& peers)
    : peers_(peers),
      segment_(peers.segment()),
      rank_(segment_.rank),
      ranks_(segment_.ranks),
      part_bytes_(segment_.payload_bytes / index(ranks_) / cache_line_pair * cache_line_pair),
      sources_(index(ranks_)) {}

void Collectives::run(const Call& call) {
  compared_ = false;
  // An in-place call never bypasses the cache, because it has just read the same cache lines.
  bypass_cache_ =
      call.out.bytes >= simd::bypass_cache_bytes && call.in.pieces.data() != call.out.pieces.data();
  switch (call.operation) {
    case Operation::all_reduce:
    case Operation::reduce:
      return call.in.bytes * index(ranks_) <= reduced_at_once_bytes ? reduce_at_once(call)
                                                                    : reduce_in_parts(call);
    case Operation::reduce_scatter:
      return reduce_scatter(call);
    case Operation::broadcast:
      return broadcast(call);
    case Operation::all_gather:
      return all_gather(call);
    case Operation::barrier:
      return synchronize(call);
    default:
      return exchange(call);
  }
}

void Collectives::synchronize(const Call& call) {
  Slot& own = next();
  own.signature = call.signature;
  own.round.store(++round_, std::memory_order_release);

  const auto has_arrived = [this](int rank) {
    return current(rank).round.load(std::memory_order_acquire) == round_;
  };
  int first_missing = 0;
  const auto all_have_arrived = [&] {
    while (first_missing < ranks_ && (first_missing == rank_ || has_arrived(first_missing)))
      ++first_missing;
    return first_missing == ranks_;
  };
  const auto missing = [&] {
    ShmPeers::Awaited awaited;
    for (int rank = first_missing; rank < ranks_; ++rank) {
      if (!has_arrived(rank)) awaited.ranks.push_back(rank);
    }
    return awaited;
  };
  FutexEvent& event = segment_.control().collective_event;
  peers_.await(event, *call.context, all_have_arrived, missing);
  // Only the last rank to arrive can end another's sleep, and that rank does not wait above.
  event.notify();
  if (!std::exchange(compared_, true)) compare_signatures(call);
}

void Collectives::compare_signatures(const Call& call) {
  bool agreed = true;
  std::uint64_t balance = call.signature.balance;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (rank == rank_) continue;
    agreed = agreed && current(rank).signature.digest == call.signature.digest;
    balance += current(rank).signature.balance;
  }
  if (agreed && balance == 0) return;

  // Every rank has seen the same mismatch, so all take part in one more round to exchange
  // descriptions.
  auto* description = reinterpret_cast<char*>(next().payload());
  description[call.context->describe().copy(description, description_bytes - 1)] = '\0';
  synchronize(call);
  std::vector<std::string> calls;
  calls.reserve(index(ranks_));
  for (int rank = 0; rank < ranks_; ++rank)
    calls.emplace_back(reinterpret_cast<char*>(current(rank).payload()));
  throw CallMismatch::among(peers_.members(), calls);
}

// The inputs are always combined in rank order, so the result depends neither on which rank reduces
// an element nor on its position.
void Collectives::combine(const Call& call, std::size_t offset, std::size_t bytes, std::size_t at,
                          std::size_t payload_bytes, std::byte* to, std::byte* second_copy) {
  for_each_run(call.in, offset, bytes,
               [&](const std::byte* own, std::size_t done, std::size_t run) {
                 for (int rank = 0; rank < ranks_; ++rank) {
                   sources_[index(rank)] =
                       rank == rank_ ? own : current(rank).payload(payload_bytes) + at + done;
                 }
                 kernels_.reduce({call.dtype, call.reduction, to + done, sources_.data(),
                                  sources_.size(), run, sources_.size(),
                                  second_copy == nullptr ? nullptr : second_copy + done});
               });
}

void Collectives::copy_own_part(const Call& call, std::size_t in_offset, std::size_t out_offset,
                                std::size_t bytes) const {
  for_each_run(call.in, in_offset, bytes,
               [&](const std::byte* own, std::size_t done, std::size_t run) {
                 write(call.out, out_offset + done, run, own, bypass_cache_);
               });
}

void Collectives::reduce_at_once(const Call& call) {
  const std::size_t total = call.in.bytes;
  read(call.in, 0, total, next().payload(total));
  synchronize(call);
  for_each_run(call.out, 0, call.out.bytes, [&](std::byte* out, std::size_t done, std::size_t run) {
    combine(call, done, run, done, total, out);
  });
}

// Each rank reduces one part of every chunk, and writes the result over the inputs in the other
// ranks' slots. Each rank collects the result there two rounds later, just before it refills that
// slot. A cache line is thus always written by the core that has just read it, which halves the
// transfers between cores.
void Collectives::reduce_in_parts(const Call& call) {
  const std::size_t total = call.in.bytes;
  const std::size_t part =
      std::min(part_bytes_, round_up((total + index(ranks_) - 1) / index(ranks_), cache_line_pair));
  const std::size_t chunk = part * index(ranks_);
  const std::size_t own = index(rank_) * part;
  for (std::size_t begin = 0;; begin += chunk) {
    for (std::size_t at = 0; at < chunk; at += part) {
      const std::size_t earlier = begin < 2 * chunk ? total : begin + at - (2 * chunk);
      if (at != own) collect_and_fill(call, earlier, begin + at, part, next().payload() + at);
    }
    if (begin >= total + chunk) return;
    synchronize(call);
    reduce_own_part(call, begin + own, clipped(total, begin + own, part), own);
  }
}

void Collectives::collect_and_fill(const Call& call, std::size_t out_offset, std::size_t in_offset,
                                   std::size_t part, std::byte* place) const {
  const std::size_t collected = clipped(call.out.bytes, out_offset, part);
  const std::size_t filled = clipped(call.in.bytes, in_offset, part);
  if (collected != filled || bypass_cache_) {
    write(call.out, out_offset, collected, place, bypass_cache_);
    return read(call.in, in_offset, filled, place);
  }
  // Collecting and filling in one pass overlaps the waits for memory and for the other core.
  for_each_run(call.out, out_offset, filled,
               [&](std::byte* out, std::size_t done, std::size_t run) {
                 for_each_run(call.in, in_offset + done, run,
                              [&](const std::byte* in, std::size_t within, std::size_t bytes) {
                                kernels_.relay(out + within, place + done + within, in, bytes);
                              });
               });
}

void Collectives::reduce_own_part(const Call& call, std::size_t offset, std::size_t bytes,
                                  std::size_t at) {
  const auto place = [&](int ahead) { return current((rank_ + ahead) % ranks_).payload() + at; };
  std::byte* result = place(1);
  const std::size_t kept = clipped(call.out.bytes, offset, bytes);
  if (kept != bytes || bypass_cache_) {
    combine(call, offset, bytes, at, SIZE_MAX, result);
    write(call.out, offset, kept, result, bypass_cache_);
  } else {
    for_each_run(call.out, offset, bytes, [&](std::byte* out, std::size_t done, std::size_t run) {
      combine(call, offset + done, run, at + done, SIZE_MAX, result + done, out);
    });
  }
  for (int ahead = 2; ahead < ranks_; ++ahead) std::memcpy(place(ahead), result, bytes);
}

void Collectives::reduce_scatter(const Call& call) {
  const std::size_t each = call.out.bytes;
  std::size_t begin = 0;
  do {
    const std::size_t bytes = clipped(each, begin, part_bytes_);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == rank_) continue;
      read(call.in, (index(rank) * each) + begin, bytes,
           next().payload() + (index(rank) * part_bytes_));
    }
    synchronize(call);
    for_each_run(call.out, begin, bytes, [&](std::byte* out, std::size_t done, std::size_t run) {
      combine(call, (index(rank_) * each) + begin + done, run, (index(rank_) * part_bytes_) + done,
              SIZE_MAX, out);
    });
    begin += bytes;
  } while (begin < each);
}

void Collectives::broadcast(const Call& call) {
  const std::size_t total = call.in.bytes + call.out.bytes;
  std::size_t begin = 0;
  do {
    const std::size_t bytes = clipped(total, begin, segment_.payload_bytes / 2);
    if (call.peer == rank_) read(call.in, begin, bytes, next().payload(total));
    synchronize(call);
    if (call.peer != rank_)
      write(call.out, begin, bytes, current(call.peer).payload(total), bypass_cache_);
    begin += bytes;
  } while (begin < total);
}

void Collectives::all_gather(const Call& call) {
  const std::size_t each = call.in.bytes;
  std::size_t begin = 0;
  do {
    const std::size_t bytes = clipped(each, begin, segment_.payload_bytes / 2);
    read(call.in, begin, bytes, next().payload(each));
    synchronize(call);
    copy_own_part(call, begin, (index(rank_) * each) + begin, bytes);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == rank_) continue;
      write(call.out, (index(rank) * each) + begin, bytes, current(rank).payload(each),
            bypass_cache_);
    }
    begin += bytes;
  } while (begin < each);
}

void Collectives::exchange(const Call& call) {
  // Calls `move` for each rank, with the offset and size of the part of its share that this round
  // moves.
  const auto each_share = [this](const Side& side, std::size_t begin, const auto& move) {
    std::size_t start = 0;
    for (int rank = 0; const std::size_t share : side.shares) {
      move(rank++, start + begin, clipped(share, begin, part_bytes_));
      start += share;
    }
  };
  std::size_t longest = std::ranges::max(call.in.shares);
  std::size_t begin = 0;
  do {
    std::size_t own_offset = 0;
    each_share(call.in, begin, [&](int rank, std::size_t offset, std::size_t bytes) {
      if (rank == rank_) {
        own_offset = offset;
      } else {
        read(call.in, offset, bytes, next().payload() + (index(rank) * part_bytes_));
      }
    });
    next().longest_share = longest;
    synchronize(call);
    each_share(call.out, begin, [&](int rank, std::size_t offset, std::size_t bytes) {
      if (rank == rank_) return copy_own_part(call, own_offset, offset, bytes);
      write(call.out, offset, bytes, current(rank).payload() + (index(rank_) * part_bytes_),
            bypass_cache_);
      longest = std::max(longest, current(rank).longest_share);
    });
    begin += part_bytes_;
  } while (begin < longest);
}

}  // namespace headrace::shm
