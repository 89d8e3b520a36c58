#include "headrace/mesh.h"

#include <span>
#include <unordered_map>
#include <utility>

#include "base/digest.h"
#include "base/errors.h"

namespace headrace {
namespace {

constexpr std::size_t max_shown_per_axis = 8;

std::string nested(std::span<const std::int64_t> shape, std::span<const int> ranks) {
  if (shape.empty()) return text(ranks.front());
  const auto count = static_cast<std::size_t>(shape.front());
  const std::size_t each = ranks.size() / count;
  const std::size_t shown = count > max_shown_per_axis ? 2 : count;
  const auto item = [&](std::size_t i) {
    return nested(shape.subspan(1), ranks.subspan(i * each, each));
  };
  std::string words = item(0);
  for (std::size_t i = 1; i < shown; ++i) words += ", " + item(i);
  return text("[", words, shown < count ? ", ..., " + item(count - 1) : "", "]");
}

}  // namespace

struct Mesh::State {
  Dims shape;
  std::vector<int> ranks;
  std::unordered_map<int, std::int64_t> positions;
  std::uint64_t digest = 0;
};

Mesh::Mesh(const std::vector<int>& ranks) : Mesh({std::ssize(ranks)}, ranks) {}

Mesh::Mesh(Dims shape, std::vector<int> ranks) {
  if (shape.empty() || ranks.empty())
    fail(Kind::invalid, "a mesh needs at least one axis and one rank, but this one has ",
         shape.size(), " axes and ", ranks.size(), " ranks");
  std::int64_t left = std::ssize(ranks);
  for (const std::int64_t size : shape) left = size > 0 && left % size == 0 ? left / size : 0;
  if (left != 1)
    fail(Kind::invalid, "the mesh's shape does not hold its ", ranks.size(),
         " ranks; the product of its sizes must equal the number of ranks");

  auto state = std::make_shared<State>();
  for (const int rank : ranks) {
    if (rank < 0) fail(Kind::invalid, "there is no rank ", rank, "; ranks start at 0");
    if (!state->positions.emplace(rank, std::ssize(state->positions)).second) {
      fail(Kind::invalid, "a mesh lists rank ", rank, " twice; list each rank once");
    }
  }
  state->digest = Digest().add_all(shape).add_all(ranks).value();
  state->shape = std::move(shape);
  state->ranks = std::move(ranks);
  state_ = std::move(state);
}

const Dims& Mesh::shape() const noexcept { return state_->shape; }

const std::vector<int>& Mesh::ranks() const noexcept { return state_->ranks; }

std::optional<std::int64_t> Mesh::position_of(int rank) const {
  const auto found = state_->positions.find(rank);
  return found == state_->positions.end() ? std::nullopt : std::optional(found->second);
}

std::uint64_t Mesh::digest() const noexcept { return state_->digest; }

std::string Mesh::describe() const { return nested(shape(), ranks()); }

bool Mesh::operator==(const Mesh& other) const noexcept {
  return state_ == other.state_ || (shape() == other.shape() && ranks() == other.ranks());
}

}  // namespace headrace
