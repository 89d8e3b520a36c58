// Reads what one step's folder says about itself, and tells our folders from others.
#pragma once

#include <memory>
#include <string>

#include "checkpoint/format/manifest.h"
#include "headrace/error.h"
#include "storage/storage.h"

namespace headrace {

// Returns the manifest's text. A manifest that is too large is damage.
std::string read_manifest(const Folder& folder);

// The errors of these three name the folder or its manifest.
std::unique_ptr<Folder> open_step(const Path& path);
Manifest manifest_in(const Folder& folder);
StepMetadata summary_of(const Path& folder);

// Returns whether the file is a safetensors file that headrace wrote.
bool is_our_safetensors(const Path& path);
// Returns whether the folder has a manifest.json that starts as ours do.
bool has_our_manifest(const Path& folder);
// Returns whether a folder with a step's name is a checkpoint of ours, even a damaged one.
bool was_checkpoint(const Path& folder);
// Returns whether the folder is a copy of an upload to an object store that never finished.
bool is_unfinished_upload(const Path& folder);
// Returns whether a folder of any name has other signs of being ours than its manifest.
bool looks_like_checkpoint(const Path& folder);

// Throws `error` again, naming the file. An error that shows lost bytes becomes damage. A lack of
// permission or of descriptors does not, since it is no reason to take an older checkpoint.
[[noreturn]] void rethrow_with_path(const Path& file, const Error& error);

}  // namespace headrace
