// Rank 0's part in the commit of a large job, whose other ranks are only their reports.
//
//   commit_timer RANKS TENSORS FILE
//
// Each tensor is sharded over all ranks, and has a counter that is equal on all. It prints the
// seconds from the reports' bytes to a synced manifest in FILE, and the size of that.
#include <chrono>
#include <iostream>
#include <span>
#include <string>

#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/save/dedup.h"
#include "checkpoint/save/write_result.h"
#include "storage/storage.h"

namespace headrace {
namespace {

constexpr std::int64_t rows = 16;
constexpr std::int64_t columns = 1024;
constexpr std::uint64_t shard_bytes = rows * columns * sizeof(float);
constexpr std::uint64_t chunk_bytes = 1 << 20;

WriteResult result_of(std::int64_t rank, std::int64_t ranks, std::int64_t tensors) {
  WriteResult result;
  EntryResult& entry = result.entries.emplace_back("model", "null");
  std::uint64_t bytes = 0;
  for (std::int64_t i = 0; i < tensors; ++i) {
    const std::string name = text("layers.", i, ".weight");
    entry.tensors.push_back({name,
                             DType::f32,
                             {ranks * rows, columns},
                             true,
                             {{{rank * rows, 0}, {rows, columns}, -1, 0, bytes}}});
    bytes += shard_bytes;
    entry.tensors.push_back(
        {name + ".step", DType::f32, {}, false, {{{}, {}, i, rank == 0 ? 0 : -1, bytes}}});
    bytes += rank == 0 ? sizeof(float) : 0;
  }
  result.files.push_back({text("model-rank", rank, ".safetensors"), io_alignment, 0, bytes,
                          chunk_bytes,
                          std::vector<std::uint64_t>((bytes + chunk_bytes - 1) / chunk_bytes)});
  return result;
}

void measure(std::int64_t ranks, std::int64_t tensors, const Path& path) {
  RankReplicas counters;
  for (std::int64_t i = 0; i < tensors; ++i)
    counters.shared.push_back({static_cast<std::uint64_t>(i), 0, sizeof(float)});
  const std::vector replica_ids(static_cast<std::size_t>(ranks), counters);
  std::vector<std::string> requests;
  requests.reserve(replica_ids.size());
  for (std::int64_t rank = 0; rank < ranks; ++rank)
    requests.push_back(wire::encode(result_of(rank, ranks, tensors)));

  const auto start = std::chrono::steady_clock::now();
  std::ignore = assign_writers(replica_ids);
  const std::string manifest = to_text(merge(static_cast<int>(ranks), [&](int rank) {
    return wire::decode<WriteResult>(std::exchange(requests[static_cast<std::size_t>(rank)], {}));
  }));
  storage_for(path).remove(path);
  storage_for(path).write_file(path, manifest);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::cout << taken.count() << ' ' << manifest.size() << '\n';
}

}  // namespace
}  // namespace headrace

int main(int count, char** words) {
  const std::span arguments(words, static_cast<std::size_t>(count));
  if (arguments.size() != 4) {
    std::cerr << "usage: commit_timer RANKS TENSORS FILE\n";
    return 2;
  }
  headrace::measure(std::stol(arguments[1]), std::stol(arguments[2]), arguments[3]);
}
