// A program's operations, together with their dependencies and their assignment to streams.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "graph/dependencies.h"
#include "graph/stream_assignment.h"
#include "headrace/program.h"

namespace headrace::graph {

struct Operation {
  Program::Work work;
  // The name in this declaration is never empty.
  Declaration declaration;
};

// Everything that a runner needs to know of a program. A schedule never changes, and outlives its
// runs.
struct Schedule {
  // Assigns streams so that at most `limit` operations of one priority run at once.
  Schedule(Device on, std::vector<Operation> list, std::size_t limit);
  // Takes a finished plan. Its footprints serve only the race check, so they need not be addresses.
  Schedule(Device on, std::vector<Operation> list, std::vector<Footprint> touched,
           Dependencies needed, std::vector<Stream> named, StreamAssignment assigned);

  [[nodiscard]] const std::string& name_of(OpIndex step) const {
    return operations[step].declaration.name;
  }
  // Returns text such as "'loss' on cpu program 2 stream 1".
  [[nodiscard]] std::string describe(OpIndex step) const;

  Device device;
  std::vector<Operation> operations;
  // The footprints cover memory only, and leave out resources.
  std::vector<Footprint> footprints;
  // An operation is skipped if one of the operations that it needs has failed.
  Dependencies needs;
  Footprint whole;
  std::vector<Range> resources;
  std::vector<Stream> named_streams;
  StreamAssignment assignment;
  std::vector<std::string> stream_names;

 private:
  void name_streams();
};

// Returns how many logical streams a plan may have if `limit` operations are to run at once.
std::size_t logical_streams(Device device, std::size_t limit) noexcept;

// Returns the `limit` of a program that is given none.
std::size_t default_streams(Device device);

// Returns the one-byte address range that represents a resource in dependency tracking.
Range range_of(Resource resource) noexcept;

std::string graphviz_of(const Schedule& schedule);

}  // namespace headrace::graph
