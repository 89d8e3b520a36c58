#include "comm/shm/ipc_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <iomanip>
#include <random>

#include "comm/shm/system_call.h"

namespace headrace::shm {
namespace {

Descriptor new_socket() {
  return Descriptor(
      checked(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "make a socket"));
}

struct Address {
  explicit Address(const std::string& name) {
    const std::size_t length =
        ("headrace-" + name).copy(&local.sun_path[1], sizeof local.sun_path - 1);
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&local); }

  sockaddr_un local{AF_UNIX, {}};
  socklen_t size;
};

bool is_same_user(const Descriptor& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked(getsockopt(connection.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size),
          "identify a socket's peer");
  return peer.uid == geteuid();
}

// Holds a message of one byte, with room for a file descriptor as ancillary data.
struct FdMessage {
  FdMessage() {
    message.msg_iov = &content;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  FdMessage(const FdMessage&) = delete;
  FdMessage& operator=(const FdMessage&) = delete;

  char byte = 0;
  iovec content{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

}  // namespace

std::string random_name() {
  std::random_device source;
  std::string name;
  for (int i = 0; i < 4; ++i) name += text(std::hex, std::setfill('0'), std::setw(8), source());
  return name;
}

FdServer::FdServer(const std::string& name, const Descriptor& segment)
    : socket_(new_socket()), segment_(segment.number()) {
  const Address address(name);
  checked(bind(socket_.number(), address.get(), address.size), "name a socket");
  checked(listen(socket_.number(), SOMAXCONN), "listen on a socket");
}

void FdServer::serve() const {
  for (;;) {
    const Descriptor client(
        accept4(socket_.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (client.number() < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
    checked(client.number(), "accept a rank's connection");
    if (!is_same_user(client)) continue;
    FdMessage fd_message;
    cmsghdr* rights = CMSG_FIRSTHDR(&fd_message.message);
    rights->cmsg_len = CMSG_LEN(sizeof segment_);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &segment_, sizeof segment_);
    // A failure is ignored here, because a client that receives nothing reports that in its answer.
    std::ignore = sendmsg(client.number(), &fd_message.message, MSG_NOSIGNAL);
  }
}

FdClient::FdClient(std::string name)
    : name_(std::move(name)), socket_(new_socket()), connected_(try_to_connect()) {}

bool FdClient::try_to_connect() const {
  const Address address(name_);
  const int result = connect(socket_.number(), address.get(), address.size);
  if (result < 0 && errno == EAGAIN) return false;  // The server's backlog is full.
  checked(result, "reach the group's rank 0 on this machine");
  if (!is_same_user(socket_)) fail(Kind::memory, "the group's rank 0 runs as another user");
  return true;
}

std::optional<Descriptor> FdClient::receive() {
  connected_ = connected_ || try_to_connect();
  if (!connected_) return std::nullopt;
  FdMessage fd_message;
  const ssize_t result = recvmsg(socket_.number(), &fd_message.message, MSG_CMSG_CLOEXEC);
  if (result < 0 && errno == EAGAIN) return std::nullopt;
  checked(result, "receive the segment");
  const cmsghdr* rights = CMSG_FIRSTHDR(&fd_message.message);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS)
    fail(Kind::memory, "the group's rank 0 did not send the shared segment");
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return Descriptor(number);
}

}  // namespace headrace::shm
