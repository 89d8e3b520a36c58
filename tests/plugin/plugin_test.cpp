// The plug-ins lie in the working directory. Each test has a child, since the list is read once.
#include <algorithm>

#include "support/support.h"

namespace headrace::test {
namespace {

TEST(Plugins, ARefusalNamesTheFileAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"libtoo_old.so", "libtoo_old.so is refused: its table is too old: it is of ABI 0"},
      {"libtoo_short.so", "its table is too short"},
      {"libincomplete.so", "lacks the required entry `last_error`"},
      {"absent.so", "No such file"},
      {"cmake_install.cmake", "invalid ELF header"}};
  for (const auto& [file, words] : cases) {
    const auto body = [&] {
      EXPECT_TRUE(throws(Kind::device, words, [&] { load_plugin(file); }));
      const ScopedEnv listed("HEADRACE_PLUGINS", file);
      EXPECT_TRUE(throws(Kind::invalid, words, [] { Device{"invalid"}; }));
    };
    EXPECT_EQ(in_child(body), 0) << file;
  }
}

TEST(Plugins, OneThatIsRefusedHidesNoOtherAndLoadingTwiceIsHarmless) {
  const auto body = [] {
    const ScopedEnv listed("HEADRACE_PLUGINS", "libtoo_old.so::./libtoy.so:");
    EXPECT_EQ(Device("toy").name(), "toy:0");
    load_plugin("libtoy.so");
    const std::vector<Availability> all = available_backends();
    EXPECT_EQ(std::ranges::count(all, "toy", &Availability::backend), 1);
    EXPECT_NE(all.back().why_not.find("too old"), std::string::npos);
  };
  EXPECT_EQ(in_child(body), 0);
}

}  // namespace
}  // namespace headrace::test
