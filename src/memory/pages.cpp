#include "memory/pages.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <tuple>

#include "base/errors.h"

namespace headrace {
namespace {

[[noreturn]] void fail_to_map(std::size_t bytes, int code) {
  throw Error(Kind::memory,
              text("cannot map ", bytes,
                   " bytes of staging memory: ", std::generic_category().message(code)),
              code);
}

// This is only a hint, so a failure is ignored: ordinary pages are slower, but work.
void prefer_huge_pages(void* data, std::size_t bytes) noexcept {
  std::ignore = madvise(data, bytes, MADV_HUGEPAGE);
}

// Returns whether any page of a range of at most a huge page is known to have no memory yet.
bool lacks_pages(std::uintptr_t begin, std::size_t bytes) noexcept {
  std::array<unsigned char, huge_page_bytes / page_bytes> states{};
  states.fill(1);
  return mincore(reinterpret_cast<void*>(begin), bytes, states.data()) == 0 &&
         std::ranges::any_of(states, [](unsigned char state) { return (state & 1) == 0; });
}

// Asks for memory on the NUMA node of `device`. This is a hint that a container may refuse, and a
// full node spills over to the others.
void prefer_node_of(Device device, void* data, std::size_t bytes) noexcept {
  constexpr int max_nodes = 1024;
  constexpr int word_bits = 64;
  const auto numa_node = device.backend().numa_node;
  const int node = numa_node != nullptr ? numa_node(device.index()) : -1;
  if (node < 0 || node >= max_nodes) return;
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL) != 0) return;
  if (policy != MPOL_DEFAULT) return;
  std::array<std::uint64_t, max_nodes / word_bits> nodes{};
  nodes[static_cast<std::size_t>(node / word_bits)] = std::uint64_t{1} << (node % word_bits);
  // The kernel reads one bit fewer than it is told to.
  std::ignore = syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, nodes.data(), max_nodes + 1UL, 0U);
}

std::byte* map(std::size_t bytes) {
  const std::size_t slack = bytes >= huge_page_bytes ? huge_page_bytes : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail_to_map(bytes, errno);

  const std::size_t head = slack == 0 ? 0 : -reinterpret_cast<std::uintptr_t>(mapped) % slack;
  std::byte* data = static_cast<std::byte*>(mapped) + head;
  const bool ready = madvise(data, bytes, MADV_DONTFORK) == 0 &&
                     (slack == 0 || munmap(data + bytes, slack - head) == 0);
  if (!ready || (head > 0 && munmap(mapped, head) != 0)) {
    const int code = errno;
    std::ignore = munmap(mapped, head + bytes);
    fail_to_map(bytes, code);
  }
  return data;
}

}  // namespace

Pages::Pages(std::size_t bytes, Device near)
    : bytes_(round_up(bytes, static_cast<std::size_t>(getpagesize()))), data_(map(bytes_)) {
  prefer_huge_pages(data_, bytes_);
  prefer_node_of(near, data_, bytes_);
  for (std::size_t at = 0; at < bytes_; at += page_bytes) {
    *static_cast<volatile std::byte*>(data_ + at) = {};
  }
}

Pages::~Pages() {
  if (owner_process_.inherited()) return;  // In a child, the range may be mapped to something else.
  for (const Device& device : pinned_for_) {
    // A driver that still counts the range as pinned must never see it mapped to other memory.
    if (device.backend().unpin(device.index(), data_) != HR_OK) return;
  }
  std::ignore = munmap(data_, bytes_);
}

void Pages::pin(Device device) {
  const auto same_backend = [&](Device other) { return &other.backend() == &device.backend(); };
  if (device.is_host() || std::ranges::any_of(pinned_for_, same_backend)) return;
  pinned_for_.reserve(pinned_for_.size() + 1);
  device.check(device.backend().pin(device.index(), data_, bytes_));
  pinned_for_.push_back(device);
}

void advise_huge_pages(const Tensor& tensor) noexcept {
  const Range range = tensor.range();
  const std::uintptr_t begin = round_up(range.begin, huge_page_bytes);
  const std::uintptr_t end = range.end / huge_page_bytes * huge_page_bytes;
  if (tensor.device.is_host() && begin < end) {
    prefer_huge_pages(reinterpret_cast<void*>(begin), end - begin);
  }
}

void fault_in(void* data, std::size_t bytes) noexcept {
  constexpr std::size_t shortest_run = 128 << 10;
  constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, which older headers lack
  if (bytes < shortest_run) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = round_up(address, static_cast<std::size_t>(getpagesize()));
  const std::size_t length = address + bytes - begin;
  // Kernels before 5.14 refuse this, and the writes then fault the pages in.
  if (lacks_pages(begin, std::min(length, huge_page_bytes)))
    std::ignore = madvise(reinterpret_cast<void*>(begin), length, populate_write);
}

}  // namespace headrace
