// A piece with repeats stands for a grid of equal tiles, each in a file of its own. That describes
// a tensor that is sharded evenly over any number of ranks in one record.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "checkpoint/format/manifest.h"

namespace headrace {

// Returns the shape of the box that all the tiles of a piece make up.
Dims covered_shape(const StoredPiece& piece);

// The tile is a piece without repeats, and is valid only during the call.
using VisitTile = std::function<void(const StoredPiece& tile)>;

void for_each_tile(const StoredPiece& piece, const VisitTile& visit);
// This leaves out the tiles that lie, along a repeated axis, outside the box at `origin`.
void for_each_tile(const StoredPiece& piece, const Dims& origin, const Dims& shape,
                   const VisitTile& visit);

// A piece that does not own its coordinates, so that millions of them are cheap.
struct TileView {
  const std::int64_t* origin;
  const std::int64_t* shape;
  std::size_t file;
  std::uint64_t offset;
  std::vector<Repeat> repeats{};
};

// Joins neighbouring tiles of a tensor with so many axes into grids, wherever they form one. It
// changes `tiles`. The result does not depend on their order.
std::vector<StoredPiece> join_tiles(std::vector<TileView>& tiles, std::size_t axes);

}  // namespace headrace
