// Gathers the ranks' messages on rank 0, and sends only once what several ranks have in common. A
// message is a list of parts. Each rank first sends their digests, and rank 0 then asks the first
// holder of each distinct part for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

using Parts = std::vector<std::string>;

// These give a rank's first message, and its second from the reply to the first.
std::string digests_of(const Parts& parts);
std::string wanted_parts(const Parts& parts, std::string_view reply);

// What rank 0 has gathered. Equal parts have the same number.
class DistinctParts {
 public:
  DistinctParts() = default;
  // Holds the parts of a process that is the only rank.
  explicit DistinctParts(Parts own);
  DistinctParts(const DistinctParts&) = delete;
  DistinctParts& operator=(const DistinctParts&) = delete;

  // Takes the ranks' first messages, and returns the replies.
  std::vector<std::string> choose(const std::vector<std::string>& digests);
  // Takes their second messages.
  void receive(std::vector<std::string> messages);

  [[nodiscard]] int ranks() const noexcept { return static_cast<int>(numbers_.size()); }
  [[nodiscard]] std::span<const std::size_t> numbers_of(int rank) const {
    return numbers_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] std::string_view operator[](std::size_t number) const { return parts_.at(number); }

 private:
  std::vector<std::vector<std::size_t>> numbers_;
  std::vector<std::string> messages_;
  std::vector<std::string_view> parts_;  // These point into the messages.
};

}  // namespace headrace
