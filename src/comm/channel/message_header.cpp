#include "comm/channel/message_header.h"

#include "base/errors.h"

namespace headrace {

MessageHeader MessageHeader::of(const Request& message) {
  return {message.signature(0).digest, bytes_of(message.in) + bytes_of(message.out), message.tag,
          message.dtype(), message.device().is_host()};
}

void MessageHeader::check(const Request& receive, int sender, const GroupStatus& status) const {
  if (digest == of(receive).digest) return;
  const Members& members = status.members;
  const auto mismatch = std::make_exception_ptr(members.rank_error(
      {&sender, 1}, text("sent ", bytes / size_of(dtype), " elements of ", name_of(dtype),
                         on_host ? "" : " from a device", " with tag ", tag, ", but ",
                         members.name(members.rank), " called ", receive.describe(members))));
  // The receive's task may have ended already, and on the host it is not tracked.
  status.unobserved->add(mismatch);
  std::rethrow_exception(mismatch);
}

}  // namespace headrace
