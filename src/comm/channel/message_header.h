// This file lets the receiver of a message refuse one of the wrong size or dtype.
#pragma once

#include <array>
#include <cstdint>

#include "comm/common/group_status.h"
#include "comm/common/request.h"

namespace headrace {

// The group's own messages use this tag, which no user can pass.
inline constexpr int private_tag = -1;

// Returns the engine's tag for the headers of messages with this tag. Their data has the next one.
constexpr int header_tag(int tag) { return 2 * (tag - private_tag); }

// Describes a message to its receiver.
struct MessageHeader {
  static MessageHeader of(const Request& message);

  // Throws unless this header, which `sender` sent, describes the message that `receive` expects.
  void check(const Request& receive, int sender, const GroupStatus& status) const;

  std::uint64_t digest = 0;
  std::uint64_t bytes = 0;
  std::int32_t tag = 0;
  DType dtype = DType::u8;
  bool on_host = true;
  std::array<char, 2> padding{};
};

}  // namespace headrace
