#include "comm/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <random>
#include <string_view>

#include "base/process.h"
#include "comm/shm/system_call.h"

namespace headrace::shm {
namespace {

// Increase this with any change to the layout in segment.h, so that two releases do not misread
// each other.
constexpr std::uint64_t layout_version = 2;

std::size_t payload_bytes_for(std::size_t ranks) {
  // The slots of a round must fit in the cache, and each slot must have a part for every rank.
  constexpr std::size_t all_slots = 16 << 20;
  const std::size_t usual =
      std::min<std::size_t>(512 << 10, std::bit_floor(all_slots / (2 * ranks)));
  return std::max({usual, ranks * cache_line_pair, std::size_t{4096}});
}

std::size_t ring_bytes_for(std::size_t ranks) {
  constexpr std::size_t all_rings = 4 << 20;
  return std::clamp<std::size_t>(std::bit_floor(all_rings / (ranks * ranks)), 256, 256 << 10);
}

// Identifies this process by a random token, because process ids are not unique across containers.
struct Identity {
  std::uint64_t token = [] {
    std::random_device source;
    return std::uniform_int_distribution<std::uint64_t>()(source);
  }();
};

// Describes the lock that a rank holds on its own byte of the file. The kernel drops the lock
// however the process ends, and a forked child does not inherit it.
flock lock_of(int rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Segment::Segment(Descriptor descriptor, int own_rank, int count)
    : rank(own_rank),
      ranks(count),
      payload_bytes(payload_bytes_for(index(count))),
      ring_bytes(ring_bytes_for(index(count))),
      descriptor_(std::move(descriptor)),
      slots_(sizeof(Control) + (index(count) * sizeof(RankState))),
      ring_buffers_(slots_ + (2 * index(count) * (sizeof(Slot) + payload_bytes))),
      bytes_(ring_buffers_ + (index(count) * index(count) * (sizeof(RingBuffer) + ring_bytes))) {}

Segment::~Segment() {
  // Unmapping a whole mapping cannot fail.
  if (memory_ != nullptr) std::ignore = munmap(memory_, bytes_);
}

std::unique_ptr<Segment> Segment::create(const std::string& name, int ranks) {
  Descriptor file(checked(memfd_create("headrace", MFD_CLOEXEC), "make a shared segment"));
  checked(fchmod(file.number(), S_IRUSR | S_IWUSR), "make a segment private");
  std::unique_ptr<Segment> segment(new Segment(std::move(file), 0, ranks));
  int result = 0;
  do {
    result = fallocate(segment->descriptor_.number(), 0, 0, static_cast<off_t>(segment->bytes_));
  } while (result < 0 && errno == EINTR);
  checked(result, "reserve shared memory");
  segment->map();
  Control& control = segment->control();
  name.copy(control.name.data(), control.name.size());
  control.layout = layout_version;
  segment->register_rank();
  return segment;
}

std::unique_ptr<Segment> Segment::join(Descriptor descriptor, const std::string& name, int rank,
                                       int ranks) {
  struct stat status{};
  checked(fstat(descriptor.number(), &status), "inspect the segment");
  std::unique_ptr<Segment> segment(new Segment(std::move(descriptor), rank, ranks));
  if (std::cmp_equal(status.st_size, segment->bytes_)) segment->map();
  if (segment->memory_ == nullptr || segment->control().layout != layout_version ||
      name != std::string_view(segment->control().name.data(), segment->control().name.size())) {
    fail(Kind::memory, "the shared segment does not fit a group of ", ranks,
         " ranks; give every rank the same size and the same release of headrace");
  }
  segment->register_rank();
  return segment;
}

void Segment::map() {
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                      descriptor_.number(), 0);
  checked(memory == MAP_FAILED ? -1 : 0, "map shared memory");
  memory_ = static_cast<std::byte*>(memory);
  checked(madvise(memory, bytes_, MADV_DONTFORK), "keep shared memory from forked children");
}

void Segment::register_rank() {
  const flock lock = lock_of(rank);
  checked(fcntl(descriptor_.number(), F_SETLK, &lock),
          "register in the shared segment, where another process may already have this rank");
  rank_state(rank).process = per_process<Identity>().token;
}

bool Segment::has_died(int other) const {
  // F_GETLK does not report the locks of the calling process.
  if (rank_state(other).process == rank_state(rank).process) return false;
  flock lock = lock_of(other);
  checked(fcntl(descriptor_.number(), F_GETLK, &lock), "check whether a rank is alive");
  return lock.l_type == F_UNLCK && !rank_state(other).left;
}

}  // namespace headrace::shm
