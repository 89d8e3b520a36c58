// PyTorch's native allocator as an H100 showed it, for the blocks of one stream. It calls the
// driver behind the library's back, as PyTorch does.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <list>
#include <optional>

#include "headrace/stream.h"
#include "runtime/event.h"

namespace headrace::test {

class CachingAllocator {
 public:
  struct Block {
    void* data;
    std::size_t bytes;
  };

  // `before_waiting` is called when the device is full, before the allocator waits for its events.
  CachingAllocator(Device device, std::function<void()> before_waiting)
      : device_(device), before_waiting_(std::move(before_waiting)) {}

  // Reuses a cached block whose event has passed, or else asks the driver. If that has no memory,
  // it waits for every event, frees the cache and asks again. Gives nothing if that fails too.
  std::optional<Block> allocate(std::size_t bytes) {
    const auto found = std::ranges::find_if(cached_, [&](const Cached& each) {
      return each.block.bytes == bytes && each.freed.reached();
    });
    if (found != cached_.end()) {
      const Block block = found->block;
      cached_.erase(found);
      return block;
    }
    if (const auto block = ask_driver(bytes)) return block;
    before_waiting_();
    empty_cache();
    return ask_driver(bytes);
  }

  // Frees a block after `record_stream`, which records an event on that stream now.
  void free(Block block, const Stream& recorded) { cached_.emplace_back(block, recorded); }

  void empty_cache() {
    for (; !cached_.empty(); cached_.pop_front()) {
      cached_.front().freed.synchronize();
      device_.check(device_.backend().deallocate(device_.index(), cached_.front().block.data));
    }
  }

 private:
  struct Cached {
    Cached(Block given, const Stream& stream)
        : block(given), freed(stream.device(), stream.handle()) {}

    Block block;
    Event freed;
  };

  [[nodiscard]] std::optional<Block> ask_driver(std::size_t bytes) const {
    void* data = nullptr;
    const hr_status status = device_.backend().allocate(device_.index(), bytes, &data);
    if (status == HR_OUT_OF_MEMORY) return std::nullopt;
    device_.check(status);
    return Block{data, bytes};
  }

  Device device_;
  std::function<void()> before_waiting_;
  std::list<Cached> cached_;
};

}  // namespace headrace::test
