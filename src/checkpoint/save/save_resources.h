#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "base/process.h"
#include "checkpoint/save/staging_memory.h"
#include "headrace/stream.h"
#include "storage/storage.h"

namespace headrace {

// The streams and staging memory that one checkpointer's saves share.
struct SaveResources {
  SaveResources(StagingMemory& memory, WriteParallelism of_storage)
      : staging(memory), parallelism(of_storage) {
    // Four copies use all of a socket's memory bandwidth.
    constexpr unsigned most = 4;
    const unsigned cores = usable_cores();
    while (writers.size() < parallelism.writers)
      writers.push_back(background_stream("checkpoint writer"));
    while (copiers.size() < std::clamp(cores - 1, 1U, most)) {
      copiers.push_back(background_stream("checkpoint copier"));
    }
    background_copiers = std::clamp(cores / 4, 1U, most);
  }

  static Stream background_stream(const char* name) { return Stream(Device(), 1, name); }

  Stream offload_stream(Device device) {
    const auto found = std::ranges::find(offloads, device, &Stream::device);
    return found != offloads.end() ? *found
                                   : offloads.emplace_back(device, 0, "checkpoint offload");
  }

  // Returns the stream that compares replicated tensors with those of the other ranks.
  const Stream& dedup_stream() {
    return dedup ? *dedup : dedup.emplace(background_stream("checkpoint dedup"));
  }

  StagingMemory& staging;
  WriteParallelism parallelism;
  // This stream makes each save's folder, commits it and deletes old steps, in that order.
  Stream committer = background_stream("checkpoint committer");
  std::vector<Stream> writers;
  std::vector<Stream> copiers;
  // The number of copiers that work while the caller computes. All of them work while it waits.
  unsigned background_copiers;
  std::vector<Stream> offloads;
  std::optional<Stream> dedup;
};

}  // namespace headrace
