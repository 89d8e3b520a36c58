// Reads the files of other tools. Their metadata is parsed elsewhere, into a Manifest whose pieces
// have an identifier in place of an offset. The source's PieceLocator turns that into a location
// when a piece is needed, so that a rank parses the headers of its own pieces only.
#pragma once

#include "checkpoint/restore/checkpoint_source.h"
#include "checkpoint/restore/verifier.h"

namespace headrace {

// Returns a source for the manifest's files, whose names are relative to `folder`. A file with an
// empty name has the bytes of `embedded`, such as arrays that were inside a pickle. It sets the
// files' chunk sizes, and throws Kind::damaged unless each tensor is covered by its pieces.
std::unique_ptr<CheckpointSource> foreign_source(const Path& folder, Manifest manifest,
                                                 std::string embedded, PieceLocator locator);

// Implements Checkpoint::read for such a source, once the targets are known to fit.
//
// A CRC covers a whole range, so the rest of the range is read to check it. Of the ranks that each
// take a part of a piece, only those that take one particular element do that.
void read_foreign(CheckpointSource& source, std::span<const Checkpoint::Target> targets,
                  std::span<const Stream> streams, std::optional<std::size_t> memory_budget);

// Returns true if the source is foreign, and its CRCs show that another tensor has the same
// elements in the target's box. That saves reading both copies of a tied weight, which DCP stores
// twice.
bool have_equal_crcs(CheckpointSource& source, const Checkpoint::Target& target,
                     std::size_t other_id);

// Implements `verify_files` for such a source.
std::vector<FileError> verify_foreign(CheckpointSource& source,
                                      const std::function<void(std::uint64_t)>& advance);

}  // namespace headrace
