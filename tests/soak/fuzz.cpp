#include "soak/fuzz.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <stdexcept>

#include "base/errors.h"
#include "checkpoint/format/manifest.h"
#include "headrace/checkpoint.h"
#include "headrace/memory.h"
#include "simd/kernels.h"

namespace headrace::test {
namespace {

namespace fs = std::filesystem;

// A copy of the fixtures.
struct Corpus {
  struct File {
    fs::path path;
    std::string content;
  };

  Corpus() {
    if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot create " + folder);
    fs::copy(HEADRACE_FIXTURES, folder, fs::copy_options::recursive);
    for (const fs::path& path : fs::recursive_directory_iterator(folder)) {
      if (path.filename() != manifest_name && path.extension() != ".safetensors") continue;
      files.push_back({path, text(std::ifstream(path, std::ios::binary).rdbuf())});
    }
    std::ranges::sort(files, {}, &File::path);
  }
  Corpus(const Corpus&) = delete;
  Corpus& operator=(const Corpus&) = delete;
  ~Corpus() {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  std::string folder = fs::temp_directory_path() / "headrace-fuzz-XXXXXX";
  std::vector<File> files;
};

const Corpus& corpus() {
  static const Corpus copied;
  return copied;
}

std::string sealed(std::string manifest) {
  const std::size_t start = manifest_prefix.size() + checksum_digits;
  if (manifest.size() < start) return manifest;
  const auto sum = simd::kernels().checksum(&manifest[start], manifest.size() - start);
  return manifest.replace(manifest_prefix.size(), checksum_digits,
                          text(std::hex, std::setfill('0'), std::setw(checksum_digits), sum));
}

void read_all(const fs::path& folder) {
  Checkpoint checkpoint(folder);
  for (const std::string& name : checkpoint.entry_names()) {
    for (int rank = 0; rank < std::min(checkpoint.ranks(), 3); ++rank) {
      const auto entry = checkpoint.entry(name, rank, true);
      if (!entry) continue;
      std::vector<Checkpoint::Target> targets;
      for (const auto& stored : entry->tensors) {
        targets.push_back({stored.id, empty(stored.dtype, stored.shape)});
      }
      checkpoint.read(targets);
    }
  }
}

// In place, since a file that is cut to nothing is flushed when it is closed.
void overwrite(const fs::path& path, const std::string& content) {
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary) << content;
  fs::resize_file(path, content.size());
}

}  // namespace

bool read_with(std::string_view input) {
  if (input.empty()) return false;
  const auto& files = corpus().files;
  const auto& [path, original] = files[static_cast<unsigned char>(input[0]) % files.size()];
  const bool is_manifest = path.filename() == manifest_name;
  const std::string content(input.substr(1));
  overwrite(path, is_manifest ? sealed(content) : content);
  const auto failure = attempt([&folder = path] { read_all(folder.parent_path()); });
  overwrite(path, original);

  if (!failure && !is_manifest && content != original) {
    throw std::logic_error("a change to " + path.string() + " was not found");
  }
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const Error& error) {
    const bool is_newer = std::string_view(error.what()).find("version") != std::string_view::npos;
    if (error.kind() != Kind::damaged && !is_newer) throw;
  }
  return !failure;
}

std::vector<std::string> sound_inputs() {
  std::vector<std::string> inputs;
  for (const auto& file : corpus().files) {
    inputs.push_back(static_cast<char>(inputs.size()) + file.content);
  }
  return inputs;
}

}  // namespace headrace::test

// libFuzzer's entries. Its last argument is the folder of its corpus, which this seeds.
// NOLINTNEXTLINE(readability-non-const-parameter)
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const std::filesystem::path folder = (*arguments)[*count - 1];
  if (!std::filesystem::is_directory(folder)) return 0;
  for (int i = 0; const std::string& input : headrace::test::sound_inputs()) {
    std::ofstream(folder / ("sound-" + std::to_string(i++)), std::ios::binary) << input;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t bytes) {
  headrace::test::read_with({reinterpret_cast<const char*>(data), bytes});
  return 0;
}
