// Lends device streams to programs from a pool that lasts as long as the process.
#pragma once

#include "headrace/stream.h"

namespace headrace::graph {

// Gives one program the sole use of a device stream. The stream goes back to the pool and is never
// destroyed, since a framework's allocator goes on using every stream that it has seen, and keeps
// memory for each.
class StreamLease {
 public:
  StreamLease(Device device, int priority);
  StreamLease(const StreamLease&) = delete;
  StreamLease& operator=(const StreamLease&) = delete;
  ~StreamLease();

  const Stream stream;

 private:
  int priority_;
};

}  // namespace headrace::graph
