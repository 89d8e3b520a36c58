// Who writes what several ranks hold.
#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

namespace headrace {

// Something that a rank holds, and that others may. Those with one name and content are one thing.
struct Holding {
  std::uint64_t name = 0;  // a digest of what it is, and of where in its tensor
  std::uint64_t content = 0;
  std::uint64_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.name, self.content, self.bytes); }
};

struct Holdings {
  std::uint64_t other_bytes = 0;  // that the rank has to write in any case
  std::vector<Holding> shared;

  static auto fields(auto& self) { return std::tie(self.other_bytes, self.shared); }
};

struct Allotment {
  std::int64_t thing = 0;  // the same on all ranks that hold it
  bool writes = false;     // on exactly one of them

  static auto fields(auto& self) { return std::tie(self.thing, self.writes); }
};

// For each rank, one for each of its shared holdings.
std::vector<std::vector<Allotment>> allot(std::span<const Holdings> ranks);

}  // namespace headrace
