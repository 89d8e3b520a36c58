#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>

#include "checkpoint/coordinator/coordinator.h"
#include "checkpoint/format/manifest.h"
#include "storage/storage.h"

namespace headrace {

// Takes the place of the directory in a save that commits on each node's own disk. Every rank
// makes these calls in this order, except `place`. `call` names the save in errors.
class SaveTier {
 public:
  virtual ~SaveTier() = default;

  // Makes a temporary folder on each node, unless `ready` throws on some rank. Returns that of this
  // rank's node.
  virtual Path make_folders(std::int64_t step, const std::function<void()>& ready,
                            Coordinator& coordinator, const std::string& call) = 0;
  // On rank 0, gives the manifest its place in the history, and returns its sequence.
  virtual std::int64_t place(Manifest manifest) = 0;
  // Commits each node's folder with that manifest, and removes the steps that the tier no longer
  // needs. The step is committed if this returns, and the result is any failure after that.
  [[nodiscard]] virtual std::exception_ptr commit(const Path& folder, Coordinator& coordinator,
                                                  const std::string& call) = 0;
  // Deletes the files of removed steps, and those of the save if it has failed.
  virtual void clean_up() = 0;
};

}  // namespace headrace
