#ifndef PARAMD_SERVER_API_RPC_PIPES_H_
#define PARAMD_SERVER_API_RPC_PIPES_H_

#include <array>
#include <map>
#include <string>

#include "absl/base/thread_annotations.h"
#include "proto/net/frames.h"
#include "server/api/node.h"
#include "server/api/rpc/capacity.h"

namespace paramd {

// Gives out tickets for pipes, and serves the pipes that show one. Thread-safe.
class Pipes {
 public:
  // `local_socket` is the daemon's abstract Unix socket. Pipes over TCP are offered if `plain`.
  Pipes(Node& node, Capacity& capacity, std::string local_socket, bool plain)
      : node_(node), capacity_(capacity), local_socket_(std::move(local_socket)), plain_(plain) {}

  absl::Status Open(const Call& call, const v1::OpenPipeRequest& request,
                    v1::OpenPipeResponse& response);

  // Returns once the pipe has ended. Its requests come from the caller that got the ticket.
  void Serve(const Descriptor& socket, bool local);

 private:
  using Secret = decltype(Hello::secret);

  struct Ticket {
    Call call;
    Secret proof;
    absl::Time lapses;
  };

  std::optional<Ticket> Redeem(const Hello& hello);

  Node& node_;
  Capacity& capacity_;
  const std::string local_socket_;
  const bool plain_;
  Mutex mu_;
  std::map<Secret, Ticket> tickets_ ABSL_GUARDED_BY(mu_);
};

// Bytes that nobody can guess.
std::array<char, 16> NewSecret();

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_PIPES_H_
