#include "offload/state_plan.h"

#include <algorithm>
#include <cstdint>
#include <deque>

#include "memory/pages.h"

namespace headrace {
namespace {

// Allocators align this far, and a kernel may sum in another order at another alignment.
constexpr std::size_t ring_alignment = 512;
constexpr std::size_t default_ring_percent = 21;
// The link idles for about one piece in each step, and each piece costs a call of the optimizer.
constexpr std::size_t pieces_in_ring = 12;

std::size_t bytes_in_ring(const ParameterState& parameter) {
  std::size_t total = 0;
  for (const std::size_t bytes : parameter.tensors) total += round_up(bytes, ring_alignment);
  return total;
}

std::vector<StatePiece> cut_pieces(const std::vector<ParameterState>& parameters,
                                   std::size_t piece_bytes) {
  std::vector<StatePiece> pieces;
  std::size_t filled = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const std::size_t bytes =
        std::max<std::size_t>(bytes_in_ring(parameters[i]) + parameters[i].new_bytes, 1);
    if (pieces.empty() || filled + bytes > piece_bytes) {
      pieces.push_back({.begin = i, .offsets = {}});
      filled = 0;
    }
    pieces.back().end = i + 1;
    filled += bytes;
  }
  return pieces;
}

// Places the tensors one after another. Positions grow without bound, and an offset is a position
// modulo the ring's size. Returns false if a piece would overwrite itself.
bool place_in_ring(const std::vector<ParameterState>& parameters, StatePlan& plan) {
  struct Placed {
    std::size_t position;
    std::size_t piece;
  };
  const std::size_t ring = plan.ring_bytes;
  std::deque<Placed> live;
  std::size_t position = 0;
  std::size_t overwritten = 0;  // This counts the pieces whose place has been taken.
  for (std::size_t index = 0; index < plan.pieces.size(); ++index) {
    StatePiece& piece = plan.pieces[index];
    piece.offsets.clear();
    for (std::size_t i = piece.begin; i < piece.end; ++i) {
      for (const std::size_t size : parameters[i].tensors) {
        const std::size_t bytes = round_up(size, ring_alignment);
        if (position % ring + bytes > ring) position = round_up(position, ring);
        piece.offsets.push_back(position % ring);
        live.push_back({position, index});
        position += bytes;
        for (; !live.empty() && live.front().position + ring < position; live.pop_front()) {
          overwritten = live.front().piece + 1;
        }
      }
    }
    if (overwritten > index) return false;
    piece.fetch_after = overwritten;
  }
  return true;
}

}  // namespace

StatePlan plan_state(const std::vector<ParameterState>& parameters,
                     std::optional<std::size_t> ring_bytes, std::size_t least_piece_bytes) {
  std::size_t present = 0;
  std::size_t expected = 0;
  std::size_t largest = 0;
  for (const ParameterState& each : parameters) {
    present += bytes_in_ring(each);
    expected += bytes_in_ring(each) + each.new_bytes;
    largest = std::max(largest, bytes_in_ring(each));
  }
  const std::size_t wanted = ring_bytes.value_or(expected / 100 * default_ring_percent);
  const std::size_t piece_bytes = std::max(
      wanted / pieces_in_ring, std::min(least_piece_bytes, ring_bytes.value_or(SIZE_MAX) / 2));
  StatePlan plan{
      cut_pieces(parameters, piece_bytes),
      round_up(std::max({std::min(wanted, present), largest, ring_alignment}), ring_alignment)};
  while (!place_in_ring(parameters, plan)) {
    plan.ring_bytes += round_up(plan.ring_bytes / 16, ring_alignment);
  }
  return plan;
}

}  // namespace headrace
