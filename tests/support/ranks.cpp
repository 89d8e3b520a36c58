#include "support/ranks.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <system_error>
#include <thread>

#include "base/errors.h"

namespace headrace::test {
namespace {

class FolderRendezvous final : public Rendezvous {
 public:
  FolderRendezvous() {
    if (mkdtemp(folder_.data()) == nullptr) throw std::system_error(errno, std::generic_category());
  }
  FolderRendezvous(const FolderRendezvous&) = delete;
  FolderRendezvous& operator=(const FolderRendezvous&) = delete;
  ~FolderRendezvous() override {
    std::error_code ignored;
    if (getpid() == maker_) std::filesystem::remove_all(folder_, ignored);
  }

  void post(const std::string& key, const std::string& value) override {
    std::ofstream(path_of(key) + ".new") << value;
    std::filesystem::rename(path_of(key) + ".new", path_of(key));
  }

  std::optional<std::string> read(const std::string& key) override {
    std::ifstream file(path_of(key));
    if (!file) return std::nullopt;
    return text(file.rdbuf());
  }

 private:
  [[nodiscard]] std::string path_of(std::string key) const {
    std::ranges::replace(key, '/', '_');
    return folder_ + "/" + key;
  }

  std::string folder_ = std::filesystem::temp_directory_path() / "rendezvous-XXXXXX";
  pid_t maker_ = getpid();
};

}  // namespace

std::shared_ptr<Rendezvous> folder_rendezvous() { return std::make_shared<FolderRendezvous>(); }

}  // namespace headrace::test
