// This file reads and writes any byte range of a Side, however that is divided into pieces.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "headrace/engine.h"
#include "simd/kernels.h"

namespace headrace::shm {

// Calls visit(data, done, bytes) for each contiguous run of the range. `done` is the number of
// bytes visited before that run.
template <typename Visit>
void for_each_run(const Side& side, std::size_t offset, std::size_t bytes, const Visit& visit) {
  if (bytes == 0) return;
  auto piece = std::ranges::upper_bound(side.pieces, offset, {}, &Piece::offset) - 1;
  for (std::size_t done = 0; done < bytes; ++piece) {
    const std::size_t within = offset + done - piece->offset;
    const std::size_t run = std::min(piece->bytes - within, bytes - done);
    visit(piece->data + within, done, run);
    done += run;
  }
}

inline void read(const Side& side, std::size_t offset, std::size_t bytes, std::byte* to) {
  for_each_run(side, offset, bytes, [to](const std::byte* data, std::size_t done, std::size_t run) {
    std::memcpy(to + done, data, run);
  });
}

// Copies `from` into a range of the side. It skips runs whose source and destination are the same.
inline void write(const Side& side, std::size_t offset, std::size_t bytes, const std::byte* from,
                  bool bypass_cache = false) {
  for_each_run(side, offset, bytes, [=](std::byte* data, std::size_t done, std::size_t run) {
    if (data == from + done) return;
    if (bypass_cache) {
      const hr_box box{data, from + done, run, 0, {}, {}, {}};
      simd::kernels().copy_boxes(&box, 1, true);
    } else {
      std::memcpy(data, from + done, run);
    }
  });
}

}  // namespace headrace::shm
