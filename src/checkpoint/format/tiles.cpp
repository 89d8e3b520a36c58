#include "checkpoint/format/tiles.h"

#include <algorithm>
#include <span>
#include <utility>

namespace headrace {
namespace {

// NOLINTNEXTLINE(misc-no-recursion): there is at most one repeat for each axis
void visit_tiles(StoredPiece& tile, std::span<const Repeat> repeats, const Dims& origin,
                 const Dims& shape, const VisitTile& visit) {
  if (repeats.empty()) return visit(tile);
  const auto& [axis, count, file_step] = repeats.front();
  const std::int64_t start = tile.origin[axis];
  const std::int64_t extent = tile.shape[axis];
  const std::size_t file = tile.file;
  for (std::int64_t i = std::max<std::int64_t>(origin[axis] - start, 0) / extent;
       i < count && start + (i * extent) < origin[axis] + shape[axis]; ++i) {
    tile.origin[axis] = start + (i * extent);
    tile.file = file + (static_cast<std::size_t>(i) * file_step);
    visit_tiles(tile, repeats.subspan(1), origin, shape, visit);
  }
  tile.origin[axis] = start;
  tile.file = file;
}

// Returns whether `next` has the form of `first`, and lies `position` tiles after it along `axis`.
bool is_tile_after(const TileView& first, const TileView& next, std::int64_t position,
                   std::size_t axis, std::size_t axes) {
  for (std::size_t i = 0; i < axes; ++i) {
    if (next.shape[i] != first.shape[i] ||
        next.origin[i] - first.origin[i] != (i == axis ? position * first.shape[i] : 0)) {
      return false;
    }
  }
  return next.offset == first.offset && next.repeats == first.repeats;
}

void join_along(std::vector<TileView>& tiles, std::size_t axis, std::size_t axes) {
  const auto is_before = [=](const TileView& a, const TileView& b) {
    for (std::size_t i = 0; i < axes; ++i) {
      if (i != axis && a.origin[i] != b.origin[i]) return a.origin[i] < b.origin[i];
    }
    return a.origin[axis] < b.origin[axis];
  };
  if (!std::ranges::is_sorted(tiles, is_before)) std::ranges::sort(tiles, is_before);

  std::size_t kept = 0;
  for (std::size_t begin = 0, end = 0; begin < tiles.size(); begin = end) {
    TileView first = std::move(tiles[begin]);
    const bool ascends = begin + 1 < tiles.size() && tiles[begin + 1].file > first.file;
    Repeat repeat{axis, 1, ascends ? tiles[begin + 1].file - first.file : 0};
    for (end = begin + 1; ascends && end < tiles.size(); ++end, ++repeat.count) {
      if (tiles[end].file != first.file + ((end - begin) * repeat.file_step) ||
          !is_tile_after(first, tiles[end], repeat.count, axis, axes)) {
        break;
      }
    }
    if (repeat.count > 1) first.repeats.insert(first.repeats.begin(), repeat);
    tiles[kept++] = std::move(first);
  }
  tiles.resize(kept);
}

}  // namespace

Dims covered_shape(const StoredPiece& piece) {
  Dims shape = piece.shape;
  for (const Repeat& repeat : piece.repeats) shape[repeat.axis] *= repeat.count;
  return shape;
}

void for_each_tile(const StoredPiece& piece, const VisitTile& visit) {
  if (piece.repeats.empty()) return visit(piece);
  for_each_tile(piece, piece.origin, covered_shape(piece), visit);
}

void for_each_tile(const StoredPiece& piece, const Dims& origin, const Dims& shape,
                   const VisitTile& visit) {
  if (piece.repeats.empty()) return visit(piece);
  StoredPiece tile = piece;
  tile.repeats.clear();
  visit_tiles(tile, piece.repeats, origin, shape, visit);
}

std::vector<StoredPiece> join_tiles(std::vector<TileView>& tiles, std::size_t axes) {
  for (std::size_t axis = axes; axis-- > 0;) {
    const auto is_cut = [axis](const TileView& tile) { return tile.origin[axis] != 0; };
    if (std::ranges::any_of(tiles, is_cut)) join_along(tiles, axis, axes);
  }
  std::vector<StoredPiece> pieces;
  pieces.reserve(tiles.size());
  for (TileView& tile : tiles) {
    pieces.push_back({.file = tile.file,
                      .offset = tile.offset,
                      .origin = Dims(tile.origin, tile.origin + axes),
                      .shape = Dims(tile.shape, tile.shape + axes),
                      .repeats = std::move(tile.repeats)});
  }
  return pieces;
}

}  // namespace headrace
