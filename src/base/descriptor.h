#pragma once

#include <unistd.h>

#include <tuple>
#include <utility>

namespace headrace {

// Owns a file descriptor, and closes it. It is for descriptors whose close cannot lose promised
// data: sockets, shared memory and traces. Checkpoints use `PosixFile`.
class Descriptor {
 public:
  explicit Descriptor(int number) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) std::ignore = close(number_);
  }

  [[nodiscard]] int number() const noexcept { return number_; }

 private:
  int number_;
};

}  // namespace headrace
