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
  Declaration declaration;  // with a name
};

// A program with its plan. It never changes, and outlives every run of it.
struct Schedule {
  // At most `limit` operations of a priority are to run at once.
  Schedule(Device on, std::vector<Operation> list, std::size_t limit);

  [[nodiscard]] const std::string& name_of(OpIndex step) const {
    return operations[step].declaration.name;
  }
  // Such as "'loss' on cpu program 2 stream 1".
  [[nodiscard]] std::string describe(OpIndex step) const;

  Device device;
  std::vector<Operation> operations;
  std::vector<Footprint> footprints;  // of memory
  Dependencies needs;                 // an operation is skipped if one of these fails
  Footprint whole;
  std::vector<Range> resources;
  std::vector<Stream> named_streams;
  StreamAssignment assignment;
  std::vector<std::string> stream_names;
};

// The range that stands for a resource.
Range range_of(Resource resource) noexcept;

std::string graphviz_of(const Schedule& schedule);

}  // namespace headrace::graph
