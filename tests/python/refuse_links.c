/* Preloaded, this refuses hard links as a FAT file system does, while the file $NO_LINKS exists. */
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  const char* gate = getenv("NO_LINKS");
  if (gate == NULL || access(gate, F_OK) != 0)
    return (int)syscall(SYS_linkat, from_folder, from, to_folder, to, flags);
  errno = EPERM;
  return -1;
}
