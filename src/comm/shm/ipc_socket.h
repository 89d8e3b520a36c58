// This file passes a segment's file descriptor to other processes of the same user, through a Unix
// socket in the abstract namespace. Neither the segment nor the socket has a name in a file system,
// so nothing is left behind. No call blocks.
#pragma once

#include <optional>
#include <string>

#include "base/descriptor.h"

namespace headrace::shm {

// Returns 32 random hexadecimal digits.
std::string random_name();

// Listens under a name, and sends a file descriptor to each client.
class FdServer {
 public:
  FdServer(const std::string& name, const Descriptor& segment);
  // Sends the descriptor to every client that has connected so far.
  void serve() const;

 private:
  Descriptor socket_;
  int segment_;
};

// Receives a file descriptor from an FdServer.
class FdClient {
 public:
  // Connects to the FdServer of this name. It throws if this machine has none.
  explicit FdClient(std::string name);
  // Returns the descriptor, or nothing if the server has not sent it yet.
  std::optional<Descriptor> receive();

 private:
  [[nodiscard]] bool try_to_connect() const;

  std::string name_;
  Descriptor socket_;
  bool connected_;
};

}  // namespace headrace::shm
