#include "graph/schedule.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <utility>

#include "base/errors.h"
#include "runtime/range_set.h"

namespace headrace::graph {
namespace {

// A host thread takes any logical stream that is ready, so extra streams balance the load when
// operations take unequal times.
constexpr std::size_t host_streams_per_thread = 4;

void add_ranges(std::span<const Tensor> tensors, std::vector<Range>& to) {
  std::ranges::transform(tensors, std::back_inserter(to), &Tensor::range);
}

void add_ranges(std::span<const Resource> resources, std::vector<Range>& to) {
  std::ranges::transform(resources, std::back_inserter(to), range_of);
}

Dependencies joined(Dependencies all, const Dependencies& more) {
  for (OpIndex i = 0; i < all.size(); ++i) {
    all[i].insert(all[i].end(), more[i].begin(), more[i].end());
    sort_unique(all[i]);
  }
  return all;
}

std::size_t number_of(const Stream& stream, std::vector<Stream>& known) {
  const auto found = std::ranges::find(known, stream.handle(), &Stream::handle);
  if (found != known.end()) return static_cast<std::size_t>(found - known.begin());
  known.push_back(stream);
  return known.size() - 1;
}

}  // namespace

Schedule::Schedule(Device on, std::vector<Operation> list, std::size_t limit)
    : device(on), operations(std::move(list)), footprints(operations.size()) {
  std::vector<Footprint> claims;
  Dependencies producers;
  for (OpIndex i = 0; i < operations.size(); ++i) {
    const Declaration& declared = operations[i].declaration;
    add_ranges(declared.reads, footprints[i].reads);
    add_ranges(declared.writes, footprints[i].writes);
    add_ranges(declared.reads, whole.reads);
    add_ranges(declared.writes, whole.writes);
    add_ranges(declared.uses, resources);
    producers.push_back(declared.after);
    add_ranges(declared.uses, claims.emplace_back(footprints[i]).writes);
  }
  for (auto* ranges : {&whole.reads, &whole.writes, &resources}) {
    *ranges = RangeSet(std::move(*ranges)).merged();
  }
  needs = joined(dependencies_among(claims), with_consumers_of_overwritten(footprints, producers));

  for (OpIndex i = 0; i < operations.size(); ++i) {
    add_ranges(operations[i].declaration.avoids, claims[i].reads);
  }
  std::vector<NodeSpec> nodes;
  for (auto& follows : joined(dependencies_among(claims), needs)) {
    const Declaration& declared = operations[nodes.size()].declaration;
    NodeSpec& node = nodes.emplace_back(std::move(follows), declared.priority);
    if (declared.stream) node.named_stream = number_of(*declared.stream, named_streams);
  }
  assignment = StreamAssignment::of(nodes, logical_streams(device, limit));
  name_streams();
}

Schedule::Schedule(Device on, std::vector<Operation> list, std::vector<Footprint> touched,
                   Dependencies needed, std::vector<Stream> named, StreamAssignment assigned)
    : device(on),
      operations(std::move(list)),
      footprints(std::move(touched)),
      needs(std::move(needed)),
      named_streams(std::move(named)),
      assignment(std::move(assigned)) {
  name_streams();
}

void Schedule::name_streams() {
  static std::atomic<std::uint64_t> made = 0;
  const std::string program = text(device.name(), " program ", ++made);
  for (const StreamAssignment::LogicalStream& stream : assignment.streams) {
    stream_names.push_back(stream.named_stream ? named_streams[*stream.named_stream].name()
                                               : text(program, " stream ", stream_names.size()));
  }
}

std::string Schedule::describe(OpIndex step) const {
  return text("'", name_of(step), "' on ", stream_names[assignment.steps[step].stream]);
}

std::size_t logical_streams(Device device, std::size_t limit) noexcept {
  return device.is_host() && limit > 1 ? limit * host_streams_per_thread : limit;
}

Range range_of(Resource resource) noexcept {
  const auto address = reinterpret_cast<std::uintptr_t>(resource);
  return {address, address + 1};
}

}  // namespace headrace::graph
