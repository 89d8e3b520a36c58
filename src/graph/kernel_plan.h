// Plans a recorded list of kernels: the order that their buffers call for, their streams, and the
// steps at which the framework allocates and frees each buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "graph/dependencies.h"
#include "graph/stream_assignment.h"

namespace headrace::graph {

using BufferIndex = std::size_t;

// A strided part of a buffer, in bytes. With no element size, it is the whole buffer.
struct BufferPart {
  BufferIndex buffer = 0;
  std::int64_t offset = 0;
  std::int64_t element = 0;
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};
};

struct KernelSpec {
  std::vector<BufferPart> reads{};
  std::vector<BufferPart> writes{};
  // The kernel allocates these buffers itself, and fills them.
  std::vector<BufferIndex> makes{};
  // The kernels that set this keep their order, as draws from a generator on the host must.
  bool is_ordered = false;
};

struct BufferSpec {
  std::size_t bytes = 0;
  // The buffer exists before a run. Any other is made by a kernel, or allocated where the plan
  // says.
  bool is_given = false;
  // The buffer outlives a run.
  bool is_kept = false;
};

// A device's allocator keeps a pool for each stream, and gives a freed block at once to the next
// kernel of that stream. So a buffer is freed only at a step of its own stream that follows all of
// its users. Reuse then needs no wait of its own, unless the branches would hold too much memory.
struct KernelPlan {
  // Uses at most `streams` streams, and fewer if even further waits cannot keep the peak of memory
  // near that of one stream.
  static KernelPlan of(const std::vector<KernelSpec>& kernels,
                       const std::vector<BufferSpec>& buffers, std::size_t streams,
                       bool has_pool_per_stream);

  // A buffer has no address yet, so these ranges lie in an address space of their own.
  std::vector<Footprint> footprints;
  Dependencies needs;
  StreamAssignment assignment;
  // Before its kernel, each step frees these buffers and then allocates those. The run's end frees
  // any other that is not kept.
  std::vector<std::vector<BufferIndex>> frees;
  std::vector<std::vector<BufferIndex>> allocates;
  // This is the size of the given buffers, plus the peak of each pool.
  std::size_t peak_bytes = 0;
};

}  // namespace headrace::graph
