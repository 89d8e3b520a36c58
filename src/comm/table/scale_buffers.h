#pragma once

#include <cstddef>
#include <map>
#include <utility>

#include "comm/table/table_communicator.h"

namespace headrace {

// Device memory that is full of one number. With no kernels of our own, a sum is divided by taking
// its product with such buffers on the other ranks.
class ScaleBuffers {
 public:
  // At least `bytes` of 1 / divisor, as BF16, F32 or F64, for work that follows `stream`.
  const void* reciprocal(const TableCommunicator& communicator, hr_stream stream,
                         hr_element element, int divisor, std::size_t bytes);

 private:
  struct Filled {
    const void* data = nullptr;
    std::size_t bytes = 0;
  };

  std::map<std::pair<hr_element, int>, Filled> filled_;  // the communicator keeps them
};

}  // namespace headrace
