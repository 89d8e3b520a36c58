#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

#include "base/process.h"
#include "checkpoint/save/staging_memory.h"
#include "headrace/stream.h"

namespace headrace {

// The streams and staging memory that one checkpointer's saves share.
struct SaveResources {
  explicit SaveResources(StagingMemory& memory) : staging(memory) {
    // Four writes in flight fill a disk's queue, and four copies a socket's memory bandwidth.
    constexpr unsigned most = 4;
    const unsigned cores = usable_cores();
    while (writers.size() < most) writers.push_back(background_stream("checkpoint writer"));
    while (copiers.size() < std::clamp(cores - 1, 1U, most)) {
      copiers.push_back(background_stream("checkpoint copier"));
    }
    background_copiers = std::clamp(cores / 4, 1U, most);
    is_short_of_cores = cores <= 2;
  }

  static Stream background_stream(const char* name) { return Stream(Device(), 1, name); }

  Stream offload_stream(Device device) {
    const auto found = std::ranges::find(offloads, device, &Stream::device);
    return found != offloads.end() ? *found
                                   : offloads.emplace_back(device, 0, "checkpoint offload");
  }

  // Compares replicas with the other ranks'.
  const Stream& envoy() {
    return envoy_stream ? *envoy_stream
                        : envoy_stream.emplace(background_stream("checkpoint envoy"));
  }

  StagingMemory& staging;
  // All work on the directory, in order.
  Stream committer = background_stream("checkpoint committer");
  std::vector<Stream> writers;
  std::vector<Stream> copiers;
  // How many of the copiers work while the caller computes; all do while it waits.
  unsigned background_copiers;
  bool is_short_of_cores;
  // In the last save, storage took several times as long as the copy.
  std::atomic<bool> storage_was_slow = false;
  std::vector<Stream> offloads;
  std::optional<Stream> envoy_stream;
};

}  // namespace headrace
