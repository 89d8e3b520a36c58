#pragma once

#include "checkpoint/format/manifest.h"
#include "storage/storage.h"

namespace headrace {

// People edit the configuration, the chat template and the model card of a Hugging Face Trainer's
// checkpoint. This returns the manifest with the present sizes and checksums of those files, so
// that an edit is not damage. A file that is missing, or is JSON that no longer parses, still is.
Manifest accept_edits(const Folder& folder, Manifest manifest);

}  // namespace headrace
