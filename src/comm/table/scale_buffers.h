// This file supplies the constants with which a plug-in's sum becomes an average.
#pragma once

#include <cstddef>
#include <map>
#include <utility>

#include "comm/table/table_communicator.h"

namespace headrace {

// Caches device buffers that are filled with one number. A plug-in's device has no kernels of ours,
// so a sum is divided by reducing it, as a product, with such buffers on the other ranks.
class ScaleBuffers {
 public:
  // Returns at least `bytes` of memory filled with 1 / divisor, as BF16, F32 or F64. It is valid
  // for work that follows `stream`.
  const void* reciprocal(const TableCommunicator& communicator, hr_stream stream,
                         hr_element element, int divisor, std::size_t bytes);

 private:
  struct Filled {
    const void* data = nullptr;
    std::size_t bytes = 0;
  };

  std::map<std::pair<hr_element, int>, Filled> filled_;  // The communicator owns the memory.
};

}  // namespace headrace
