#include "checkpoint/coordinator/distinct_parts.h"

#include <unordered_map>
#include <utility>

#include "checkpoint/coordinator/serialization.h"
#include "simd/kernels.h"

namespace headrace {

std::string digests_of(const Parts& parts) {
  std::vector<std::uint64_t> digests;
  digests.reserve(parts.size());
  for (const std::string& part : parts)
    digests.push_back(simd::kernels().checksum(part.data(), part.size()));
  return wire::encode(digests);
}

std::string wanted_parts(const Parts& parts, std::string_view reply) {
  std::string message;
  for (const std::size_t index : wire::decode<std::vector<std::size_t>>(reply))
    wire::put_bytes(message, parts.at(index));
  return message;
}

DistinctParts::DistinctParts(Parts own) : numbers_(1), messages_(std::move(own)) {
  for (const std::string& part : messages_) {
    numbers_.front().push_back(parts_.size());
    parts_.emplace_back(part);
  }
}

std::vector<std::string> DistinctParts::choose(const std::vector<std::string>& digests) {
  std::unordered_map<std::uint64_t, std::size_t> known;
  std::vector<std::string> replies;
  for (const std::string& message : digests) {
    std::vector<std::size_t>& numbers = numbers_.emplace_back();
    std::vector<std::size_t> wanted;
    for (const std::uint64_t digest : wire::decode<std::vector<std::uint64_t>>(message)) {
      const auto [found, is_new] = known.try_emplace(digest, known.size());
      if (is_new) wanted.push_back(numbers.size());
      numbers.push_back(found->second);
    }
    replies.push_back(wire::encode(wanted));
  }
  return replies;
}

// The parts arrive in the order in which `choose` has numbered them.
void DistinctParts::receive(std::vector<std::string> messages) {
  messages_ = std::move(messages);
  for (std::string_view message : messages_) {
    while (!message.empty()) parts_.push_back(wire::take_bytes(message));
  }
}

}  // namespace headrace
