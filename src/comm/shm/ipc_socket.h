// Passes a segment from one process to others of the same user, through a socket in the abstract
// namespace. Neither has a name in any file system, so nothing is left behind. No call blocks.
#pragma once

#include <optional>
#include <string>

#include "comm/shm/descriptor.h"

namespace headrace::shm {

// 32 random hexadecimal digits.
std::string random_name();

class FdServer {
 public:
  FdServer(const std::string& name, const Descriptor& segment);
  // Hands the segment to all who have applied.
  void serve() const;

 private:
  Descriptor socket_;
  int segment_;
};

class FdClient {
 public:
  // Throws if nobody here offers anything by that name.
  explicit FdClient(std::string name);
  // Nothing until it has been served.
  std::optional<Descriptor> receive();

 private:
  [[nodiscard]] bool try_to_connect() const;

  std::string name_;
  Descriptor socket_;
  bool connected_;
};

}  // namespace headrace::shm
