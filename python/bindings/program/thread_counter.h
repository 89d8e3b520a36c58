// A counter that another library keeps in thread-local storage, and has no function to set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../bindings.h"

namespace headrace::python {

class ThreadCounter {
 public:
  // Finds the 64-bit word that follows the value of `read` while `advance` changes it. Throws
  // unless exactly one word does.
  ThreadCounter(nb::object read, const nb::object& advance);

  // Returns the calling thread's counter. It needs the GIL.
  [[nodiscard]] std::uint64_t& here() const;

 private:
  nb::object read_;
  std::size_t module_ = 0;
  std::size_t index_ = 0;
};

}  // namespace headrace::python
